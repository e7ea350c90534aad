"""Error rules for ops that read or write codes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ...dialects import qint, tflite, torch
from ...dialects.base import Op
from ...dialects.onnx import microsoft, quantized, weight_only
from ...dialects.tensors import dtype_of
from ...interpreter import sliding
from ...interpreter.kernels import fused
from ...interpreter.kernels.weight_only import real_weight
from ...numerics.arrays import Array, along, is_integer
from ...numerics.quantization import Quantization, dynamic_grid, grid
from .arithmetic import FLOAT32, Arithmetic
from .float_rules import softmax_error, swing
from .linear_rules import ROUNDINGS_PER_OP, terms
from .rules import Evaluation, Operand, error_rule

Quantize: TypeAlias = quantized.QuantizeLinearOp | torch.QuantizeOp
Dequantize: TypeAlias = quantized.DequantizeLinearOp | torch.DequantizeOp
Factor: TypeAlias = tuple[Array, Array]
"""Magnitudes, and their errors."""

_FLOAT16, _BFLOAT16 = 2.0**-11, 2.0**-8
"""Their roundoffs."""


def _grid_errors(op: Quantize | Dequantize, at: Evaluation) -> tuple[Array, Array]:
    """The errors of the scale and of the zero point."""
    if at.is_clean(but=[at.x]):
        return np.zeros(()), np.zeros(())
    scale = op.quantization(at.x.value, at.scale.error, at.zero_point.value).scale
    return scale, at.zero_point.error.max(initial=0)


@error_rule(quantized.DequantizeLinearOp, torch.DequantizeOp, for_passes=True)
def _dequantize(op: Dequantize, at: Evaluation) -> Array:
    size = np.abs(at.real)
    own = at.arithmetic.rounding_error(size, 2)
    if at.is_clean():
        return own
    scale = np.abs(op.quantization(*at.values).real_scale)
    scale_error, zero_error = _grid_errors(op, at)
    moved = (at.x.error + zero_error) * (scale + scale_error)
    return own + moved + np.where(scale_error > 0, size * scale_error / scale, 0)


@error_rule(quantized.QuantizeLinearOp, torch.QuantizeOp, for_passes=True)
def _quantize(op: Quantize, at: Evaluation) -> Array:
    if not is_integer(dtype_of(op.result)):
        return _round_as_written(op, at)
    if at.is_clean(but=[at.x]):
        return at.x.error
    scale = np.abs(op.quantization(*at.values).real_scale)
    scale_error, zero_error = _grid_errors(op, at)
    return _on_doubtful_scale(at.x.size, at.x.error, scale, scale_error) + zero_error * scale


def _on_doubtful_scale(size: Array, error: Array, scale: Array, scale_error: Array) -> Array:
    """The error of `x` that moves `x / scale` as far as the errors of both can."""
    return (error * scale + size * scale_error) / np.maximum(scale - scale_error, 0)


@error_rule(qint.QuantizeOp)
def _round_as_written(op: Op, at: Evaluation) -> Array:
    error = at.x.error + at.arithmetic.rounding_error(at.x.size, 2)
    return swing(op, at.replacing(x=Operand(at.x.value, error)))


@error_rule(qint.DequantizeOp)
def _dequantize_sums(op: Op, at: Evaluation) -> Array:
    return swing(op, at) + at.arithmetic.rounding_error(np.abs(at.real), ROUNDINGS_PER_OP)


@error_rule(qint.AddOp)
def _add_codes(op: qint.AddOp, at: Evaluation) -> Array:
    moved = at.a.error * np.abs(op.a_multiplier) + at.b.error * np.abs(op.b_multiplier)
    return np.ceil(moved * 0.5**op.shift) + ((moved > 0) & (op.shift > 0))


@error_rule(quantized.DynamicQuantizeLinearOp)
def _quantize_dynamically(op: object, at: Evaluation) -> tuple[Array, Array, Array]:
    return _dynamic_errors(at.x.value, at.x.error, at.arithmetic)


def _dynamic_errors(x: Array, error: Array, arithmetic: Arithmetic) -> tuple[Array, Array, Array]:
    """Those of the codes' distance from the zero point, of the scale, and of the zero point."""
    scale, low = dynamic_grid(x).scale, -x.min(initial=0)
    low_error, high_error = (
        np.maximum((v + error).max(initial=0) - peak, peak - (v - error).max(initial=0))
        for v, peak in ((-x, low), (x, x.max(initial=0)))
    )
    scale_error = (low_error + high_error) / 255 + arithmetic.rounding_error(scale, 4)
    zero_error = _on_doubtful_scale(low, low_error, scale, scale_error) / scale
    return _on_doubtful_scale(np.abs(x), error, scale, scale_error), scale_error, zero_error


