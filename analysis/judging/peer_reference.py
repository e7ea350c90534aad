"""The reference for a peer, which may compute any op in its own way. See docs/correctness.md."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx import activations, elementwise, functions, logic, microsoft, normalization
from ...dialects.onnx import reductions as reduce
from ...dialects.onnx.constant import ConstantOp
from ...dialects.onnx.moves import data_of, is_move
from ...dialects.onnx.quantized import DynamicQuantizeLinearOp
from ...dialects.shared import Elementwise
from ...dialects.tensors import FLOATS, dtype_of
from ...dialects.traits import Dequantizes
from ...interpreter.kernels import fused
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, along, is_float
from ...numerics.quantization import Quantization, dynamic_grid
from ..layers.split import Slice
from .arithmetic import Arithmetic
from .reference import Reference, by_result, in_steps, rounding_error

_LIBRARY = 32
"""The roundings that a library function such as `erf` is allowed: 16 units in the last place."""
_SUMS = (
    reduce.ReduceSumOp,
    reduce.ReduceMeanOp,
    reduce.ReduceSumSquareOp,
    reduce.ReduceL1Op,
    reduce.ReduceL2Op,
    reduce.ReduceProdOp,
    reduce.CumSumOp,
    reduce.EinsumOp,
    elementwise.SumOp,
    elementwise.MeanOp,
)
_CHOICES = (
    elementwise.Unary,
    elementwise.MinOp,
    elementwise.MaxOp,
    logic.WhereOp,
    functions.FloorOp,
    functions.CeilOp,
    functions.RoundOp,
)
_BASIC = (
    elementwise.SubOp,
    elementwise.DivOp,
    elementwise.CastOp,
    functions.SqrtOp,
    functions.ReciprocalOp,
    activations.LeakyReluOp,
    activations.PReluOp,
)
_LEVELLING = (activations.SigmoidOp, activations.HardSigmoidOp, functions.TanhOp, functions.ErfOp)
_STANDARDIZING = (
    normalization.LayerNormalizationOp,
    normalization.RMSNormalizationOp,
    normalization.InstanceNormalizationOp,
)


class PeerReference(Reference):
    """`error` holds if every rounding inside the layer falls as the reference's does.

    `might_give` assumes neither that, nor anything of an op that has no rule.
    """

    def __init__(self, piece: Slice, written: dict[SSAValue, Array]) -> None:
        self._written, self._output, self._real = written, piece.output, {}
        self._ops = [op for op in piece.ops if not isinstance(op, ConstantOp)]
        self._has_common_rule: set[Op] = set()
        self._rounded: dict[SSAValue, tuple[Array, Quantization]] = {}
        for op in self._ops:
            self._add(op)
        value = self._value(piece.output)
        self.unrounded, self.quant = self._rounded.get(piece.output, (value, None))
        self.expected = value.astype(dtype_of(piece.output))

    def _add(self, op: Op) -> None:
        self.quant = None
        if (real := self._evaluate(op)) is not None:
            self._has_common_rule.add(op)
        elif isinstance(op, DynamicQuantizeLinearOp):
            self.quant = quant = dynamic_grid(x := self._value(op.operands[0]))
            real = (x, quant.scale, quant.zero_point)
        else:
            real = prepare(op)(*self._operands(op))
        for result, array in by_result(op, real):
            if result is op.result and self.quant:
                self._rounded[result] = (steps := self.quant.steps(array), self.quant)
                array = self.quant.codes(steps)
            dtype = dtype_of(result)
            self._real[result] = array.astype(
                np.float64 if FLOATS.accepts(dtype) else dtype, copy=False
            )

    def error(self, arithmetic: Arithmetic) -> Array:
        return self._bound(arithmetic, certain=False)

    def might_give(self, got: Array, arithmetic: Arithmetic) -> Array:
        bound = self._bound(arithmetic, certain=True)
        return ~np.isfinite(bound) | (np.abs(got - self.expected.astype(np.float64)) <= bound)

    def _bound(self, arithmetic: Arithmetic, certain: bool) -> Array:
        """If `certain`, the error of a rounded value is how many steps its codes can move."""
        errors: dict[SSAValue, Array] = {}
        for op in self._ops:
            inherited = [None if value is None else errors.get(value) for value in op.inputs]
            found = self._error_of(op, inherited, arithmetic)
            if found is None and certain:
                self.doubt = f"no error bound is known for {op.name} here"
            unknown = (np.inf if certain else 0.0,) * len(op.results)
            for result, error in by_result(op, unknown if found is None else found):
                if result in self._rounded:
                    steps, quant = self._rounded[result]
                    error = in_steps(error, steps, quant, arithmetic)
                    if certain:
                        error = _moved(steps, error, quant)
                    elif result is not self._output:
                        continue
                if error.any():
                    errors[result] = np.broadcast_to(error, self._real[result].shape)
        self.doubt = self.doubt or "a rounding inside it that falls the other way can explain it"
        return errors.get(self._output, np.zeros(()))

    def _error_of(self, op: Op, inherited: list[Array | None], arithmetic: Arithmetic) -> Any:
        """An error for each result, or `None` if there is no rule."""
        operands, real = self._operands(op), self._real[op.result]
        is_clean = all(error is None for error in inherited)
        if is_move(op) or isinstance(op, reduce.ReduceMaxOp | reduce.ReduceMinOp):
            count = len(data_of(op))
            if is_clean or any(error is not None for error in inherited[count:]):
                return (0.0,) * len(op.results) if is_clean else None
            errors = [
                np.zeros(x.shape) if e is None else e
                for x, e in zip(operands[:count], inherited, strict=False)
            ]
            if isinstance(op, reduce.ReduceMinOp):
                return max(error.max(initial=0) for error in errors)
            return prepare(op)(*errors, *operands[count:])
        if isinstance(op, microsoft.QLinearSoftmaxOp):
            return None
        if op in self._has_common_rule or (isinstance(op, _SUMS) and is_float(real.dtype)):
            own = self._propagate(op, inherited, arithmetic)
            if is_clean or not (op.has_trait(Dequantizes) or type(op) in fused.FORMULAS):
                return own
            return None if (moved := self._from_codes(op, inherited)) is None else own + moved
        if isinstance(op, Elementwise) and is_float(real.dtype):
            own = _elementwise_error(op, operands[0], real, arithmetic)
            return None if own is None else own + _swing(op, operands, inherited, real)
        if not is_clean:
            return None
        if isinstance(op, DynamicQuantizeLinearOp):
            return _dynamic_errors(operands[0], self._rounded[op.result][1], arithmetic)
        if not any(is_float(dtype_of(result)) for result in op.results):
            return (0.0,) * len(op.results)
        own = _normalization_error(op, operands, real, arithmetic)
        return None if own is None or self._output in op.results[1:] else own

    def _from_codes(self, op: Op, inherited: list[Array | None]) -> Array | None:
        """How far the op's real value moves if the codes that it reads do."""
        operands = self._operands(op)
        moves = {id(x): e for x, e in zip(operands, inherited, strict=True) if e is not None}

        def size(codes: Array, quant: Quantization | None) -> Array:
            return np.abs(fused.read(codes, quant))

        def larger(codes: Array, quant: Quantization | None) -> Array:
            return size(codes, quant) + moves.pop(id(codes), 0) * np.abs(
                quant.real_scale if quant else 1
            )

        if isinstance(op, microsoft.QLinearUnary) and not isinstance(op, microsoft.QLinearPool):
            return None
        if formula := fused.FORMULAS.get(type(op)):
            moved = formula(op, larger, *operands).value - formula(op, size, *operands).value
        else:
            codes, quant = self._dequantized(op)
            moved = larger(codes, quant) - size(codes, quant)
        return None if moves else moved  # What is left is a doubtful scale or zero point.


