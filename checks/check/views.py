"""The ways in which another file's value may hold one of the source's."""

from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.tensors import takes_sign
from ...numerics.arrays import Array, DType

BYTES = {np.dtype(np.int8), np.dtype(np.uint8)}


class View(NamedTuple):
    is_shifted: bool = False
    """int8 codes may be held as uint8, 128 higher, or the reverse."""
    shape: tuple[int, ...] | None = None
    """The file's shape, once it has the source's axes of size 1."""
    channels: tuple[int, int] = (0, 0)
    """Where the file has the channels, and where the source does."""

    def apply(self, array: Array, dtype: DType) -> Array:
        if self.shape is not None:
            array = array.reshape(self.shape)
        if self.channels[0] != self.channels[1]:
            array = np.moveaxis(array, *self.channels)
        if self.is_shifted:
            array = np.asarray(array.view(np.uint8) ^ 128)
        return array if array.dtype == dtype else array.view(dtype)


def views_of(value: SSAValue, array: Array, expected: Array, moves_axes: bool) -> list[View]:
    """Those that give the type and shape of `expected`, the plainest first."""
    if array.size != expected.size:
        return []
    shifts = [False] if takes_sign(value, expected.dtype) else []
    if array.dtype != expected.dtype and {array.dtype, expected.dtype} == BYTES:
        shifts.append(True)
    shape, layouts = expected.shape, list[tuple[tuple[int, ...] | None, tuple[int, int]]]()
    if array.shape == shape:
        layouts.append((None, (0, 0)))
    if moves_axes:
        ways = [(shape, (0, 0))] if array.shape != shape else []
        if len(shape) > 2:
            ways.append(((shape[0], *shape[2:], shape[1]), (-1, 1)))
            ways.append(((shape[0], shape[-1], *shape[1:-1]), (1, -1)))
        layouts += [way for way in ways if _squeezed(way[0]) == _squeezed(array.shape)]
    return [View(is_shifted, *layout) for layout in layouts for is_shifted in shifts]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
