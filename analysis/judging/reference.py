"""A layer's real value in float64, and how far from it an arithmetic may land.

The bound is a running error analysis, which docs/correctness.md sets out. An op with no rule here
is taken as written, with no error: no pass may change what it gives.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.onnx import elementwise, layers, quantized, reductions
from ...dialects.onnx.moves import is_move
from ...dialects.onnx.resize import ResizeOp
from ...dialects.shared import Convolution, Pooling
from ...dialects.tensors import FLOATS, dtype_of
from ...dialects.traits import Clamps, Product
from ...interpreter.kernels import fused
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, is_float, is_integer
from ...numerics.quantization import Quantization
from ..layers.split import Slice
from .arithmetic import Arithmetic

_DEQUANTIZES = (quantized.DequantizeLinearOp, torch.DequantizeOp)
_QUANTIZES = (quantized.QuantizeLinearOp, torch.QuantizeOp)
_MULTILINEAR = (
    layers.FloatConvolution,
    layers.MatMulOp,
    layers.GemmOp,
    layers.AveragePoolOp,
    layers.GlobalAveragePoolOp,
    elementwise.AddOp,
    elementwise.MulOp,
)
_ROUNDINGS_PER_OP = 4
"""Beside those of its sum: a product, a scaling, a bias and the result's own."""


class Reference:
    """What the source's `piece` should give. `written` holds its values as written."""

    doubt = ""
    """Why a result that `might_give` allows cannot be called right."""

    def __init__(
        self, piece: Slice, written: dict[SSAValue, Array], foldable: set[SSAValue]
    ) -> None:
        self._written, self._output = written, piece.output
        self._real: dict[SSAValue, Array] = {}
        self._ops: list[Op] = []
        self.quant: Quantization | None = None
        """The grid that the result is rounded to, if it is."""
        for op in piece.ops:
            # Integers inside a layer are taken as written, like its inputs.
            wanted = op.result is piece.output or is_float(dtype_of(op.result))
            if wanted and op.result not in foldable and (real := self._evaluate(op)) is not None:
                self._real.update(by_result(op, real))
                self._ops.append(op)
        value = self._value(piece.output)
        self.unrounded: Array = self.quant.steps(value) if self.quant else value
        """In steps from the zero point, if the result is quantized."""
        self.expected: Array = (
            self.quant.codes(self.unrounded) if self.quant else value.astype(dtype_of(piece.output))
        )

    def might_give(self, got: Array, arithmetic: Arithmetic) -> Array:
        """Which elements, beyond the bound, are still not proved wrong."""
        return np.zeros(got.shape, bool)

    def _value(self, value: SSAValue) -> Array:
        known = self._real[value] if value in self._real else self._written[value]
        return known.astype(np.float64, copy=False) if is_float(known.dtype) else known

    def _operands(self, op: Op) -> list[Any]:
        return [value and self._value(value) for value in op.inputs]

    def _dequantized(self, op: Op) -> tuple[Array, Quantization]:
        assert isinstance(op, _DEQUANTIZES)
        codes = self._real.get(op.x, self._written[op.x])
        return codes, op.quantization(codes, *self._operands(op)[1:])

    def _evaluate(self, op: Op) -> Array | None:
        if isinstance(op, _DEQUANTIZES):
            codes, quant = self._dequantized(op)
            return quant.dequantize(codes, np.float64)
        if isinstance(op, _QUANTIZES) and is_integer(dtype_of(op.result)):
            x, *parameters = self._operands(op)
            self.quant = op.quantization(x, *parameters)
            return x
        if type(op) in fused.FORMULAS:
            real, self.quant = fused.real_result(op, *self._operands(op))
            return real
        has_rule = is_move(op) or op.has_trait(Clamps) or _is_multilinear(op)
        if has_rule and FLOATS.accepts(dtype_of(op.result)):
            return prepare(op)(*self._operands(op))
        return None

    def error(self, arithmetic: Arithmetic) -> Array:
        """The bound for each element, in the unit of `unrounded`."""
        errors: dict[SSAValue, Array] = {}
        for op in self._ops:
            inherited = [None if value is None else errors.get(value) for value in op.inputs]
            errors.update(by_result(op, self._propagate(op, inherited, arithmetic)))
        error = errors.get(self._output, np.zeros(()))
        return in_steps(error, self.unrounded, self.quant, arithmetic) if self.quant else error

    def _propagate(self, op: Op, inherited: list[Array | None], arithmetic: Arithmetic) -> Array:
        operands, real = self._operands(op), self._real[op.result]
        if isinstance(op, _DEQUANTIZES):
            return rounding_error(np.abs(real), 2, arithmetic)
        if isinstance(op, _QUANTIZES) or op.has_trait(Clamps):
            return np.zeros(real.shape) if inherited[0] is None else inherited[0]
        terms = arithmetic.roundings_in_sum(_terms(op, operands, real))
        if type(op) in fused.FORMULAS:
            size = fused.FORMULAS[type(op)](op, _read_magnitude, *operands)
            return rounding_error(size.value, terms + 2 * _ROUNDINGS_PER_OP, arithmetic)
        # A Resize's other floats say where to sample, and are taken as they are.
        carriers = operands[:1] if isinstance(op, ResizeOp) else operands
        errors = [
            np.zeros(x.shape) if error is None and x is not None and is_float(x.dtype) else error
            for x, error in zip(carriers, inherited, strict=False)
        ]

        def each(make: Callable[[Array, Array], Array]) -> list[Any]:
            return [x if e is None else make(x, e) for x, e in zip_longest(operands, errors)]

        if is_move(op):
            return prepare(op)(*each(lambda _, error: error))
        worst = _positive(op, each(lambda x, error: np.abs(x) + error))
        inherited_error = worst - _positive(op, each(lambda x, _: np.abs(x)))
        return inherited_error + rounding_error(worst, terms + _ROUNDINGS_PER_OP, arithmetic)


