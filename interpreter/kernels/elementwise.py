"""Elementwise `onnx` ops."""

import numpy as np

from ...dialects.onnx import elementwise as ops
from ...numerics.arrays import Array
from ..registry import kernel


@kernel(ops.AddOp)
def add(op: ops.AddOp, a: Array, b: Array) -> Array:
    return a + b


@kernel(ops.MulOp)
def mul(op: ops.MulOp, a: Array, b: Array) -> Array:
    return a * b


@kernel(ops.ReluOp)
def relu(op: ops.ReluOp, x: Array) -> Array:
    return np.maximum(x, np.zeros((), x.dtype))


@kernel(ops.ClipOp)
def clip(op: ops.ClipOp, x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


@kernel(ops.CastOp)
def cast(op: ops.CastOp, x: Array) -> Array:
    return x  # Every result is cast to its declared type.
