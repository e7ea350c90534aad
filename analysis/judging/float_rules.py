"""Error rules for elementwise functions, Softmax and the normalizations."""

import itertools
from functools import reduce
from typing import Any

import numpy as np

from ...dialects.base import Op
from ...dialects.onnx import activations, elementwise, functions, normalization, reductions
from ...dialects.tensors import FLOATS, dtype_of
from ...interpreter.kernels.normalization import softmax_over
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, along, bit_width, is_float, is_integer
from .arithmetic import Arithmetic
from .linear_rules import terms
from .rules import Evaluation, Operand, error_rule

_STEEPEST = 1.5
"""No slope of a sine, or of Gelu and its kin, is greater."""


def _extremes(operand: Operand) -> tuple[Any, ...]:
    x, error = operand.value, operand.inherited
    return (x,) if error is None else (x - error, x + error, np.where(np.abs(x) <= error, 0.0, x))


def swing(op: Op, at: Evaluation) -> Array:
    """How far a result moves within its operands' errors, if it turns nowhere but at 0."""
    if at.is_clean():
        return np.zeros(())
    dtype, real = dtype_of(op.result), at.real.astype(np.float64)
    moved = np.zeros(real.shape)
    for corner in itertools.product(*map(_extremes, at.operands.values())):
        result = np.asarray(prepare(op)(*corner))
        result = result if FLOATS.accepts(dtype) else result.astype(dtype)
        moved = np.fmax(moved, np.abs(result.astype(np.float64) - real))
    return moved


@error_rule(
    elementwise.SignOp,
    elementwise.MinOp,
    elementwise.MaxOp,
    functions.FloorOp,
    functions.CeilOp,
    functions.RoundOp,
)
def _choice(op: Op, at: Evaluation) -> Array:
    return swing(op, at)


@error_rule(elementwise.NegOp, elementwise.AbsOp)
def _signed(op: Op, at: Evaluation) -> Array:
    return at.x.error


@error_rule(
    elementwise.DivOp,
    functions.SqrtOp,
    functions.ReciprocalOp,
    activations.LeakyReluOp,
    activations.PReluOp,
)
def _basic(op: Op, at: Evaluation) -> Array:
    if not FLOATS.accepts(dtype_of(op.result)):
        return swing(op, at)
    return swing(op, at) + at.arithmetic.rounding_error(np.abs(at.real), 4)


@error_rule(elementwise.SubOp)
def _correctly_rounded(op: Op, at: Evaluation) -> Array:
    """A result that fits its type is exact. A mask's `1 - m` must be, as 3.4e38 multiplies it."""
    dtype = dtype_of(op.result)
    if FLOATS.accepts(dtype) and at.is_clean():
        return np.where(at.real.astype(dtype) == at.real, 0, _basic(op, at))
    return _basic(op, at)


@error_rule(elementwise.CastOp)
def _cast(op: elementwise.CastOp, at: Evaluation) -> Array:
    """ONNX's tests truncate a float to a type narrower than a byte, but its notes round it."""
    dtype, error = dtype_of(op.result), _correctly_rounded(op, at)
    if not (is_integer(dtype) and bit_width(dtype) < 8 and is_float(at.x.value.dtype)):
        return error
    nearest = np.sign(x := at.x.value) * np.floor(np.abs(x) + 0.5)
    wrapped = nearest.astype(np.int64).astype(dtype)
    return error + np.abs(wrapped.astype(np.float64) - at.real.astype(np.float64))


@error_rule(elementwise.ModOp)
def _remainder(op: Op, at: Evaluation) -> Array:
    a, b = at.a.size, at.b.size
    moved = at.a.error + (a / b + 1) * at.b.error
    wraps = (moved > 0) & (np.minimum(a % b, b - a % b) <= moved)
    own = at.arithmetic.rounding_error(b, 2) if is_float(at.real.dtype) else 0
    return np.where(wraps, b + at.b.error, moved) + own


@error_rule(elementwise.PowOp, functions.ExpOp)
def _power(op: Op, at: Evaluation) -> Array:
    if not is_float(at.real.dtype):
        return swing(op, at)
    size = np.abs(at.real)  # The exponent itself is rounded.
    size = size * (1 + np.abs(np.log(np.where(size > 0, size, 1))))
    return swing(op, at) + at.arithmetic.library_error(size)


@error_rule(activations.SigmoidOp, activations.HardSigmoidOp, functions.TanhOp, functions.ErfOp)
def _levelling(op: Op, at: Evaluation) -> Array:
    return swing(op, at) + at.arithmetic.library_error(np.maximum(np.abs(at.real), 1))