def _moved(steps: Array, error: Array, quant: Quantization) -> Array:
    low, middle, high = (quant.codes(steps + e).astype(np.float64) for e in (-error, 0, error))
    return np.where(np.isfinite(error), np.maximum(high - middle, middle - low), np.inf)


def _swing(op: Op, operands: Sequence[Any], errors: Sequence[Array | None], real: Array) -> Array:
    """How far an elementwise result moves when each operand is at either end of its error."""
    ends = [(x,) if e is None else (x - e, x + e) for x, e in zip(operands, errors, strict=True)]
    swing = np.zeros(real.shape)
    for corner in itertools.product(*ends) if any(len(end) > 1 for end in ends) else ():
        swing = np.maximum(swing, np.abs(prepare(op)(*corner) - real))
    return swing


def _elementwise_error(op: Op, x: Array, real: Array, arithmetic: Arithmetic) -> Array | None:
    size = np.abs(real)
    if isinstance(op, _CHOICES):
        return np.zeros(())
    if isinstance(op, _BASIC):
        return rounding_error(size, 4, arithmetic)
    if isinstance(op, elementwise.PowOp | functions.ExpOp):  # The exponent itself is rounded.
        size = size * (1 + np.abs(np.log(np.where(size > 0, size, 1))))
    elif isinstance(op, functions.FloatFunction):  # Approximations keep an absolute error.
        size = np.maximum(size, 1 if isinstance(op, _LEVELLING) else np.maximum(np.abs(x), 1))
    else:
        return None
    return rounding_error(size, _LIBRARY, arithmetic)


