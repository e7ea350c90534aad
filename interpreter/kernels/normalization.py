"""Softmax and the normalisations."""

import math

import numpy as np

from ...dialects.onnx import normalization as ops
from ...errors import Error
from ...numerics.arrays import Array, along
from ..registry import kernel
from .tables import double


def _below_peak(x: Array, axis: int | tuple[int, ...]) -> Array:
    x = double(x)
    return x - x.max(axis, keepdims=True, initial=-np.inf)


def softmax_over(x: Array, axes: int | tuple[int, ...]) -> Array:
    powers = np.exp(_below_peak(x, axes))
    return powers / powers.sum(axes, keepdims=True)


@kernel(ops.SoftmaxOp)
def softmax(op: ops.SoftmaxOp, x: Array) -> Array:
    return softmax_over(x, op.axis)


@kernel(ops.LogSoftmaxOp)
def log_softmax(op: ops.LogSoftmaxOp, x: Array) -> Array:
    x = _below_peak(x, op.axis)
    # The peak's own term, 1, would swamp tiny ones.
    others = np.exp(x).sum(op.axis, keepdims=True, where=x != 0)
    return x - np.log1p(others + ((x == 0).sum(op.axis, keepdims=True) - 1))


@kernel(ops.HardmaxOp)
def hardmax(op: ops.HardmaxOp, x: Array) -> Array:
    positions: Array = np.indices(x.shape, sparse=True)[op.axis]
    return (positions == x.argmax(op.axis, keepdims=True)).astype(x.dtype) if x.size else x


@kernel(ops.LpNormalizationOp)
def lp_normalization(op: ops.LpNormalizationOp, x: Array) -> Array:
    norm = np.linalg.norm(double(x), op.p, op.axis, keepdims=True)
    return np.where(norm == 0, 0, x / norm)


def _mean_from(axis: int, x: Array) -> Array:
    axes = tuple(range(x.ndim)[axis:])
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis:])


def _inverse_root(x: Array, axis: int, epsilon: float) -> Array:
    return 1 / np.sqrt(_mean_from(axis, x * x) + epsilon)


def _standardize(x: Array, axis: int, epsilon: float) -> tuple[Array, Array, Array]:
    """The standard scores over the axes from `axis` on, the mean and the inverse deviation."""
    x = double(x)
    centred = x - (mean := _mean_from(axis, x))
    inverse = _inverse_root(centred, axis, epsilon)
    return centred * inverse, mean, inverse


@kernel(ops.LayerNormalizationOp)
def layer_normalization(
    op: ops.LayerNormalizationOp, x: Array, scale: Array, bias: Array | None
) -> Array | tuple[Array, ...]:
    scores, *statistics = _standardize(x, op.axis, op.epsilon)
    y = scores * scale if bias is None else scores * scale + bias
    return (y, *statistics[: len(op.results) - 1]) if len(op.results) > 1 else y


@kernel(ops.RMSNormalizationOp)
def rms_normalization(op: ops.RMSNormalizationOp, x: Array, scale: Array) -> Array:
    x = double(x)
    return x * _inverse_root(x, op.axis, op.epsilon) * scale


def _affine(x: Array, scale: Array, bias: Array) -> Array:
    return x * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@kernel(ops.BatchNormalizationOp)
def batch_normalization(
    op: ops.BatchNormalizationOp, x: Array, scale: Array, bias: Array, mean: Array, variance: Array
) -> Array:
    centred = double(x) - along(mean, 1, x.ndim)
    return _affine(centred, scale / np.sqrt(double(variance) + op.epsilon), bias)


@kernel(ops.InstanceNormalizationOp)
def instance_normalization(
    op: ops.InstanceNormalizationOp, x: Array, scale: Array, bias: Array
) -> Array:
    return _affine(_standardize(x, 2, op.epsilon)[0], scale, bias)


@kernel(ops.GroupNormalizationOp)
def group_normalization(op: ops.GroupNormalizationOp, x: Array, scale: Array, bias: Array) -> Array:
    if op.num_groups < 1 or x.shape[1] % op.num_groups:
        raise Error(f"{x.shape[1]} channels do not make {op.num_groups} groups")
    groups = x.reshape(len(x), op.num_groups, math.prod(x.shape[1:]) // op.num_groups)
    return _affine(_standardize(groups, 2, op.epsilon)[0].reshape(x.shape), scale, bias)


@kernel(ops.LRNOp)
def local_response_normalization(op: ops.LRNOp, x: Array) -> Array:
    squares = np.square(double(x))
    sums = np.empty_like(squares)
    for channel in range(x.shape[1]):
        first = max(channel - (op.size - 1) // 2, 0)
        sums[:, channel] = squares[:, first : channel + op.size // 2 + 1].sum(1)
    return x / (op.bias + op.alpha / op.size * sums) ** op.beta
