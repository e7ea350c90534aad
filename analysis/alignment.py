"""The ways in which another model's value may hold one of the source's."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from ..dialects.tensors import takes_sign
from ..numerics.arrays import Array, DType

BYTES = {np.dtype(np.int8), np.dtype(np.uint8)}
Sizes: TypeAlias = tuple[int, ...]
Channels: TypeAlias = Literal["same", "last", "first"]
"""Where the other model has the channels, if not where the source does."""
WAYS: tuple[Channels, ...] = ("same", "last", "first")


def _order(channels: Channels, rank: int) -> list[int]:
    axes = list(range(rank))
    if channels == "same":
        return axes
    return [0, *axes[2:], 1] if channels == "last" else [0, rank - 1, *axes[1:-1]]


def _arranged(shape: Sizes, channels: Channels) -> list[int]:
    return [shape[axis] for axis in _order(channels, len(shape))]


def arrange(ours: Array, channels: Channels) -> Array:
    return ours.transpose(_order(channels, ours.ndim))


def restore(theirs: Array, channels: Channels, shape: Sizes) -> Array:
    """Undoes `arrange` and any reshape, for a value of the source that has `shape`."""
    shaped = theirs.reshape(_arranged(shape, channels))
    return shaped.transpose(np.argsort(_order(channels, len(shape))))


def layouts(ours: Sizes, theirs: Sizes) -> list[Channels]:
    """The ways that turn one shape into the other, but for axes of size 1."""
    sizes = [size for size in theirs if size != 1]
    return [
        way
        for way in (WAYS if len(ours) > 2 and len(sizes) > 1 else WAYS[:1])
        if [size for size in _arranged(ours, way) if size != 1] == sizes
    ]


class View(NamedTuple):
    is_shifted: bool = False
    """int8 codes may be held as uint8, 128 higher, or the reverse."""
    channels: Channels = "same"
    shape: Sizes | None = None
    """The source's, if the value is not laid out as it is there."""

    def apply(self, array: Array, dtype: DType) -> Array:
        if self.shape is not None:
            array = restore(array, self.channels, self.shape)
        if self.is_shifted:
            array = np.asarray(array.view(np.uint8) ^ 128)
        return array if array.dtype == dtype else array.view(dtype)

    def undo(self, array: Array, like: Array) -> Array:
        """The source's `array`, held as the other model holds `like`."""
        if self.is_shifted:
            array = np.asarray(array.view(np.uint8) ^ 128)
        if self.shape is not None:
            array = arrange(array, self.channels).reshape(like.shape)
        return array if array.dtype == like.dtype else array.view(like.dtype)


def views_of(value: SSAValue, array: Array, expected: Array, moves_axes: bool) -> list[View]:
    """Those that give the type and shape of `expected`, the plainest first."""
    if array.size != expected.size:
        return []
    shifts = [False] if takes_sign(value, expected.dtype) else []
    if array.dtype != expected.dtype and {array.dtype, expected.dtype} == BYTES:
        shifts.append(True)
    views: list[View] = []
    for way in layouts(expected.shape, array.shape):
        is_plain = way == "same" and array.shape == expected.shape
        if is_plain or moves_axes:
            views += [View(shift, way, None if is_plain else expected.shape) for shift in shifts]
    return views
