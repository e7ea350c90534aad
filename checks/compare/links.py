"""How a value of the quantized model holds one of the float model's."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array
from ...numerics.quantization import Quantization

Channels: TypeAlias = Literal["same", "first", "last"]
"""Where the quantized model has the channels, if not where the float one does."""
_MOST_ROWS, _MOST_COLUMNS = 512, 256


def _order(channels: Channels, rank: int) -> list[int]:
    axes = list(range(rank))
    if channels == "same":
        return axes
    return [0, *axes[2:], 1] if channels == "last" else [0, rank - 1, *axes[1:-1]]


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def layouts(ours: Array, theirs: Array) -> list[Channels]:
    """The ways in which `theirs` may hold `ours`. A plain reshape is among them."""
    if ours.size != theirs.size or not ours.size:
        return []
    moved: list[Channels] = (
        ["last", "first"] if len(squeezed(ours.shape)) > 1 < ours.ndim - 1 else []
    )
    return [
        "same",
        *(x for x in moved if squeezed(arrange(ours, x).shape) == squeezed(theirs.shape)),
    ]


def arrange(ours: Array, channels: Channels) -> Array:
    return ours.transpose(_order(channels, ours.ndim))


def restore(theirs: Array, channels: Channels, like: Array) -> Array:
    shaped = theirs.reshape(arrange(like, channels).shape)
    return shaped.transpose(np.argsort(_order(channels, like.ndim)))


@dataclass(frozen=True, eq=False)
class Link:
    ours: SSAValue
    theirs: SSAValue
    channels: Channels = "same"
    grid: Quantization | None = None

    def encode(self, real: Array, shape: tuple[int, ...]) -> Array:
        held = arrange(real, self.channels).reshape(shape)
        return (
            self.grid.quantize(held)
            if self.grid
            else held.astype(dtype_of(self.theirs), copy=False)
        )

    def decode(self, held: Array, like: Array) -> Array:
        real = self.grid.dequantize(held, like.dtype) if self.grid else held
        return restore(real, self.channels, like).astype(like.dtype, copy=False)


def columns(array: Array, axis: int) -> Array:
    """A bounded excerpt, with a column for each of some channels. Masks' huge values become 0."""
    table = np.moveaxis(np.atleast_2d(array), axis, -1)
    table = table[..., :: -(-table.shape[-1] // _MOST_COLUMNS)]
    table = table.reshape(-1, table.shape[-1])
    table = table[:: (len(table) // _MOST_ROWS) | 1].astype(np.float64)
    return np.where(abs(table) < 1e30, table, 0)


def unexplained(ours: Array, theirs: Array, centred: bool = True) -> float:
    """The share of the power of `ours` that no factor for each column of `theirs` explains."""
    if len(ours) < 8:  # So few rows would fit by chance.
        ours, theirs = ours.reshape(-1, 1), theirs.reshape(-1, 1)
    if centred:
        ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
    power, their_power = np.square(ours).sum(), np.square(theirs).sum(0)
    explained = np.square((ours * theirs).sum(0)) / np.where(their_power, their_power, 1)
    return max(1 - float(explained.sum() / power), 0) if power else float(their_power.any())


def unlikeness(ours: Array, theirs: Array) -> tuple[float, Channels]:
    """From 0 to 1, whatever scale and offset each channel has; 2 if the sizes differ."""
    found: list[tuple[float, Channels]] = [
        (unexplained(columns(ours, axis), columns(restore(theirs, way, ours), axis)), way)
        for way in layouts(ours, theirs)
        for axis in channel_axes(ours)
    ]
    return min(found, key=lambda pair: pair[0], default=(2.0, "same"))


def channel_axes(array: Array) -> tuple[int, ...]:
    return (1, -1) if array.ndim > 2 else (-1,)
