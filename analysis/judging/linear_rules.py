"""Error rules for ops that move, add and multiply. Passes are judged by most of them too."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dialects.base import Op
from ...dialects.interfaces import Clamps, Product
from ...dialects.onnx import elementwise, indexing, layers, movement, reductions
from ...dialects.onnx.moves import MAX_POOLS, is_move
from ...dialects.onnx.resize import ResizeOp
from ...dialects.shared import Convolution, Pooling
from ...interpreter.kernels.reductions import reduced_axes
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, is_float
from .arithmetic import FLOAT32
from .rules import Evaluation, Operand, error_rule

ROUNDINGS_PER_OP = 4
"""Beside those of its sum: a product, a scaling, a bias and the result's own."""
_DIRECTED = (
    movement.Movement,
    ResizeOp,
    reductions.Reduction,
    reductions.Cumulative,
    indexing.TriluOp,
)


def _carriers(op: Op, at: Evaluation) -> set[Operand]:
    """The operands that hold the op's numbers. The others say where to find them."""
    if isinstance(op, movement.PadOp):
        return {at.x, at.fill}
    if isinstance(op, indexing.Scatter):
        return {at.x, at.updates}
    if isinstance(op, _DIRECTED) and not isinstance(op, movement.ConcatOp):
        return {at.x}
    return set(at.operands.values())


def _is_misdirected(op: Op, at: Evaluation) -> bool:
    """Whether an index, a shape or an axis is in doubt."""
    return not at.is_clean(but=_carriers(op, at))


def _with_carriers(op: Op, at: Evaluation, numbers: Callable[[Operand], Array]) -> list[Any]:
    """The operands' values, with `numbers` in place of the carriers'."""
    carriers = {x for x in _carriers(op, at) if x.value is not None}
    return [np.asarray(numbers(x)) if x in carriers else x.value for x in at.operands.values()]


@error_rule(movement.Movement, *MAX_POOLS, for_passes=True)
@error_rule(indexing.TriluOp)
def move(op: Op, at: Evaluation) -> Any:
    if at.is_clean():
        return (0.0,) * len(op.results)
    if _is_misdirected(op, at):
        return (np.inf,) * len(op.results)
    return prepare(op)(*_with_carriers(op, at, lambda x: x.error))


@error_rule(Clamps, for_passes=True)
def clamp(op: Op, at: Evaluation) -> Array:
    limits = (x.error.max() for x in at.operands.values() if x is not at.x)
    error = at.x.error
    if not at.is_clean():  # A value beyond a limit needs that much of its error to come back.
        error = np.fmax(error - np.abs(at.x.value.astype(np.float64) - at.real), 0)
        error = np.where(np.isfinite(at.x.error), error, np.inf)
    return np.maximum(error, max(limits, default=0.0))


@error_rule(
    layers.FloatConvolution,
    layers.MatMulOp,
    layers.GemmOp,
    layers.AveragePoolOp,
    layers.GlobalAveragePoolOp,
    elementwise.AddOp,
    elementwise.MulOp,
    for_passes=True,
)
@error_rule(elementwise.SumOp, elementwise.MeanOp, reductions.ReduceProdOp, reductions.EinsumOp)
def multilinear(op: Op, at: Evaluation) -> Array:
    """For an op that only multiplies and adds, with no negative factor of its own."""
    if _is_misdirected(op, at):
        return np.array(np.inf)
    worst = size = _positive(op, _with_carriers(op, at, lambda x: x.size))
    if not at.is_clean():
        worst = _positive(op, _with_carriers(op, at, lambda x: x.size + x.error))
    if not is_float(at.real.dtype):
        return np.ceil(worst - size)
    return worst - size + at.arithmetic.sum_error(worst, at.real, terms(op, at), ROUNDINGS_PER_OP)


@error_rule(
    reductions.ReduceSumOp,
    reductions.ReduceMeanOp,
    reductions.ReduceSumSquareOp,
    reductions.ReduceL1Op,
    reductions.ReduceL2Op,
    reductions.Cumulative,
    layers.GlobalAveragePoolOp,
)
def _running_sum(op: Op, at: Evaluation) -> Array:
    """Equal terms round the same way, so `m` of them count as one rounding of weight `m`."""
    error, arithmetic = multilinear(op, at), at.arithmetic
    if not (is_float(at.real.dtype) and at.x.value.size):
        return error
    axes = _summed_axes(op, at)
    count = math.prod(at.x.value.shape[axis] for axis in axes)
    rows = np.sort(np.moveaxis(at.x.size, axes, range(-len(axes), 0)).reshape(-1, count))
    places = np.arange(count)
    firsts = np.maximum.accumulate(np.where(np.diff(rows, prepend=-1) != 0, places, 0), -1)
    # The first `m` odd numbers add up to the square of `m`.
    squares = np.where(rows > 0, 2 * (places - firsts) + 1, 0).sum(-1).max()
    further = min(count, 8 * math.sqrt(squares)) - min(count, 8 * math.sqrt(count))
    if further <= 0:
        return error
    size = _positive(op, _with_carriers(op, at, lambda x: x.size))
    return error + arithmetic.rounding_error(size, further * FLOAT32 / arithmetic.roundoff)