@error_rule(*fused.FORMULAS, for_passes=True)
def _formula(op: Op, at: Evaluation) -> Array | None:
    errors = {id(x.value): x.error for x in at.operands.values() if x.inherited is not None}
    unread = set(errors)

    def magnitude(codes: Array, quant: Quantization | None) -> Array:
        return np.abs(fused.read(codes, quant))

    def largest(codes: Array, quant: Quantization | None) -> Array:
        unread.discard(id(codes))
        step = np.abs(quant.real_scale) if quant else 1
        return magnitude(codes, quant) + errors.get(id(codes), 0) * step

    formula = fused.FORMULAS[type(op)]
    size = formula(op, magnitude, *at.values).value
    worst = formula(op, largest, *at.values).value if errors else size
    if unread:  # A scale or a zero point is in doubt.
        return None
    own = at.arithmetic.sum_error(worst, at.real, terms(op, at), 2 * ROUNDINGS_PER_OP)
    return worst - size + own


@error_rule(tflite.LstmActivationOp, for_passes=True)
def _gate(op: tflite.LstmActivationOp, at: Evaluation) -> Array:
    slope = 1 if op.function == "tanh" else 0.25
    own = at.arithmetic.rounding_error(np.ones(()), 2)
    return slope * at.x.error * op.x_quant.real_scale + own


@error_rule(microsoft.QLinearSigmoidOp, microsoft.QLinearLeakyReluOp)
def _activation(op: microsoft.QLinearUnary, at: Evaluation) -> Array | None:
    if not at.is_clean(but=[at.x]):
        return None
    if isinstance(op, microsoft.QLinearLeakyReluOp):
        slope, own = max(abs(op.alpha), 1), at.arithmetic.rounding_error(np.abs(at.real), 8)
    else:
        slope, own = 0.25, at.arithmetic.library_error(np.ones(()))
    return slope * at.x.error * at.x_scale.size.reshape(()) + own


@error_rule(microsoft.QLinearSoftmaxOp)
def _softmax(op: microsoft.QLinearSoftmaxOp, at: Evaluation) -> Array | None:
    if not at.is_clean(but=[at.x]):
        return None
    codes = at.x.value
    x = fused.read(codes, grid(at.x_scale.value, at.x_zero_point.value, codes.dtype))
    error = at.x.error * at.x_scale.size.reshape(()) + at.arithmetic.rounding_error(np.abs(x), 2)
    return softmax_error(x, error, op.axes, at.arithmetic)


def _centred(x: Operand, zero: Operand, place: Callable[[Array], Array]) -> Factor:
    """Codes less their zero point, which `place` aligns with them."""
    codes: Array = x.value.astype(np.float64)
    if zero.value is None:
        return np.abs(codes), x.error
    return np.abs(codes - place(zero.value)), x.error + place(zero.error)


def _product_error(multiply: Callable[[Array, Array], Array], a: Factor, b: Factor) -> Array:
    error = multiply(a[1], b[0] + b[1])
    return error + multiply(a[0], b[1]) if b[1].any() else error


@error_rule(quantized.MatMulIntegerOp)
def _integer_matmul(op: object, at: Evaluation) -> Array:
    if at.is_clean():
        return np.zeros(())
    a = _centred(at.a, at.a_zero_point, quantized.per_row)
    return _product_error(np.matmul, a, _centred(at.b, at.b_zero_point, quantized.per_column))


@error_rule(microsoft.MatMulInteger16Op)
def _integer_matmul16(op: object, at: Evaluation) -> Array:
    return _product_error(np.matmul, (at.a.size, at.a.error), (at.b.size, at.b.error))


@error_rule(quantized.ConvIntegerOp)
def _integer_conv(op: quantized.ConvIntegerOp, at: Evaluation) -> Array:
    if at.is_clean():
        return np.zeros(())
    x = _centred(at.x, at.x_zero_point, lambda zero: zero.reshape(()))
    w = _centred(at.w, at.w_zero_point, lambda zero: along(zero, 0, at.real.ndim))
    return _product_error(lambda x, w: sliding.convolve(x, w, op.group, op.window), x, w)