def _approximation_error(at: Evaluation) -> Array:
    """Approximations keep an absolute error."""
    return at.arithmetic.library_error(np.maximum(np.abs(at.real), np.maximum(at.x.size, 1)))


@error_rule(functions.FloatFunction)
def _function(op: Op, at: Evaluation) -> Array:
    return swing(op, at) + _approximation_error(at)


@error_rule(
    functions.SinOp,
    functions.CosOp,
    activations.GeluOp,
    activations.SwishOp,
    activations.HardSwishOp,
    activations.MishOp,
)
def _turning(op: Op, at: Evaluation) -> Array:
    return _STEEPEST * at.x.error + _approximation_error(at)


@error_rule(functions.TanOp)
def _tangent(op: Op, at: Evaluation) -> Array:
    return np.where(at.x.error < np.abs(np.cos(at.x.value)), _function(op, at), np.inf)


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    return peak + np.log(np.exp(x - peak).sum(axes, keepdims=True))


def _exponent_error(x: Array, axes: tuple[int, ...], arithmetic: Arithmetic) -> Array:
    """A Softmax's own relative error, which is a LogSoftmax's absolute one."""
    peak, one = x.max(axes, keepdims=True, initial=-np.inf), np.ones(())
    depth, count = (
        np.minimum(peak - x, np.finfo(np.float32).max),
        max(x.size // max(peak.size, 1), 1),
    )
    summed = arithmetic.sum_error(one, one, count, 0) + 2 * arithmetic.library_error(one)
    return 3 * (depth + np.log(count)) * arithmetic.roundoff + summed


def softmax_error(x: Array, error: Array, axes: tuple[int, ...], arithmetic: Arithmetic) -> Array:
    real = softmax_over(x, axes)
    own = real * _exponent_error(x, axes, arithmetic) + arithmetic.library_error(np.zeros(()))
    if not error.any():
        return own
    high = np.fmin(np.exp(x + error - _log_sum_exp(x - error, axes)), 1)
    low = np.fmax(np.exp(x - error - _log_sum_exp(x + error, axes)), 0)
    return own + np.maximum(high - real, real - low)


@error_rule(normalization.SoftmaxOp)
def _softmax(op: normalization.SoftmaxOp, at: Evaluation) -> Array:
    return softmax_error(at.x.value, at.x.error, (op.axis,), at.arithmetic)


@error_rule(normalization.LogSoftmaxOp)
def _log_softmax(op: normalization.LogSoftmaxOp, at: Evaluation) -> Array:
    x, error, axes = at.x.value, at.x.error, (op.axis,)
    # The function is convex, so it rises at least as far as it falls.
    moved = error + _log_sum_exp(x + error, axes) - _log_sum_exp(x, axes)
    return moved + _exponent_error(x, axes, at.arithmetic)


@error_rule(reductions.ReduceLogSumExpOp)
def _reduce_log_sum_exp(op: Op, at: Evaluation) -> Array:
    own = at.arithmetic.library_error(np.abs(at.real) + 2)
    own = own + at.arithmetic.sum_error(np.ones(()), np.ones(()), terms(op, at), 0)
    return prepare(op)(at.x.value + at.x.error, at.axes.value) - at.real + own


@error_rule(reductions.ReduceLogSumOp)
def _reduce_log_sum(op: Op, at: Evaluation) -> Array:
    size, moved = (np.exp(prepare(op)(x, at.axes.value)) for x in (at.x.size, at.x.error))
    total = np.exp(at.real)
    moved = moved + at.arithmetic.sum_error(size, total, terms(op, at), 1)
    return at.arithmetic.library_error(np.abs(at.real) + 1) - np.log1p(-moved / total)


@error_rule(normalization.BatchNormalizationOp)
def _batch_normalization(op: normalization.BatchNormalizationOp, at: Evaluation) -> Array:
    scale, bias, mean, variance = (
        along(operand.size, 1, at.real.ndim)
        for operand in (at.scale, at.bias, at.mean, at.variance)
    )
    size = (at.x.size + mean) * scale / np.sqrt(variance + op.epsilon) + bias
    exact = at.replacing(**{name: Operand(x.value, None) for name, x in at.operands.items()})
    # One operand at a time, doubled for what they do together.
    alone = (exact.replacing(**{name: x}) for name, x in at.operands.items())
    moved = reduce(np.add, (swing(op, one) for one in alone))
    return moved * (1 if at.is_clean(but=[at.x]) else 2) + at.arithmetic.rounding_error(size, 8)


def _standardize(
    op: Any, x: Array, error: Array, axis: int, arithmetic: Arithmetic
) -> tuple[Array, Array, Array, Array]:
    """Over the axes from `axis` on: the scores, and the errors of them, the mean and 1 / root."""
    axes = tuple(range(x.ndim)[axis:])

    def mean(values: Array) -> Array:
        return values.mean(axes, keepdims=True)

    centred, mean_error, square = x, np.zeros(()), mean(x * x)
    if not isinstance(op, normalization.RMSNormalizationOp):
        centred, mean_error = x - mean(x), mean(error)
    variance = mean(centred * centred) + op.epsilon
    root, root_error = np.sqrt(variance), np.sqrt(mean(error * error))
    least_root = np.maximum(root - root_error, np.sqrt(max(op.epsilon, 0)))
    count = arithmetic.roundings_in_sum(x.size // square.size) + 8
    # The variance may be taken as mean(x^2) - mean(x)^2, which cancels.
    inverse_error = root_error / least_root + arithmetic.rounding_error(
        2 * square / variance, count
    )
    mean_error = mean_error + arithmetic.rounding_error(np.sqrt(square), count)
    centred_error = error + mean_error + arithmetic.rounding_error(np.abs(x), count)
    scores = np.abs(centred) / root
    inverse = (inverse_error + arithmetic.rounding_error(np.ones(()), 4)) / root
    return scores, centred_error / least_root + scores * inverse_error, mean_error, inverse


@error_rule(normalization.LayerNormalizationOp, normalization.RMSNormalizationOp)
def _layer_normalization(op: normalization.AlongAxis, at: Evaluation) -> Any:
    if not at.real.size:
        return (0.0,) * len(op.results)
    scores, error, *rest = _standardize(op, at.x.value, at.x.error, op.axis, at.arithmetic)
    error = error * (at.scale.size + at.scale.error) + scores * at.scale.error
    if isinstance(op, normalization.LayerNormalizationOp):
        error = error + at.bias.error + at.arithmetic.rounding_error(at.bias.size, 8)
    return error, *rest


@error_rule(normalization.InstanceNormalizationOp, normalization.GroupNormalizationOp)
def _group_normalization(op: Op, at: Evaluation) -> Array:
    x: Array = at.x.value
    if not x.size:
        return np.zeros(())
    groups = op.num_groups if isinstance(op, normalization.GroupNormalizationOp) else x.shape[1]
    grouped, error = (values.reshape(len(x), groups, -1) for values in (x, at.x.error))
    scores, error = (
        v.reshape(x.shape) for v in _standardize(op, grouped, error, 2, at.arithmetic)[:2]
    )
    scale, scale_error, bias, bias_error = (
        along(values, 1, x.ndim)
        for values in (at.scale.size, at.scale.error, at.bias.size, at.bias.error)
    )
    own = at.arithmetic.rounding_error(bias, 8)
    return error * (scale + scale_error) + scores * scale_error + bias_error + own


@error_rule(normalization.LpNormalizationOp)
def _lp_normalization(op: normalization.LpNormalizationOp, at: Evaluation) -> Array:
    size, error = np.abs(at.real), at.x.error
    norm, norm_error = (np.linalg.norm(v, op.p, op.axis, keepdims=True) for v in (at.x.size, error))
    moved = np.where(
        norm_error > 0, (error + size * norm_error) / np.maximum(norm - norm_error, 0), 0
    )
    return np.fmin(moved, 2) + at.arithmetic.sum_error(size, size, size.shape[op.axis], 8)


@error_rule(normalization.LRNOp)
def _local_response(op: normalization.LRNOp, at: Evaluation) -> Array:
    x, error, size = at.x.size, at.x.error, np.abs(at.real)
    low, high = (np.maximum(end, np.finfo(np.float32).tiny) for end in (x - error, x + error))
    gains = [prepare(op)(end) / end for end in (low, high)]
    moved = np.maximum(high * np.maximum(*gains) - size, size - (x - error) * np.minimum(*gains))
    # A running sum over the channels keeps the roundings of squares that have left its window.
    stale = (
        abs(op.alpha * op.beta) * (x * x).sum(1, keepdims=True) * gains[1] ** np.divide(1, op.beta)
    )
    own = at.arithmetic.library_error(size * (1 + np.abs(np.log(gains[1])) + stale))
    return moved + own + at.arithmetic.sum_error(size, size, op.size, 0)
