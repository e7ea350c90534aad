"""Ops that combine or rank the elements along axes."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ...dialects.base import Op
from ...dialects.onnx import reductions as ops
from ...errors import Error
from ...numerics.arrays import (
    Array,
    DType,
    check_size,
    integer_range,
    is_float,
    is_integer,
    normalize_axis,
    widened,
)
from ...numerics.indices import distinct_axes, scalar, vector
from ..registry import kernel
from .elementwise import divide
from .tables import double

Axes: TypeAlias = tuple[int, ...]


def _wide(x: Array) -> Array:
    return double(x) if is_float(x.dtype) else x


def _bounds(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        return -math.inf, math.inf
    return integer_range(dtype) if is_integer(dtype) else (False, True)


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, np.float64 if is_float(x.dtype) else None, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    sums = _sum(x, axes)
    return divide(sums, np.array(math.prod(x.shape[axis] for axis in axes), sums.dtype))


def _max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=_bounds(x.dtype)[0])


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = np.nan_to_num(_max(double(x), axes), posinf=0, neginf=0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


_REDUCTIONS: dict[type[Op], Callable[[Array, Axes], Array]] = {
    ops.ReduceSumOp: _sum,
    ops.ReduceMeanOp: _mean,
    ops.ReduceMaxOp: _max,
    ops.ReduceMinOp: lambda x, axes: x.min(axes, keepdims=True, initial=_bounds(x.dtype)[1]),
    ops.ReduceProdOp: lambda x, axes: _wide(x).prod(axes, keepdims=True),
    ops.ReduceSumSquareOp: lambda x, axes: _sum(np.square(_wide(x)), axes),
    ops.ReduceL1Op: lambda x, axes: _sum(np.abs(x), axes),
    ops.ReduceL2Op: lambda x, axes: np.sqrt(_sum(np.square(double(x)), axes)),
    ops.ReduceLogSumOp: lambda x, axes: np.log(_sum(x, axes)),
    ops.ReduceLogSumExpOp: _log_sum_exp,
}


@kernel(*_REDUCTIONS)
def reduce(op: ops.Reduction, x: Array, axes: Array | None) -> Array:
    chosen = reduced_axes(op, x, axes)
    reduced = _REDUCTIONS[type(op)](widened(x), chosen)
    return reduced if op.keepdims else reduced.squeeze(chosen)


def reduced_axes(op: ops.Reduction, x: Array, axes: Array | None) -> Axes:
    chosen = () if axes is None else distinct_axes(vector(axes, "axes"), x.ndim)
    return chosen if chosen or op.noop_with_empty_axes else tuple(range(x.ndim))


@kernel(ops.ArgMaxOp, ops.ArgMinOp)
def arg_extreme(op: ops.ArgExtreme, x: Array) -> Array:
    axis = normalize_axis(op.axis, x.ndim)
    find = np.argmax if isinstance(op, ops.ArgMaxOp) else np.argmin
    if op.select_last_index:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=op.keepdims)
    return find(x, axis, keepdims=op.keepdims)


@kernel(ops.TopKOp)
def top_k(op: ops.TopKOp, x: Array, k: Array) -> tuple[Array, Array]:
    axis, count = normalize_axis(op.axis, x.ndim), int(scalar(k, "k"))
    if not 0 <= count <= x.shape[axis]:
        raise Error(f"cannot take {count} of {x.shape[axis]} elements")
    if op.largest:  # Of equal elements, the first still comes first.
        backwards = np.argsort(np.flip(widened(x), axis), axis, stable=True)
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(widened(x), axis, stable=True)
    indices: Array = order.take(range(count), axis)
    return np.take_along_axis(x, indices, axis), indices


@kernel(ops.CumSumOp, ops.CumProdOp)
def accumulate(op: ops.Cumulative, x: Array, axis: Array) -> Array:
    along = normalize_axis(scalar(axis, "axis"), x.ndim)
    running = np.cumulative_sum if isinstance(op, ops.CumSumOp) else np.cumulative_prod
    direction = -1 if op.reverse else 1
    totals = running(_wide(x).swapaxes(0, along)[::direction], axis=0, include_initial=True)
    return (totals[:-1] if op.exclusive else totals[1:])[::direction].swapaxes(0, along)


@kernel(ops.EinsumOp)
def einsum(op: ops.EinsumOp, *factors: Array) -> Array:
    inputs, arrow, output = op.equation.replace(" ", "").partition("->")
    sizes: dict[str | int, int] = {}
    for term, factor in zip(inputs.split(","), factors, strict=True):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before + after) - factor.ndim, 0), *after]
        for label, size in zip(labels, factor.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    kept = output if arrow else [letter for letter in inputs if inputs.count(letter) == 1]
    check_size([n for k, n in sizes.items() if isinstance(k, int) or k in kept], factors[0].dtype)
    return np.einsum(op.equation, *map(widened, factors), optimize=True)
