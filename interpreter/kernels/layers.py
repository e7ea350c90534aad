"""Float convolutions, matrix products and pools."""

import math

import numpy as np

from ...dialects.onnx import layers as ops
from ...dialects.shared import Averaging
from ...numerics.arrays import Array, along, widened
from ...numerics.windows import Axis
from .. import sliding
from ..registry import kernel


def _ordered(x: Array) -> Array:
    """The order of a float sum follows the layout in memory, on which no result may depend."""
    return np.asarray(widened(x), order="C")


def ordered_filters(w: Array) -> Array:
    """With channels last, as `convolve` multiplies them."""
    return np.moveaxis(_ordered(np.moveaxis(w, 1, -1)), -1, 1)


@kernel(ops.ConvOp, ops.ConvTransposeOp)
def conv(op: ops.FloatConvolution, x: Array, w: Array, bias: Array | None) -> Array:
    w = _ordered(w) if op.TRANSPOSED else ordered_filters(w)
    sums = sliding.convolve(widened(x), w, op.group, op.window)
    return sums if bias is None else sums + along(widened(bias), 1, sums.ndim)


@kernel(ops.MatMulOp)
def matmul(op: ops.MatMulOp, a: Array, b: Array) -> Array:
    if a.dtype.kind == "i" and a.size and b.size:
        # NumPy multiplies integers without BLAS. float64 is as exact while the sums fit it.
        largest = (max(-int(x.min()), int(x.max())) for x in (a, b))
        if math.prod(largest) * a.shape[-1] < 2**53:
            return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    return _ordered(a) @ _ordered(b)


def general_product(op: ops.GeneralProduct, a: Array, b: Array) -> Array:
    return (a.T if op.transA else a) @ (b.T if op.transB else b)


@kernel(ops.GemmOp)
def gemm(op: ops.GemmOp, a: Array, b: Array, c: Array | None) -> Array:
    product = op.alpha * general_product(op, _ordered(a), _ordered(b))
    return product if c is None or op.beta == 0 else product + op.beta * widened(c)


@kernel(ops.MaxPoolOp)
def max_pool(op: ops.MaxPoolOp, x: Array) -> Array | tuple[Array, Array]:
    axes = sliding.pool_axes(x, op.kernel_shape, op.window)
    peaks = sliding.max_pool(x, axes)
    return (peaks, _peak_indices(op, x, axes, peaks)) if len(op.results) > 1 else peaks


def _peak_indices(op: ops.MaxPoolOp, x: Array, axes: list[Axis], peaks: Array) -> Array:
    """Of equal elements, the first in its window wins."""
    image = range(2, x.ndim)
    order = [0, 1, *(reversed(image) if op.storage_order else image)]
    flat = np.arange(x.size).reshape(x.transpose(order).shape).transpose(order)
    values, places = sliding.padded(x, axes, 0), sliding.padded(flat, axes, -1)
    wanted = np.moveaxis(peaks, 1, -1)
    found = np.full(wanted.shape, -1)
    for tap in np.ndindex(*(axis.kernel for axis in axes)):
        steps = zip(tap, axes, strict=True)
        at = np.ix_(
            np.arange(len(x)), *(k * a.dilation + a.stride * np.arange(a.output) for k, a in steps)
        )
        is_peak = (values[at] == wanted) | np.isnan(values[at])
        found = np.where(is_peak & (found < 0), places[at], found)
    return np.moveaxis(found, -1, 1)


@kernel(ops.AveragePoolOp)
def average_pool(op: Averaging, x: Array) -> Array:
    axes = sliding.pool_axes(x, op.kernel_shape, op.window)
    return sliding.average_pool(widened(x), axes, op.count_include_pad)


@kernel(ops.GlobalMaxPoolOp)
def global_max_pool(op: ops.GlobalMaxPoolOp, x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@kernel(ops.GlobalAveragePoolOp)
def global_average_pool(op: ops.GlobalAveragePoolOp, x: Array) -> Array:
    return _ordered(x).mean(tuple(range(2, x.ndim)), keepdims=True)
