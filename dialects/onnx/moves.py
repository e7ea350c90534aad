"""Which ops only pass elements on, and so commute with a rising function such as a dequantize."""

from xdsl.ir import SSAValue

from ..base import Op
from .layers import GlobalMaxPoolOp, MaxPoolOp
from .movement import Movement
from .resize import ResizeOp

MAX_POOLS = (MaxPoolOp, GlobalMaxPoolOp)


def is_move(op: Op) -> bool:
    """Whether every element of every result is one of the op's `data_of`, or a Pad's fill."""
    if isinstance(op, ResizeOp):
        return op.mode == "nearest" and op.coordinate_transformation_mode != "tf_crop_and_resize"
    return isinstance(op, Movement) or (isinstance(op, MAX_POOLS) and len(op.results) == 1)


def data_of(op: Op) -> list[SSAValue]:
    """The operands whose elements the op passes on. They come first."""
    return list(op.data) if isinstance(op, Movement) else [op.operands[0]]
