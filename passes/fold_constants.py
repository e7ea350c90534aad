import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import qint, torch
from ..dialects.base import Op
from ..dialects.onnx.constant import ConstantOp
from ..dialects.onnx.quantized import DequantizeLinearOp
from ..dialects.tensors import shape_of
from .rewriting import Builder, fold, sweep

_KEPT = (ConstantOp, DequantizeLinearOp, torch.DequantizeOp, qint.DequantizeOp)
_FREE_GROWTH = 4096
"""A constant may have this many elements more than the operands it is folded from."""


def _elements(values: list[SSAValue]) -> int:
    return sum(math.prod(size or 1 for size in shape_of(value)) for value in values)


def fold_op(op: Op, builder: Builder) -> list[SSAValue] | None:
    if isinstance(op, _KEPT) or not all(isinstance(v.owner, ConstantOp) for v in op.operands):
        return None
    if _elements([*op.results]) > _elements([*op.operands]) + _FREE_GROWTH:
        return None
    if any(None in shape_of(result) for result in op.results):
        return None  # Its users' types rely on the declared shape.
    return [builder.constant(values) for values in fold(op) or ()]


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replace each op whose operands are all constants by its result, computed by the interpreter.

    A dequantize is kept, so that weights stay integers; so is an op whose result is much larger
    than its operands. The pass is bit-exact.
    """

    name = "fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, {Op: fold_op})
