from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects.base import Op
from ..dialects.onnx.movement import IdentityOp, Reshaping, TransposeOp
from ..dialects.tensors import shape_of
from .cse import merge_equal_ops
from .fold_constants import fold_op
from .rewriting import Builder, sweep


def _simplify(op: Op, builder: Builder) -> SSAValue | list[SSAValue] | None:
    if _does_nothing(op) and op.operands[0].type == op.result.type:
        return op.operands[0]
    return fold_op(op, builder)


def _does_nothing(op: Op) -> bool:
    if isinstance(op, TransposeOp):
        return list(op.order) == sorted(op.order)
    # With two dynamic dimensions, the same type can still be another shape.
    return isinstance(op, IdentityOp) or (
        isinstance(op, Reshaping) and shape_of(op.result).count(None) <= 1
    )


@dataclass(frozen=True)
class CleanUp(ModulePass):
    """Fold constants, drop moves that change nothing, merge equal ops and erase unused ones.

    A borrowed op is neither folded nor merged. The pass is bit-exact.
    """

    name = "clean-up"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, {Op: _simplify})
        merge_equal_ops(op)