def _summed_axes(op: Op, at: Evaluation) -> tuple[int, ...]:
    if isinstance(op, reductions.Reduction):
        return reduced_axes(op, at.x.value, at.axes.value)
    if isinstance(op, reductions.Cumulative):
        return (int(at.axis.value.item()),)
    return tuple(range(2, at.x.value.ndim))


@error_rule(ResizeOp, for_passes=True)
def _resample(op: ResizeOp, at: Evaluation) -> Array:
    return move(op, at) if is_move(op) else multilinear(op, at)


@error_rule(ResizeOp)
def _resample_in_peer(op: ResizeOp, at: Evaluation) -> Array:
    if op.mode == "nearest":
        return np.abs(move(op, at))
    x: Array = at.x.value
    resized = [
        max(sizes) for sizes in zip(x.shape, at.real.shape, strict=True) if len({*sizes}) > 1
    ]
    largest = at.x.size.max(initial=0)
    # A coordinate in float32 is off in proportion to its size, and so are the weights.
    misplaced = 4 * FLOAT32 * sum(resized) * largest
    if op.rounds:
        misplaced = misplaced + _integer_slack(op, at, len(resized))
    if op.mode == "linear" or not at.is_clean(but=[at.x]):
        return multilinear(op, at) + misplaced
    gain = (1 + abs(op.cubic_coeff_a)) ** max(len(resized), 2)  # Some cubic weights are negative.
    own = at.arithmetic.sum_error(largest, at.real, terms(op, at), ROUNDINGS_PER_OP)
    return gain * (at.x.error.max(initial=0) + own + misplaced)


def _integer_slack(op: ResizeOp, at: Evaluation, axes: int) -> float:
    """ONNX does not say how integers round. onnxruntime truncates, and has weights of 10 bits.

    With `antialias` it has finer weights, but rounds after each axis.
    """
    if op.antialias:
        return 0.5 * max(axes, 1)
    span = float(np.ptp(at.x.value.astype(np.float64))) if at.real.size else 0
    return 0.5 + (axes * 2.0**-10 * span if at.x.value.itemsize == 1 else 0)


@error_rule(indexing.ScatterElementsOp, indexing.ScatterNDOp)
def _scatter(op: indexing.Scatter, at: Evaluation) -> Any:
    if op.reduction in ("add", "mul"):
        return multilinear(op, at)
    if op.reduction == "min" and not _is_misdirected(op, at):
        return np.maximum(at.x.error, at.updates.error.max(initial=0))
    return move(op, at)


def _positive(op: Op, sizes: Sequence[Any]) -> Array:
    """A multilinear op on magnitudes, with no term allowed to cancel another."""
    if isinstance(op, layers.GemmOp):
        a, b, c = sizes
        sizes = [a * np.sign(op.alpha), b, None if c is None else c * np.sign(op.beta)]
    return np.abs(prepare(op)(*sizes))  # A Resize's extrapolation value may be negative.


def terms(op: Op, at: Evaluation) -> int:
    """How many terms each of the op's sums has, at most."""
    x, *_ = at.values
    if isinstance(op, Convolution):
        return at.w.value.size // max(at.real.shape[1], 1)
    if isinstance(op, Product):
        first, _ = op.factors()
        return math.prod(x.shape[axis] for axis in first.summed)
    if isinstance(op, Pooling) and op.kernel_shape:
        return math.prod(op.kernel_shape)
    if isinstance(op, ResizeOp):
        return 4 * x.ndim
    if isinstance(op, reductions.Cumulative):
        return max(x.shape)
    if isinstance(op, reductions.EinsumOp):
        return math.prod(operand.size for operand in at.values) // max(at.real.size, 1)
    if isinstance(op, elementwise.Variadic):
        return len(at.operands)
    if isinstance(op, indexing.Scatter):
        return at.updates.value.size
    return x.size // max(at.real.size, 1)
