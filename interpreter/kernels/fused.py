"""Ops that dequantize, compute and quantize in one: `torch.quantized.*`, QLinearConv and its kin.

Each is defined by its real value, in float64. The checker reads the same formulas to learn the
value before rounding and, by making every term positive, how large its terms are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.onnx import quantized as onnx
from ...numerics.arrays import Array, along
from ...numerics.quantization import Quantization, check_divisor, grid
from ...numerics.windows import output_major
from .. import sliding
from ..registry import kernel
from .layers import average_pool

Reader = Callable[[Array, Quantization | None], Array]
"""Turns codes, or floats if there is no quantization, into float64."""


class RealResult(NamedTuple):
    value: Array
    quant: Quantization | None
    """The result's, or `None` for a float result."""


F = TypeVar("F", bound=Callable[..., RealResult])
FORMULAS: dict[type[Op], Callable[..., RealResult]] = {}


def read(values: Array, quant: Quantization | None) -> Array:
    return values.astype(np.float64) if quant is None else quant.dequantize(values, np.float64)


def real_result(op: Op, *operands: Array | None) -> RealResult:
    value, quant = FORMULAS[type(op)](op, read, *operands)
    if quant:
        check_divisor(quant.scale)
    return RealResult(
        np.clip(value, op.min, op.max) if isinstance(op, torch.Fused) else value, quant
    )


def _run(op: Op, *operands: Array | None) -> Array:
    value, quant = real_result(op, *operands)
    return quant.quantize(np.asarray(value)) if quant else value


def formula(kind: type[Op]) -> Callable[[F], F]:
    def register(function: F) -> F:
        FORMULAS[kind] = function
        kernel(kind)(_run)
        return function

    return register


def _biased(op: torch.Weighted, dq: Reader, sums: Array, bias: Array | None) -> RealResult:
    return RealResult(sums if bias is None else sums + dq(bias, op.bias_quant), op.y_quant)


@formula(torch.ConvOp)
def conv(op: torch.ConvOp, dq: Reader, x: Array, w: Array, bias: Array | None) -> RealResult:
    if op.per_output:
        weight = dq(output_major(w, op.group, op.transposed), op.w_quant)
        weight = output_major(weight, op.group, op.transposed)  # It is its own inverse.
    else:
        weight = dq(w, op.w_quant)
    return _biased(op, dq, sliding.convolve(dq(x, op.x_quant), weight, op.group, op.window), bias)


@formula(torch.MatMulOp)
def matmul(op: torch.MatMulOp, dq: Reader, x: Array, w: Array, bias: Array | None) -> RealResult:
    alpha = dq(np.array(op.alpha), None)
    return _biased(op, dq, alpha * (dq(x, op.x_quant) @ dq(w, op.w_quant)), bias)


@formula(torch.AddOp)
def add(op: torch.AddOp, dq: Reader, a: Array, b: Array) -> RealResult:
    return RealResult(dq(a, op.a_quant) + dq(b, op.b_quant), op.y_quant)


@formula(torch.MulOp)
def mul(op: torch.MulOp, dq: Reader, a: Array, b: Array) -> RealResult:
    return RealResult(dq(a, op.a_quant) * dq(b, op.b_quant), op.y_quant)


@formula(torch.RequantizeOp)
def requantize(op: torch.RequantizeOp, dq: Reader, x: Array) -> RealResult:
    return RealResult(dq(x, op.x_quant), op.y_quant)


@formula(torch.AveragePoolOp)
def pool(op: torch.AveragePoolOp, dq: Reader, x: Array) -> RealResult:
    return RealResult(average_pool(op, dq(x, op.x_quant)), op.y_quant)


@formula(onnx.QLinearConvOp)
def qlinear_conv(op: onnx.QLinearConvOp, dq: Reader, *operands: Any) -> RealResult:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = operands
    weight = dq(w, Quantization(w_scale, w_zero).map(lambda p: along(p, 0, w.ndim)))
    sums = sliding.convolve(dq(x, grid(x_scale, x_zero)), weight, op.group, op.window)
    if bias is not None:
        scale = x_scale.astype(np.float64).ravel() * w_scale.astype(np.float64).ravel()
        sums += along(dq(bias, Quantization(scale, np.array(0))), 1, x.ndim)
    return RealResult(sums, grid(y_scale, y_zero))


@formula(onnx.QLinearMatMulOp)
def qlinear_matmul(op: onnx.QLinearMatMulOp, dq: Reader, *operands: Any) -> RealResult:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    left = dq(a, Quantization(a_scale, a_zero).map(onnx.per_row))
    right = dq(b, Quantization(b_scale, b_zero).map(onnx.per_column))
    return RealResult(left @ right, grid(y_scale, y_zero))
