"""Resampling, one axis at a time."""

from functools import reduce

import numpy as np

from ...dialects.onnx.resize import ResizeOp
from ...numerics.arrays import Array, along, check_size, is_integer
from ...numerics.quantization import whole_numbers
from ...numerics.resampling import Taps
from ..registry import kernel


def _interpolate(x: Array, axis: int, taps: Taps) -> Array:
    terms = (
        x.take(indices, axis) * along(weights, axis, x.ndim)
        for indices, weights in zip(taps.indices.T, taps.weights.T, strict=True)
    )
    return reduce(np.add, terms)


@kernel(ResizeOp)
def resize(
    op: ResizeOp, x: Array, roi: Array | None, scales: Array | None, sizes: Array | None
) -> Array:
    if op.rounds and is_integer(x.dtype):
        return whole_numbers(x.dtype).quantize(resize(op, x.astype(np.float64), roi, scales, sizes))
    axes = op.resampling.taps(x.shape, roi, scales, sizes)
    for axis, taps in axes.items():
        check_size((*x.shape[:axis], len(taps.indices), *x.shape[axis + 1 :]), x.dtype)
        nearest = op.mode == "nearest"
        x = x.take(taps.indices[:, 0], axis) if nearest else _interpolate(x, axis, taps)
    for axis, taps in axes.items():
        if taps.outside.any():
            fill = np.array(op.extrapolation_value).astype(x.dtype)
            x = np.where(along(taps.outside, axis, x.ndim), fill, x)
    return x
