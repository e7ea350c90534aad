"""The steps of an integer LSTM. docs/tflite.md sets the two runtimes side by side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint, tflite
from ....dialects.base import Op
from ....dialects.tensors import retyped
from ....interpreter.registry import prepare
from ....numerics import fixed_point, gates
from ....numerics.arrays import Array, all_codes, collapse
from ....numerics.targets import Target
from ...rewriting import Builder, Pattern
from ..exact.fused import output_settings
from ..exact.sums import Sums, accumulator_type, unless_zero
from .common import f32, fixed_settings, mark, result_grid

_LITERT, _MICRO = "tflite", "tflite-micro"


def _product(target: Target, op: tflite.LstmProductOp, builder: Builder) -> SSAValue:
    sums = Sums(op, op.x, op.w, unless_zero(builder, op.x_quant.zero_point), None)
    scale, step = op.x_quant.real_scale * op.w_quant.real_scale, tflite.GATE_SUM.real_scale
    if target.lstm == "exact":
        total = sums.emit(builder, np.int64 if op.bias else accumulator_type(sums.bound()), op.bias)
        return _rounded_once(op, builder, total, np.asarray(scale / step), op.addend)
    bits = target.accumulator_bits
    wraps = None if bits in (32, 64) else bits
    total = sums.emit(builder, np.int32 if bits <= 32 else np.int64, op.bias, bits=wraps)
    scale = f32(scale) if target.lstm == _LITERT else scale
    settings = fixed_settings(target, "fixed-twice", np.asarray(scale / step))
    # LiteRT saturates only the sum with the addend.
    dtype = np.int32 if op.addend and target.lstm == _LITERT else np.int16
    codes = builder.emit(qint.RescaleOp, [total], retyped(total, dtype), **settings)
    return builder.emit(qint.AddOp, [codes, op.addend], op.result.type) if op.addend else codes


def _rounded_once(
    op: tflite.LstmStep, builder: Builder, x: SSAValue, real: Array, addend: SSAValue | None = None
) -> SSAValue:
    multiplier, _, shift = fixed_point.rescale(real, np.zeros(()), 2**32)
    multiplier, shift = collapse(multiplier), collapse(shift)
    settings = output_settings(result_grid(op)) | {"shift": shift}
    if addend is None:
        return builder.emit(qint.RescaleOp, [x], op.result.type, multiplier=multiplier, **settings)
    settings |= {"a_multiplier": multiplier, "b_multiplier": 1 << shift.astype(np.int64)}
    return builder.emit(qint.AddOp, [x, addend], op.result.type, **settings)


def _mul(target: Target, op: tflite.LstmMulOp, builder: Builder) -> SSAValue:
    quant, product = (
        result_grid(op),
        builder.emit(qint.MulOp, op.operands, retyped(op.result, np.int32)),
    )
    real = np.asarray(op.a_quant.real_scale * op.b_quant.real_scale / quant.real_scale)
    if target.lstm == "exact":
        return _rounded_once(op, builder, product, real)
    if target.lstm == _MICRO:
        settings = fixed_settings(target, "fixed-twice", real)
    elif quant.dtype == np.int16:  # The cell's scale is a power of two, so LiteRT only shifts.
        settings = fixed_settings(target, "fixed", real) | {"rounding": "half_away"}
    else:
        settings = fixed_settings(target, "fixed-twice", f32(real).astype(np.float64))
    settings |= output_settings(quant)
    return builder.emit(qint.RescaleOp, [product], op.result.type, **settings)


def _activation(target: Target, op: tflite.LstmActivationOp, builder: Builder) -> SSAValue:
    if target.lstm != "exact":
        table = gates.table(target.lstm, op.function, tflite.fraction_bits(op.x_quant))
    else:
        table = prepare(op)(all_codes(np.dtype(np.int16)))
    return builder.emit(qint.LookupOp, [op.x, builder.constant(table)], op.result.type)


def _lower(target: Target, lower: Callable[..., SSAValue], op: Any, builder: Builder) -> SSAValue:
    result = lower(target, op, builder)
    if target.lstm == "exact" and target.conv != "exact":
        mark(result, target, "its integer LSTM is not known, so the arithmetic is qopt's own")
    return result


def lstm_patterns(target: Target) -> dict[type[Op], Pattern]:
    steps: dict[type[Op], Callable[..., SSAValue]] = {
        tflite.LstmProductOp: _product,
        tflite.LstmMulOp: _mul,
        tflite.LstmActivationOp: _activation,
    }
    return {kind: partial(_lower, target, lower) for kind, lower in steps.items()}