def _dynamic_errors(
    x: Array, quant: Quantization, arithmetic: Arithmetic
) -> tuple[Array, ...] | None:
    """For the codes, the scale and the zero point."""
    codes, scale = (rounding_error(np.abs(size), 4, arithmetic) for size in (x, quant.scale))
    zero = -x.min(initial=0) / quant.scale
    # A zero point at a tie may go either way, and takes every code with it.
    is_tied = np.abs(zero % 1 - 0.5) <= rounding_error(zero, 6, arithmetic)
    return None if is_tied else (codes, scale, np.zeros(()))


def _normalization_error(
    op: Op, operands: Sequence[Any], real: Array, arithmetic: Arithmetic
) -> Array | None:
    x: Array = operands[0]
    if isinstance(op, microsoft.MatMulIntegerToFloatOp):
        bias = 0 if operands[-1] is None else np.abs(operands[-1])
        return rounding_error(np.abs(real) + 2 * bias, 8, arithmetic)
    if isinstance(op, normalization.SoftmaxOp | normalization.LogSoftmaxOp) and x.size:
        depth = np.minimum(x.max(op.axis, keepdims=True) - x, np.finfo(np.float32).max)
        terms = x.shape[op.axis]
        count = 2 * _LIBRARY + 3 * np.log(terms) + arithmetic.roundings_in_sum(terms)
        weight = real if isinstance(op, normalization.SoftmaxOp) else 1
        return weight * (3 * depth + count) * arithmetic.roundoff + _LIBRARY * arithmetic.underflow
    if isinstance(op, normalization.BatchNormalizationOp):
        scale, bias, mean, variance = (np.abs(along(p, 1, x.ndim)) for p in operands[1:])
        size = (np.abs(x) + mean) * scale / np.sqrt(variance + op.epsilon) + bias
        return rounding_error(size, 8, arithmetic)
    if isinstance(op, _STANDARDIZING) and x.size:
        by_channel = isinstance(op, normalization.InstanceNormalizationOp)
        axes = tuple(range(x.ndim)[2 if by_channel else op.axis :])
        scale, *bias = (
            np.abs(along(p, 1, x.ndim) if by_channel else p) for p in operands[1:] if p is not None
        )
        square = (x * x).mean(axes, keepdims=True)
        mean = (
            0 if isinstance(op, normalization.RMSNormalizationOp) else x.mean(axes, keepdims=True)
        )
        variance = ((x - mean) ** 2).mean(axes, keepdims=True) + op.epsilon
        # The variance may be taken as mean(x^2) - mean(x)^2, which cancels.
        size = np.abs(x) + np.sqrt(square) + 2 * np.abs(x - mean) * square / variance
        count = arithmetic.roundings_in_sum(x.size // square.size) + 8
        return rounding_error(size * scale / np.sqrt(variance) + sum(bias), count, arithmetic)
    return None
