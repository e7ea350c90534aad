"""Ops that measure tensors, or make them to measure."""

import math

import numpy as np

from ...dialects.onnx import shapes as ops
from ...errors import Error
from ...numerics.arrays import Array, along, check_size, is_float, normalize_axis
from ...numerics.indices import scalar, vector
from ..registry import kernel
from .tables import register

register({ops.SizeOp: np.size})


@kernel(ops.ShapeOp)
def shape(op: ops.ShapeOp, x: Array) -> Array:
    return np.array(x.shape[op.start : op.end], np.int64)


@kernel(ops.NonZeroOp)
def non_zero(op: ops.NonZeroOp, x: Array) -> Array:
    check_size((x.ndim, int(np.count_nonzero(x))), np.int64)
    return np.argwhere(x).T


@kernel(ops.ConstantOfShapeOp)
def constant_of_shape(op: ops.ConstantOfShapeOp, wanted: Array) -> Array:
    value = np.zeros((), np.float32) if op.value is None else op.value.reshape(())
    check_size(sizes := vector(wanted, "shape"), value.dtype)
    return np.full(sizes, value)


@kernel(ops.RangeOp)
def arithmetic_range(op: ops.RangeOp, *operands: Array) -> Array:
    start, limit, delta = map(scalar, operands, ("start", "limit", "delta"))
    if delta == 0 or not math.isfinite(steps := (limit - start) / delta):
        raise Error(f"there is no range from {start} to {limit} in steps of {delta}")
    count = math.ceil(steps) if is_float(operands[0].dtype) else -((start - limit) // delta)
    check_size([max(count, 0)], np.int64)
    values: Array = start + np.arange(max(int(count), 0)) * delta
    return values


@kernel(ops.OneHotOp)
def one_hot(op: ops.OneHotOp, indices: Array, depth: Array, values: Array) -> Array:
    if values.shape != (2,) or not 1 <= (size := scalar(depth, "depth")) < math.inf:
        raise Error("a positive depth and two values are needed")
    axis, size = normalize_axis(op.axis, indices.ndim + 1), int(size)
    check_size((*indices.shape, size), np.int64)
    hot = np.expand_dims(indices.astype(np.int64), axis)
    positions = along(np.arange(size), axis, hot.ndim)
    is_hot: Array = np.where(hot < 0, hot + size, hot) == positions
    return values[is_hot.astype(np.intp)]