def in_steps(error: Array, steps: Array, quant: Quantization, arithmetic: Arithmetic) -> Array:
    """A real value's error, once it is divided by the scale."""
    own = 2 * arithmetic.roundoff * np.abs(steps)
    return error / np.abs(quant.real_scale) + own + arithmetic.slack


def _is_multilinear(op: Op) -> bool:
    """Whether the op only multiplies and adds, with no negative factor of its own."""
    return op.mode == "linear" if isinstance(op, ResizeOp) else isinstance(op, _MULTILINEAR)


def by_result(op: Op, computed: Any) -> Iterable[tuple[SSAValue, Array]]:
    arrays = cast(tuple[Array, ...], computed if isinstance(computed, tuple) else (computed,))
    return zip(op.results, map(np.asarray, arrays), strict=False)


def _read_magnitude(values: Array, quant: Quantization | None) -> Array:
    return np.abs(fused.read(values, quant))


def rounding_error(size: Array, count: int, arithmetic: Arithmetic) -> Array:
    """The error of `count` roundings in a row, of values no larger than `size`."""
    growth = math.expm1(min(count * arithmetic.roundoff, 100))
    return size * growth + count * arithmetic.underflow


def _positive(op: Op, sizes: Sequence[Any]) -> Array:
    """A multilinear op on magnitudes, with no term allowed to cancel another."""
    if isinstance(op, layers.GemmOp):
        a, b, c = sizes
        sizes = [a * np.sign(op.alpha), b, None if c is None else c * np.sign(op.beta)]
    return np.abs(prepare(op)(*sizes))  # A Resize's extrapolation value may be negative.


def _terms(op: Op, operands: Sequence[Any], result: Array) -> int:
    """How many terms each of the op's sums has, at most."""
    x: Array = operands[0]
    if isinstance(op, Convolution):
        w: Array = operands[3 if isinstance(op, quantized.QLinearConvOp) else 1]
        return w.size // max(result.shape[1], 1)
    if op.has_trait(Product):
        return x.shape[0 if isinstance(op, layers.GeneralProduct) and op.transA else -1]
    if isinstance(op, Pooling) and op.kernel_shape:
        return math.prod(op.kernel_shape)
    if isinstance(op, ResizeOp):
        return 4 * x.ndim
    if isinstance(op, reductions.CumSumOp):
        return max(x.shape)
    if isinstance(op, reductions.EinsumOp):
        return math.prod(operand.size for operand in operands) // max(result.size, 1)
    if isinstance(op, elementwise.Variadic):
        return len(operands)
    return x.size // max(result.size, 1)
