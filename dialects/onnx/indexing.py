"""Ops that pick, repeat or rearrange elements by index."""

import sys
from typing import ClassVar

from xdsl.irdl import operand_def, opt_operand_def

from ...numerics.arrays import normalize_axis
from ..base import Op, check_same_dtype, define
from ..properties import choice_prop, flag_prop, int_prop, opt_int_prop
from ..tensors import ANY, INDICES, rank_of
from .movement import Movement, Reshaping


@define("onnx.Squeeze")
class SqueezeOp(Reshaping):
    """`x` without `axes`, which have size 1. By default, without all such axes."""

    x = operand_def(ANY)
    axes = opt_operand_def(INDICES)


@define("onnx.Unsqueeze")
class UnsqueezeOp(Reshaping):
    """`x` with new axes of size 1, which are `axes` of the result."""

    x = operand_def(ANY)
    axes = operand_def(INDICES)


@define("onnx.Slice")
class SliceOp(Movement):
    """`x[start:end:step]` along each of `axes`, with the bounds clamped to the axis."""

    x = operand_def(ANY)
    starts = operand_def(INDICES)
    ends = operand_def(INDICES)
    axes = opt_operand_def(INDICES)
    steps = opt_operand_def(INDICES)


@define("onnx.Split")
class SplitOp(Movement):
    """`x` cut along `axis` into the lengths `split`, or equal ones and a shorter last."""

    x = operand_def(ANY)
    split = opt_operand_def(INDICES)
    axis = int_prop(0)
    num_outputs = opt_int_prop()

    MOST_RESULTS: ClassVar[int] = sys.maxsize

    def check(self) -> None:
        normalize_axis(self.axis, rank_of(self.x))


@define("onnx.Expand")
class ExpandOp(Movement):
    """`x` broadcast against `shape`."""

    x = operand_def(ANY)
    shape = operand_def(INDICES)


@define("onnx.Tile")
class TileOp(Movement):
    """`x` repeated `repeats[i]` times along each axis `i`."""

    x = operand_def(ANY)
    repeats = operand_def(INDICES)


@define("onnx.Gather")
class GatherOp(Movement):
    """The slices of `x` at `indices` along `axis`. Negative indices count from the end."""

    x = operand_def(ANY)
    indices = operand_def(INDICES)
    axis = int_prop(0)


@define("onnx.GatherElements")
class GatherElementsOp(Movement):
    """For each index, the element at its own position, but at that index along `axis`."""

    x = operand_def(ANY)
    indices = operand_def(INDICES)
    axis = int_prop(0)


@define("onnx.GatherND")
class GatherNDOp(Movement):
    """The slices of `x` at the coordinates in the last axis of `indices`."""

    x = operand_def(ANY)
    indices = operand_def(INDICES)
    batch_dims = int_prop(0)


class BlockMovement(Movement):
    """Among the channels, the place in the block runs slowest with DCR, and fastest with CRD."""

    x = operand_def(ANY)
    blocksize = int_prop()
    mode = choice_prop(("DCR", "CRD"))


@define("onnx.DepthToSpace")
class DepthToSpaceOp(BlockMovement):
    """Channels of `[batch, channel, height, width]` spread over square blocks of pixels."""


@define("onnx.SpaceToDepth")
class SpaceToDepthOp(BlockMovement):
    """Square blocks of pixels of `[batch, channel, height, width]` stacked as channels."""


class Scatter(Op):
    x = operand_def(ANY)
    indices = operand_def(INDICES)
    updates = operand_def(ANY)
    reduction = choice_prop(("none", "add", "mul", "max", "min"))

    def check(self) -> None:
        check_same_dtype(self.x, self.updates)


@define("onnx.ScatterElements")
class ScatterElementsOp(Scatter):
    """`x` with `updates` put, or reduced, where GatherElements would read."""

    axis = int_prop(0)


@define("onnx.ScatterND")
class ScatterNDOp(Scatter):
    """`x` with `updates` put, or reduced, where GatherND would read."""


@define("onnx.Trilu")
class TriluOp(Op):
    """The upper or lower triangle of each matrix, from diagonal `k` on, and zeros elsewhere."""

    x = operand_def(ANY)
    k = opt_operand_def(INDICES)
    upper = flag_prop(True)
