"""The geometry of convolution and pooling windows, for any spatial rank."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import Error
from .arrays import Array, Shape, format_shape

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_FREE_PADDING, _MOST_PADDING_RATIO = 2**20, 64


class Axis(NamedTuple):
    """How a window moves along one spatial axis of known size."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    output: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """The length of padded input that the windows cover."""
        return (self.output - 1) * self.stride + self.extent

    def counts(self, include_pad: bool) -> Array:
        """How many elements each window holds. Overhang from `ceil_mode` never counts."""
        low, high = (-self.before, self.size + self.after) if include_pad else (0, self.size)
        starts = np.arange(self.output) * self.stride - self.before
        first = np.clip(-((starts - low) // self.dilation), 0, self.kernel)
        return np.clip(-((starts - high) // self.dilation), 0, self.kernel) - first


@dataclass(frozen=True)
class Window:
    """A window's attributes as ONNX spells them. An empty tuple is the default on every axis."""

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False
    transposed: bool = False
    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()

    def check(self, rank: int) -> None:
        for name, length, least in (
            ("strides", rank, 1),
            ("dilations", rank, 1),
            ("pads", 2 * rank, 0),
            ("output_padding", rank, 0),
            ("output_shape", rank, 1),
        ):
            values: tuple[int, ...] = getattr(self, name)
            if values and len(values) != length:
                raise Error(f"{name} has {len(values)} values, but {length} are needed")
            if any(not least <= value < 2**31 for value in values):
                raise Error(f"{name} must lie in {least}..2^31, but is {list(values)}")
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise Error(f"pads cannot be given together with auto_pad {self.auto_pad}")
        if not self.transposed and (any(self.output_padding) or self.output_shape):
            raise Error("only a transposed convolution has output_padding or output_shape")

    def axes(self, sizes: tuple[int, ...], kernel: tuple[int, ...]) -> list[Axis]:
        axes = [self._axis(i, len(sizes), size, kernel[i]) for i, size in enumerate(sizes)]
        # One attribute of a tiny model could otherwise ask for gigabytes of padding.
        covered = [a.output - 1 + a.extent if self.transposed else a.reach for a in axes]
        useful = math.prod(sizes) + math.prod(axis.output for axis in axes)
        if math.prod(covered) > max(_FREE_PADDING, _MOST_PADDING_RATIO * useful):
            raise Error(
                f"padding an image of {format_shape(sizes)} to {format_shape(covered)} is beyond "
                f"the limit of {_MOST_PADDING_RATIO} times the input and output"
            )
        return axes

    def output_sizes(self, sizes: Shape, kernel: Shape) -> Shape:
        if not sizes or len(sizes) != len(kernel) or any(k is not None and k < 1 for k in kernel):
            raise Error(
                f"a kernel of {format_shape(kernel)} does not suit "
                f"spatial dimensions {format_shape(sizes)}"
            )
        self.check(len(sizes))
        return tuple(
            None if size is None or taps is None else self._axis(i, len(sizes), size, taps).output
            for i, (size, taps) in enumerate(zip(sizes, kernel, strict=True))
        )

    def _axis(self, index: int, rank: int, size: int, kernel: int) -> Axis:
        stride = self.strides[index] if self.strides else 1
        dilation = self.dilations[index] if self.dilations else 1
        before, after = self.pads[index::rank] if self.pads else (0, 0)
        extent = (kernel - 1) * dilation + 1
        same = self.auto_pad.startswith("SAME")
        if self.transposed:
            full = (size - 1) * stride + extent + sum(self.output_padding[index : index + 1])
            if self.output_shape:
                before, after = self._split(full - self.output_shape[index])
            elif same:
                before, after = self._split(max(full - size * stride, 0))
            output = full - before - after
        else:
            if same:
                before, after = self._split(max((size - 1) // stride * stride + extent - size, 0))
            room = size + before + after - extent
            output = (-(-room // stride) if self.ceil_mode else room // stride) + 1
            if self.ceil_mode and (output - 1) * stride >= size + before:
                output -= 1  # A window may not start in the trailing padding.
        if output < 1 or size < 1:
            raise Error(f"a window of {extent} leaves no output on spatial axis {index} of {size}")
        return Axis(size, kernel, stride, dilation, before, after, output)

    def _split(self, total: int) -> tuple[int, int]:
        before = max(total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2, 0)
        return before, total - before


def conv_shape(x: Shape, w: Shape, group: int, window: Window) -> Shape:
    """`w` is `[out, in / group, ...]`, or `[in, out / group, ...]` transposed."""
    if len(x) < 3 or len(x) != len(w):
        raise Error(f"cannot convolve input {format_shape(x)} with weight {format_shape(w)}")
    if group < 1 or (w[0] is not None and w[0] % group):
        raise Error(
            f"group {group} does not divide the first dimension of weight {format_shape(w)}"
        )
    across_groups = None if w[1] is None else w[1] * group
    inputs, outputs = (w[0], across_groups) if window.transposed else (across_groups, w[0])
    if None not in (inputs, x[1]) and inputs != x[1]:
        raise Error(
            f"the input has {x[1]} channels, but weight {format_shape(w)} "
            f"with group {group} takes {inputs}"
        )
    return (x[0], outputs, *window.output_sizes(x[2:], w[2:]))


def output_major(weight: Array, group: int, transposed: bool) -> Array:
    """A convolution's weight as `[out, in / group, ...]`, whichever way it is stored."""
    if not transposed:
        return weight
    grouped = weight.reshape(group, len(weight) // group, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(group * weight.shape[1], *grouped.shape[2:])
