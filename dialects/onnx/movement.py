"""Ops that move elements without computing with them."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, opt_operand_def, var_operand_def

from ...errors import Error
from ...numerics.arrays import Array, Shape, compatible, format_shape, normalize_axis
from ..base import Op, check_same_dtype, define
from ..properties import choice_prop, flag_prop, int_prop, ints_prop
from ..tensors import ANY, INDICES, rank_of
from .constant import constant_value


class Movement(Op):
    """Every element of the result is an element of one of the `data` operands."""

    @property
    def data(self) -> Sequence[SSAValue]:
        return self.operands[:1]


class Reshaping(Movement):
    """The elements keep their order."""


def _product(shape: Shape) -> int | None:
    return None if None in shape else math.prod(size or 0 for size in shape)


@define("onnx.Identity")
class IdentityOp(Reshaping):
    """`x` itself."""

    x = operand_def(ANY)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return shapes[0]


@define("onnx.Reshape")
class ReshapeOp(Reshaping):
    """`x` in a new shape, where -1 takes what is left and 0, unless `allowzero`, keeps a size."""

    x = operand_def(ANY)
    shape = operand_def(INDICES)
    allowzero = flag_prop()

    def check(self) -> None:
        if rank_of(self.shape) != 1:
            raise Error("the new shape must be a vector")

    def infer_shape(self, *shapes: Any) -> Shape | None:
        wanted = constant_value(self.shape)
        return None if wanted is None else self.resolve(shapes[0], wanted)

    def resolve(self, old: Shape, wanted: Array) -> Shape:
        sizes: list[int] = wanted.tolist()
        refusal = Error(f"cannot reshape {format_shape(old)} to {format_shape(sizes[:20])}")
        kept = {i for i, size in enumerate(sizes) if size == 0 and not self.allowzero}
        if sizes.count(-1) > 1 or min(sizes, default=0) < -1 or max(kept, default=-1) >= len(old):
            raise refusal
        total = _product(tuple(size for i, size in enumerate(old) if i not in kept))
        given = math.prod(size for i, size in enumerate(sizes) if i not in kept and size != -1)
        if -1 in sizes and (given == 0 or (total or 0) % given):
            raise refusal
        if -1 not in sizes and total not in (None, given) and 0 not in [old[i] for i in kept]:
            raise refusal
        rest = None if total is None else total // (given or 1)
        return tuple(old[i] if i in kept else rest if s == -1 else s for i, s in enumerate(sizes))


@define("onnx.Flatten")
class FlattenOp(Reshaping):
    """`x` as a matrix whose rows are the axes before `axis`."""

    x = operand_def(ANY)
    axis = int_prop(1)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        x: Shape = shapes[0]
        axis = len(x) if self.axis == len(x) else normalize_axis(self.axis, len(x))
        return _product(x[:axis]), _product(x[axis:])


@define("onnx.Transpose")
class TransposeOp(Movement):
    """Axis `i` of the result is axis `perm[i]` of `x`. By default the axes are reversed."""

    x = operand_def(ANY)
    perm = ints_prop()

    @property
    def order(self) -> tuple[int, ...]:
        return self.perm or tuple(reversed(range(rank_of(self.x))))

    def infer_shape(self, *shapes: Any) -> Shape | None:
        if sorted(self.order) != list(range(len(shapes[0]))):
            raise Error(f"perm {list(self.perm)} is no permutation of {len(shapes[0])} axes")
        return tuple(shapes[0][axis] for axis in self.order)


@define("onnx.Concat")
class ConcatOp(Movement):
    """The operands joined along `axis`."""

    parts = var_operand_def(ANY)
    axis = int_prop()

    @property
    def data(self) -> Sequence[SSAValue]:
        return self.parts

    def check(self) -> None:
        if not self.parts:
            raise Error("there is nothing to join")
        check_same_dtype(*self.parts)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return joined_shape(shapes, self.axis)


def joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    first: Shape = shapes[0]
    axis = normalize_axis(axis, len(first))
    for shape in shapes:
        if not compatible((*first[:axis], None, *first[axis + 1 :]), shape):
            raise Error(f"cannot join shapes {format_shape(first)} and {format_shape(shape)}")
    lengths = [shape[axis] for shape in shapes]
    total = None if None in lengths else sum(length or 0 for length in lengths)
    return (*first[:axis], total, *first[axis + 1 :])


@define("onnx.Pad")
class PadOp(Movement):
    """`x` with `pads` elements added before, then after, each of `axes`. Negative pads crop."""

    x = operand_def(ANY)
    pads = operand_def(INDICES)
    fill = opt_operand_def(ANY)
    axes = opt_operand_def(INDICES)
    mode = choice_prop(("constant", "reflect", "edge", "wrap"))

    def check(self) -> None:
        check_same_dtype(self.x, self.fill)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        if shapes[2] and set(shapes[2]) - {1, None}:
            raise Error(f"the fill has one element, not shape {format_shape(shapes[2])}")
        if (widths := self.constant_widths()) is None:
            return (None,) * len(shapes[0])
        return tuple(
            None if size is None else size + sum(pair)
            for size, pair in zip(shapes[0], widths, strict=True)
        )

    def constant_widths(self) -> list[tuple[int, int]] | None:
        pads, axes = constant_value(self.pads), constant_value(self.axes)
        return None if pads is None or (self.axes and axes is None) else self.widths(pads, axes)

    def widths(self, pads: Array, axes: Array | None) -> list[tuple[int, int]]:
        """What is added before and after every axis of `x`."""
        rank = rank_of(self.x)
        listed = range(rank) if axes is None else [normalize_axis(int(a), rank) for a in axes.flat]
        if pads.shape != (2 * len(set(listed)),) or len(set(listed)) != len(listed):
            raise Error(f"pads has {pads.size} values, but {len(listed)} axes need two each")
        pairs = {axis: (int(pads[i]), int(pads[i + len(listed)])) for i, axis in enumerate(listed)}
        return [pairs.get(axis, (0, 0)) for axis in range(rank)]
