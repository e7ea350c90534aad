"""onnxruntime's own quantized ops. Most are formulas, as in `fused`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...dialects.onnx import microsoft as ops
from ...dialects.onnx.quantized import per_column
from ...numerics.arrays import Array, along, widened
from ...numerics.quantization import Quantization, grid
from ...numerics.special import sigmoid
from .. import sliding
from ..registry import kernel
from .functions import leaky_relu
from .fused import Reader, RealResult, formula
from .layers import average_pool, general_product
from .normalization import softmax_over
from .quantized import matmul_integer, quantize_dynamically


@formula(ops.QGemmOp)
def qgemm(op: ops.QGemmOp, dq: Reader, *operands: Any) -> RealResult:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = operands
    right = dq(b, Quantization(b_scale, b_zero).map(lambda p: along(p, 0 if op.transB else 1, 2)))
    sums = general_product(op, dq(a, grid(a_scale, a_zero)), right)
    if c is not None:
        scale = a_scale.astype(np.float64).ravel() * b_scale.astype(np.float64).ravel()
        sums += dq(c, Quantization(scale, np.array(0)))
    quant = None if y_scale is None else grid(y_scale, y_zero)
    return RealResult(dq(np.array(op.alpha), None) * sums, quant)


@formula(ops.QLinearAddOp)
@formula(ops.QLinearMulOp)
def binary(op: ops.QLinearBinary, dq: Reader, *operands: Any) -> RealResult:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    combine = np.add if isinstance(op, ops.QLinearAddOp) else np.multiply
    real = combine(dq(a, grid(a_scale, a_zero, a.dtype)), dq(b, grid(b_scale, b_zero, a.dtype)))
    return RealResult(real, grid(y_scale, y_zero, a.dtype))


def _pool(op: ops.QLinearPool, x: Array) -> Array:
    image = np.moveaxis(x, -1, 1) if op.channels_last else x
    if op.count_include_pad and op.kernel_shape:
        axes = sliding.pool_axes(image, op.kernel_shape, op.window)
        means = sliding.sum_pool(image, axes) / math.prod(op.kernel_shape)
    else:
        means = average_pool(op, image)
    return np.moveaxis(means, 1, -1) if op.channels_last else means


_UNARY: dict[type[ops.QLinearUnary], Callable[[Any, Array], Array]] = {
    ops.QLinearAveragePoolOp: _pool,
    ops.QLinearGlobalAveragePoolOp: _pool,
    ops.QLinearSoftmaxOp: lambda op, x: softmax_over(x, op.axes),
    ops.QLinearSigmoidOp: lambda _, x: sigmoid(x),
    ops.QLinearLeakyReluOp: leaky_relu,
}


def unary(op: ops.QLinearUnary, dq: Reader, *operands: Any) -> RealResult:
    x, x_scale, x_zero, y_scale, y_zero = operands
    real = _UNARY[type(op)](op, dq(x, grid(x_scale, x_zero, x.dtype)))
    return RealResult(real, grid(y_scale, y_zero, x.dtype))


for _kind in _UNARY:
    formula(_kind)(unary)


@formula(ops.QLinearConcatOp)
def concat(
    op: ops.QLinearConcatOp, dq: Reader, y_scale: Array, y_zero: Array, *parts: Array
) -> RealResult:
    reals = [dq(parts[i], grid(parts[i + 1], parts[i + 2])) for i in range(0, len(parts), 3)]
    return RealResult(np.concatenate(reals, op.axis), grid(y_scale, y_zero))


@formula(ops.QLinearWhereOp)
def where(op: ops.QLinearWhereOp, dq: Reader, *operands: Any) -> RealResult:
    condition, a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    real = np.where(condition, dq(a, grid(a_scale, a_zero)), dq(b, grid(b_scale, b_zero)))
    return RealResult(real, grid(y_scale, y_zero))


@kernel(ops.MatMulInteger16Op)
def matmul_integer16(op: object, a: Array, b: Array) -> Array:
    return matmul_integer(op, a, b, None, None)


@kernel(ops.MatMulIntegerToFloatOp)
def matmul_to_float(op: object, *operands: Any) -> Array:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = operands
    sums = matmul_integer(op, a, b, a_zero, b_zero).astype(np.int32).astype(np.float32)
    real = sums * (per_column(widened(a_scale)) * per_column(widened(b_scale)))
    return real if bias is None else real + widened(bias)


@kernel(ops.DynamicQuantizeMatMulOp)
def dynamic_matmul(op: ops.DynamicQuantizeMatMulOp, *operands: Any) -> Array:
    a, b, b_scale, b_zero, bias = operands
    codes, scale, zero_point = quantize_dynamically(op, a)
    return matmul_to_float(op, codes, b, scale, b_scale, zero_point, b_zero, bias)
