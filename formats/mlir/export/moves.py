"""Where the ops that move elements take them from."""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from ....dialects.base import Op, ops_with
from ....dialects.onnx import indexing, movement
from ....dialects.onnx.moves import is_move
from ....dialects.onnx.resize import ResizeOp
from ....errors import Error
from ....interpreter.registry import prepare
from ....numerics.arrays import Array, along
from .tensors import Sizes

RESHAPES = ops_with(movement.Reshaping)
REARRANGEMENTS = (
    indexing.SliceOp,
    indexing.SplitOp,
    indexing.ExpandOp,
    indexing.TileOp,
    indexing.GatherElementsOp,
    indexing.GatherNDOp,
    indexing.DepthToSpaceOp,
    indexing.SpaceToDepthOp,
    ResizeOp,
)


def parameters(op: Op) -> Sequence[SSAValue | None]:
    """The operands that say how to move, and so must be known ahead of time."""
    if isinstance(op, movement.PadOp):
        return op.pads, op.axes
    is_free = isinstance(op, movement.ConcatOp | indexing.GatherOp)
    return op.parameters if isinstance(op, movement.Movement | ResizeOp) and not is_free else ()


def as_range(coordinate: Array, axis: int, shape: Sizes) -> range | None:
    """The coordinate as a rising range, if it varies evenly along `axis` alone."""
    first, *others = map(int, coordinate.flat[:2])
    step = others[0] - first if others else 1
    evenly = along(first + step * np.arange(shape[axis]), axis, len(shape))
    is_range = step > 0 and np.array_equal(coordinate, evenly)
    return range(first, first + step * shape[axis], step) if is_range else None


def origins(op: Op, shape: Sizes, *known: Array | None) -> list[Array]:
    """For each result, the flat position in the operand that each element comes from."""
    if not is_move(op):
        raise Error("only resizing to the nearest element, without cropping, is supported")
    moved = prepare(op)(np.arange(math.prod(shape)).reshape(shape), *known)
    return list(moved) if isinstance(op, indexing.SplitOp) else [np.asarray(moved)]