@error_rule(microsoft.MatMulIntegerToFloatOp)
def _scaled_matmul(op: object, at: Evaluation) -> Array:
    size = np.abs(at.real) + 2 * at.bias.size
    own = at.arithmetic.rounding_error(size, 2 * ROUNDINGS_PER_OP)
    if at.is_clean():
        return own
    a, b = quantized.per_column(at.a_scale.size), quantized.per_column(at.b_scale.size)
    worst = (a + quantized.per_column(at.a_scale.error)) * (
        b + quantized.per_column(at.b_scale.error)
    )
    rescaled = np.where(worst > a * b, size * (worst / (a * b) - 1), 0)
    return own + _integer_matmul(op, at) * worst + rescaled + at.bias.error


def _flips(steps: Array, error: Array) -> Array:
    """How far the nearest whole number can move."""
    nearest = np.rint(steps)
    return np.maximum(np.rint(steps + error) - nearest, nearest - np.rint(steps - error))


@error_rule(microsoft.DynamicQuantizeMatMulOp)
def _dynamic_matmul(op: object, at: Evaluation) -> Array:
    quant = dynamic_grid(at.a.value)
    error, scale_error, _ = _dynamic_errors(at.a.value, at.a.error, at.arithmetic)
    steps = quant.steps(at.a.value)
    moved = _flips(steps, error / quant.scale + at.arithmetic.rounding_error(np.abs(steps), 2))
    on_codes = at.replacing(
        a=Operand(quant.codes(steps), moved),
        a_scale=Operand(quant.scale, scale_error),
        a_zero_point=Operand(quant.zero_point, None),
    )
    return _scaled_matmul(op, on_codes)


@error_rule(weight_only.GatherBlockQuantizedOp)
def _gather_blocks(op: object, at: Evaluation) -> Array | None:
    return at.arithmetic.rounding_error(np.abs(at.real), 2) if at.is_clean() else None


def _weight(op: Any, at: Evaluation) -> Array:
    return real_weight(op, np.float64, *(x.value for x in at.operands.values() if x is not at.a))


@error_rule(weight_only.MatMulBnb4Op, weight_only.MatMulFpQ4Op)
def _packed_product(op: weight_only.PackedProduct, at: Evaluation) -> Array | None:
    if not at.is_clean(but=[at.a]):
        return None
    weight = np.abs(_weight(op, at))
    size = (at.a.size + at.a.error) @ weight
    own = at.arithmetic.sum_error(size, at.real, len(weight), ROUNDINGS_PER_OP)
    return at.a.error @ weight + own


@error_rule(weight_only.MatMulNBitsOp)
def _n_bits(op: weight_only.MatMulNBitsOp, at: Evaluation) -> Array | None:
    if not at.is_clean(but=[at.a, at.bias]):
        return None
    arithmetic, a, error = at.arithmetic, at.a.value, at.a.error
    weight, shift = _weight(op, at), 0.0
    if op.accuracy_level == 2:
        arithmetic = replace(arithmetic, roundoff=max(_FLOAT16, arithmetic.roundoff))
    if op.accuracy_level == 4:
        moved, error = _quantize_blocks(op, a, error)
        shift = np.abs(moved @ weight)
    weight = np.abs(weight)
    size = (np.abs(a) + error) @ weight + at.bias.size
    own = arithmetic.sum_error(size, at.real, op.K, ROUNDINGS_PER_OP)
    if op.accuracy_level == 3:  # Both factors and the result are rounded; the sum is in float32.
        own = own + _BFLOAT16 * (2 * size + np.abs(at.real))
    if op.accuracy_level == 4:  # Raw codes may be summed before their zero point is taken off.
        own = own + 4 * FLOAT32 * 2**op.bits * at.scales.size.max() * np.abs(a).sum(
            -1, keepdims=True
        )
    return shift + error @ weight + at.bias.error + own


def _quantize_blocks(op: weight_only.MatMulNBitsOp, a: Array, error: Array) -> tuple[Array, Array]:
    """What symmetric int8 blocks add to `a`, and how far a peer's own blocks may be from them."""

    def by_block(values: Array) -> Array:
        peaks: Any = np.maximum.reduceat(values, np.arange(0, op.K, op.block_size), axis=-1)
        return peaks.repeat(op.block_size, -1)[..., : op.K] / 127

    scale = by_block(np.abs(a))
    scale_error = by_block(error) + 4 * FLOAT32 * scale
    steps = np.where(scale > 0, a / scale, 0)
    doubt = _on_doubtful_scale(np.abs(a), error, scale, scale_error) / scale
    flipped = _flips(steps, doubt) * (scale + scale_error) + np.abs(np.rint(steps)) * scale_error
    # Whatever the codes, each is within half a step of its own value.
    return np.rint(steps) * scale - a, np.maximum(
        np.fmin(flipped, error + scale + scale_error), error
    )
