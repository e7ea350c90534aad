"""Where each element of a resized tensor comes from, as ONNX's Resize defines it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ..errors import Error
from .arrays import Array, check_size
from .indices import distinct_axes

MODES = ("nearest", "linear", "cubic")
POLICIES = ("stretch", "not_larger", "not_smaller")
TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def scaled_length(size: int, scale: float) -> int:
    """Multiplied in float32, as in onnxruntime: 10 times 0.7 is 7, where ONNX's inference has 6."""
    if not 0 < scale < 2**31:
        raise Error(f"a scale must lie between 0 and 2^31, but is {scale}")
    return int(np.float32(size) * np.float32(scale))


class Taps(NamedTuple):
    """Along one axis, element `i` is `sum(weights[i] * x[indices[i]])`, unless `outside[i]`."""

    indices: Array
    weights: Array
    outside: Array
    """Where the extrapolation value stands instead."""


@dataclass(frozen=True)
class Resampling:
    """The attributes of a Resize."""

    mode: str
    coordinate_transformation_mode: str
    nearest_mode: str
    keep_aspect_ratio_policy: str
    axes: tuple[int, ...]
    antialias: bool
    exclude_outside: bool
    cubic_coeff_a: float

    def taps(
        self, shape: tuple[int, ...], roi: Array | None, scales: Array | None, sizes: Array | None
    ) -> dict[int, Taps]:
        """The taps of each axis that changes."""
        axes = distinct_axes(self.axes or range(len(shape)), len(shape))
        old = [shape[axis] for axis in axes]
        new, ratios = self._extents(old, scales, sizes)
        check_size((dict(enumerate(shape)) | dict(zip(axes, new, strict=True))).values(), np.int8)
        crops = self.coordinate_transformation_mode == "tf_crop_and_resize"
        if crops and (roi is None or roi.shape != (2 * len(axes),) or not np.isfinite(roi).all()):
            raise Error(f"roi needs a start and an end for each of {len(axes)} axes")
        regions = (
            roi.reshape(2, -1).T.tolist() if crops and roi is not None else [[0, 1]] * len(old)
        )
        return {
            axis: self._taps(self._positions(size, length, ratio, *region), size, float(ratio))
            for axis, size, length, ratio, region in zip(
                axes, old, new, ratios, regions, strict=True
            )
            if (length, ratio, region) != (size, 1, [0, 1])
        }

    def _extents(
        self, old: list[int], scales: Array | None, sizes: Array | None
    ) -> tuple[list[int], list[Fraction] | list[float]]:
        """Each axis's new length and its scale, which is exact if it comes from sizes."""
        given = [values for values in (scales, sizes) if values is not None and values.size]
        if len(given) != 1 or given[0].shape != (len(old),):
            raise Error(f"either scales or sizes must have a value for each of {len(old)} axes")
        if given[0] is scales:
            return list(map(scaled_length, old, given[0].tolist())), given[0].tolist()
        new: list[int] = given[0].tolist()
        pairs = list(zip(new, old, strict=True))
        if any(length != size and min(length, size) <= 0 for length, size in pairs):
            raise Error(f"cannot resize {old} to {new}")
        ratios = [Fraction(length or 1, size or 1) for length, size in pairs]
        if self.keep_aspect_ratio_policy == "stretch":
            return new, ratios
        ratio = (min if self.keep_aspect_ratio_policy == "not_larger" else max)(ratios)
        return [math.floor(ratio * size + Fraction(1, 2)) for size in old], [ratio] * len(old)

    def _positions(
        self, size: int, length: int, ratio: Fraction | float, start: float, end: float
    ) -> Array:
        """The source coordinate of each of `length` elements."""
        check_size([length], np.float64)
        index = np.arange(length, dtype=np.float64)

        def unscaled(position: Array) -> Array:
            if isinstance(ratio, Fraction):
                return position * ratio.denominator / ratio.numerator
            # A float32 scale of 0.6 must send 3 to 5, and not to the pixel before it.
            exact = position / ratio
            return exact.astype(np.float32).astype(np.float64) if self.mode == "nearest" else exact

        match self.coordinate_transformation_mode:
            case "asymmetric":
                return unscaled(index)
            case "tf_half_pixel_for_nn":
                return unscaled(index + 0.5)
            case "half_pixel_symmetric":
                return unscaled(index + 0.5 - length / 2) + (size - 1) / 2
            case "pytorch_half_pixel" | "align_corners" if length == 1:
                return index
            case "tf_crop_and_resize" if length == 1:
                return index + (start + end) * (size - 1) / 2
            case "align_corners" | "tf_crop_and_resize":
                return start * (size - 1) + index * (end - start) * (size - 1) / (length - 1)
            case _:
                return unscaled(index + 0.5) - 0.5

    def _taps(self, positions: Array, size: int, ratio: float) -> Taps:
        crops = self.coordinate_transformation_mode == "tf_crop_and_resize"
        outside = crops & ((positions < 0) | (positions > size - 1))
        centres = np.where(outside, 0, positions)[:, None]
        if self.mode == "nearest":
            indices, weights = NEAREST[self.nearest_mode](centres), np.ones_like(centres)
        else:
            narrowing = min(ratio, 1) if self.antialias and positions.size else 1
            reach = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
            indices = np.floor(centres) + np.arange(1 - reach, 1 + reach)
            weights = self._filter(np.abs(indices - centres) * narrowing)
            if self.exclude_outside:
                weights *= (indices >= 0) & (indices < size)
            weights /= weights.sum(1, keepdims=True)
        return Taps(np.clip(indices, 0, size - 1).astype(np.int64), weights, outside)

    def _filter(self, distance: Array) -> Array:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a = self.cubic_coeff_a
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * (distance - 2) ** 2
        return np.select([distance < 1, distance < 2], [near, far])
