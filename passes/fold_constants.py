from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import qint, torch
from ..dialects.base import Op
from ..dialects.onnx.constant import ConstantOp
from ..dialects.onnx.quantized import DequantizeLinearOp
from .rewriting import Builder, fold, sweep

_KEPT = (ConstantOp, DequantizeLinearOp, torch.DequantizeOp, qint.DequantizeOp)


def fold_op(op: Op, builder: Builder) -> list[SSAValue] | None:
    if isinstance(op, _KEPT) or (folded := fold(op)) is None:
        return None
    return [builder.constant(values) for values in folded]


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replace each op whose operands are all constants by its result, computed by the interpreter.

    A dequantize is kept, so that weights stay integers; so is an op whose result is much larger
    than its operands. The pass is bit-exact.
    """

    name = "fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, {Op: fold_op})
