"""The `qint` dialect."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...dialects import qint
from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.accumulators import centred, centred_range
from ...numerics.arrays import Array, broadcasts_to, largest_magnitude
from ...numerics.quantization import Quantization
from ...numerics.rounding import divide, round_float, saturate, shift_right
from .. import sliding
from ..products import IntegerConv, IntegerMatMul
from ..registry import Kernel, kernel, prepares


def finish(op: qint.Rounded, rounded: Array) -> Array:
    """Add the zero point and saturate."""
    if op.zero_point.any():
        rounded = np.asarray(rounded + op.zero_point.astype(rounded.dtype), rounded.dtype)
    return saturate(rounded, dtype_of(op.result), op.min, op.max)


@kernel(qint.QuantizeOp)
def quantize(op: qint.QuantizeOp, x: Array) -> Array:
    steps = Quantization(op.scale, op.zero_point).steps(x)
    wide = np.float64 if dtype_of(op.result).itemsize > 2 else np.float32
    return finish(op, np.asarray(round_float(steps, op.rounding), wide))


@kernel(qint.DequantizeOp)
def dequantize(op: qint.DequantizeOp, x: Array) -> Array:
    wide = np.float64 if 8 in (op.scale.itemsize, dtype_of(op.result).itemsize) else np.float32
    real = Quantization(op.scale, op.zero_point).dequantize(x, wide)
    if op.bias is not None:
        real = real + op.bias.astype(wide)
    return real if op.min is None and op.max is None else np.clip(real, op.min, op.max)


@prepares(qint.ConvOp, qint.MatMulOp)
def accumulate(op: qint.Accumulating) -> Kernel:
    known_zero = constant_value(op.x_zero_point) if op.x_zero_point else np.array(0)
    x_range = centred_range(dtype_of(op.x), known_zero)
    pack: Callable[..., Callable[..., Array]] = partial(IntegerMatMul, x_range=x_range)
    if isinstance(op, qint.ConvOp):
        pack = partial(IntegerConv, x_range=x_range, group=op.group, window=op.window)
    weights: list[Any] = [constant_value(op.w), constant_value(op.w_zero_point)]
    is_constant = weights[0] is not None and (weights[1] is not None or not op.w_zero_point)
    packed = pack(*weights) if is_constant else None
    dtype = dtype_of(op.result)

    def run(x: Array, w: Array, x_zero: Any, w_zero: Any, bias: Array | None) -> Array:
        sums = np.asarray((packed or pack(w, w_zero))(x, x_zero)).astype(dtype, copy=False)
        return sums if bias is None else sums + bias.astype(dtype)

    return run


def _weighted_sum(
    op: qint.FixedPoint, offset: Array, *terms: tuple[Array, Array, Array], headroom: int = 1
) -> Array:
    """`offset + sum((x - zero_point) * multiplier)`, in Python's integers if int64 is too small."""
    largest = largest_magnitude(offset) + sum(
        (largest_magnitude(x) + largest_magnitude(zero_point)) * largest_magnitude(multiplier)
        for x, zero_point, multiplier in terms
    )
    fits = max(largest, 1 << largest_magnitude(op.shift)) * headroom < 2**62
    wide = np.int64 if fits else object
    total: Array | None = None
    for x, zero_point, multiplier in terms:
        # Rank 1 at least, since NumPy turns a scalar of Python integers back into int64.
        term = np.atleast_1d(x).astype(wide)
        if zero_point.any():
            term = term - np.atleast_1d(zero_point).astype(wide)
        factor = np.atleast_1d(multiplier).astype(wide)
        in_place = broadcasts_to(factor.shape, term.shape)
        term = np.multiply(term, factor, out=term if in_place else None)
        total = term if total is None else total + term
    assert total is not None
    return total + np.atleast_1d(offset).astype(wide) if offset.any() else total


def _shifted(op: qint.FixedPoint, total: Array) -> Array:
    shift = np.atleast_1d(op.shift).astype(total.dtype)
    result = finish(op, shift_right(total, shift, op.rounding))
    return result if rank_of(op.result) else result.reshape(())


@kernel(qint.RescaleOp)
def rescale(op: qint.RescaleOp, x: Array) -> Array:
    return _shifted(op, _weighted_sum(op, op.offset, (x, op.x_zero_point, op.multiplier)))


@kernel(qint.AddOp)
def add(op: qint.AddOp, a: Array, b: Array) -> Array:
    terms = (a, op.a_zero_point, op.a_multiplier), (b, op.b_zero_point, op.b_multiplier)
    return _shifted(op, _weighted_sum(op, np.array(0), *terms))


@kernel(qint.AveragePoolOp)
def average_pool(op: qint.AveragePoolOp, x: Array) -> Array:
    axes = sliding.pool_axes(x, op.kernel_shape, op.window)
    counts = sliding.window_counts(axes, op.count_include_pad)
    sums, zero = sliding.sum_pool(centred(x, op.x_zero_point), axes), np.array(0)
    total = _weighted_sum(op, zero, (sums, zero, op.multiplier), headroom=4 * int(counts.max()))
    divisor = counts.astype(total.dtype) << np.atleast_1d(op.shift).astype(total.dtype)
    return finish(op, divide(total, divisor, op.rounding))
