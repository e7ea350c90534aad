"""Sliding windows, and the pools."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from .....dialects import qint
from .....dialects.onnx.layers import GlobalMaxPoolOp, MaxPoolOp
from .....errors import Error
from .....interpreter.sliding import window_counts
from .....numerics.arrays import Array, integer_range, is_integer
from .....numerics.windows import Axis, Window
from ..tensors import Tensor, TensorLike, limits_of
from .elementwise import centred, finish, from_position, round_float, shift_right
from .registry import Destination, emits
from .scalars import Float
from .tensors import Function, Generic, loops


def canvas(function: Function, x: TensorLike, axes: list[Axis], fill: float) -> TensorLike:
    """Exactly what the windows cover."""
    widths = [(a.before, a.reach - a.before - n) for a, n in zip(axes, x.shape[2:], strict=True)]
    return function.pad(x, [(0, 0), (0, 0), *widths], np.array(fill))


def window_index(axes: list[Axis], positions: list[str], taps: list[str]) -> list[str]:
    places = zip(axes, positions, taps, strict=True)
    return [f"{at} * {axis.stride} + {tap} * {axis.dilation}" for axis, at, tap in places]


def steps(axes: list[Axis]) -> dict[str, list[int]]:
    return {"strides": [a.stride for a in axes], "dilations": [a.dilation for a in axes]}


def subtract(
    function: Function, x: TensorLike, zero_point: TensorLike, dtype: type[np.integer]
) -> TensorLike:
    """`x - zero_point` in a type that holds it."""
    if not isinstance(x, Tensor) and not isinstance(zero_point, Tensor):
        return (x.astype(np.int64) - zero_point.astype(np.int64)).astype(dtype)
    if x.dtype == dtype and limits_of(zero_point) == (0, 0):
        return x
    body = Generic(function, x.shape)
    return body.store(centred(body, x, zero_point), dtype)


def _pool(function: Function, kind: str, x: TensorLike, axes: list[Axis], start: float) -> Tensor:
    """The sum or the maximum of each window of signed integers, or the maximum of floats."""
    out = function.full((*x.shape[:2], *(axis.output for axis in axes)), start, x.dtype)
    window = function.empty((axis.kernel for axis in axes), x.dtype)
    x, rank = canvas(function, x, axes, start), x.ndim
    if len(axes) == 2:
        return function.named(f"pooling_nchw_{kind}", [x, window], out, (), **steps(axes))
    body, taps = Generic(function, out.shape, len(axes)), loops(rank + len(axes), rank)
    body.load(window, taps)
    element = body.load(x, [*loops(2), *window_index(axes, loops(rank, 2), taps)])
    op = "addi" if kind == "sum" else "maxsi" if is_integer(x.dtype) else "maximumf"
    return body.reduce(f"arith.{op}", element, out)


@emits(MaxPoolOp, GlobalMaxPoolOp)
def max_pool(op: MaxPoolOp | GlobalMaxPoolOp, result: Destination, x: TensorLike) -> TensorLike:
    if len(op.results) > 1:
        raise Error("the indices of the maxima are not supported")
    kernel, window = (op.kernel_shape, op.window) if isinstance(op, MaxPoolOp) else ((), Window())
    function, axes = result.function, window.axes(x.shape[2:], kernel or x.shape[2:])
    if not is_integer(x.dtype):
        return _pool(function, "max", x, axes, -math.inf)
    signed = np.dtype(f"i{x.dtype.itemsize}").type
    lowest = integer_range(signed)[0]
    if x.dtype.kind != "u":
        return _pool(function, "max", x, axes, lowest)
    # The named op compares signed integers, so unsigned ones are moved there and back.
    peaks = _pool(
        function, "max", subtract(function, x, np.array(-lowest, x.dtype), signed), axes, lowest
    )
    return subtract(function, peaks, np.array(lowest), x.dtype.type)


def _sums(op: qint.Mean, function: Function, x: TensorLike, axes: list[Axis]) -> Tensor:
    (low, high), (least, most) = limits_of(x), limits_of(op.x_zero_point)
    bound = max(high - least, most - low) * math.prod(axis.kernel for axis in axes)
    x = subtract(function, x, op.x_zero_point, np.int32 if bound < 2**31 else np.int64)
    return replace(_pool(function, "sum", x, axes, 0), limits=(-bound, bound))


def _geometry(op: qint.Mean, x: TensorLike) -> tuple[list[Axis], Array]:
    axes = op.window.axes(x.shape[2:], op.kernel_shape or x.shape[2:])
    return axes, window_counts(axes, op.count_include_pad)


@emits(qint.AveragePoolOp)
def average_pool(op: qint.AveragePoolOp, result: Destination, x: TensorLike) -> TensorLike:
    body, (axes, counts) = result.generic(), _geometry(op, x)
    doubled, count = body.whole(_sums(op, result.function, x, axes)) * 2, body.whole(counts)
    multiplier = body.whole(op.multiplier)
    # The factors are divided one by one, since their product may not fit 64 bits.
    (whole, rest), (times, part) = doubled.divide(count), multiplier.divide(count)
    carry, lost = (rest * part).divide(count)
    # The mean in quarters, made odd if it is inexact, rounds as the mean does.
    quarters = (whole * multiplier + rest * times + carry) * 2 + lost.clamp(-1, 1)
    return finish(op, body, shift_right(quarters, body.whole(op.shift) + 2, op.rounding))


def _ordered_sum(
    op: qint.AveragePoolFloatOp, body: Generic, x: TensorLike, axes: list[Axis]
) -> Float:
    """Unrolled, since a compiler may reorder a reduction."""
    function = body.function
    x = canvas(function, subtract(function, x, op.x_zero_point, np.int32), axes, 0)
    scale, terms = body.real(op.x_scale), list[Float]()
    for tap in np.ndindex(*(axis.kernel for axis in axes)):
        starts = [(k * axis.dilation, axis) for k, axis in zip(tap, axes, strict=True)]
        ranges = [range(at, at + axis.output * axis.stride, axis.stride) for at, axis in starts]
        terms.append(body.real(function.slice(x, [*map(range, x.shape[:2]), *ranges])) * scale)
    return reduce(Float.__add__, terms)


@emits(qint.AveragePoolFloatOp)
def average_pool_float(
    op: qint.AveragePoolFloatOp, result: Destination, x: TensorLike
) -> TensorLike:
    body, (axes, counts) = result.generic(), _geometry(op, x)
    x_scale, scale, counts = (v.astype(np.float32) for v in (op.x_scale, op.scale, counts))
    is_global = all((axis.kernel, axis.before, axis.after) == (axis.size, 0, 0) for axis in axes)
    if op.formula == "onnxruntime" and not is_global:
        mean = _ordered_sum(op, body, x, axes) / body.real(counts) / body.real(scale)
        return finish(op, body, round_float(op, mean + body.real(op.zero_point)), inside=True)
    sums = body.real(_sums(op, result.function, x, axes))
    if not op.formula.startswith("fbgemm"):
        return finish(op, body, round_float(op, sums * body.real(x_scale / (scale * counts))))
    multiplier, zero = body.real(x_scale / scale / counts), body.real(op.zero_point)
    if op.kernel_shape:
        code = round_float(op, sums * multiplier) + body.whole(op.zero_point)
    else:
        code = round_float(op, sums.fma(multiplier, zero))
    if tail := x.shape[1] % (16 if op.kernel_shape and op.formula == "fbgemm" else 8):
        tail_code = round_float(op, sums * multiplier + zero)
        code = from_position(body.position(1), x.shape[1] - tail, tail_code, code)
    return finish(op, body, code, inside=True)
