"""onnxruntime's own quantized ops. Most are formulas, as in `fused`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...dialects.onnx import microsoft as ops
from ...dialects.onnx.quantized import per_column
from ...numerics.arrays import Array, along, check_size, widened
from ...numerics.quantization import Quantization, grid
from ...numerics.special import sigmoid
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
    if not op.channels_last:
        return average_pool(op, x)
    return np.moveaxis(average_pool(op, np.moveaxis(x, -1, 1)), 1, -1)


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


@kernel(ops.MatMulIntegerToFloatOp)
def matmul_to_float(op: object, *operands: Any) -> Array:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = operands
    sums = matmul_integer(op, a, b, a_zero, b_zero).astype(np.int32).astype(np.float32)
    real = sums * (widened(a_scale).reshape(()) * per_column(widened(b_scale)))
    return real if bias is None else real + widened(bias)


@kernel(ops.DynamicQuantizeMatMulOp)
def dynamic_matmul(op: ops.DynamicQuantizeMatMulOp, *operands: Any) -> Array:
    a, b, b_scale, b_zero, bias = operands
    codes, scale, zero_point = quantize_dynamically(op, a)
    return matmul_to_float(op, codes, b, scale, b_scale, zero_point, b_zero, bias)


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """Each byte's codes, lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed.reshape(rows, -1, 1) >> shifts & 2**bits - 1).reshape(rows, -1)


def n_bits_weight(
    op: ops.MatMulNBitsOp, b: Array, scales: Array, zero_points: Array | None, dtype: DTypeLike
) -> Array:
    """The real `K` by `N` matrix."""
    check_size((op.N, op.K), np.float32)
    scales = scales.reshape(op.N, -1, 1)
    if zero_points is None:
        zero_points = np.array(2 ** (op.bits - 1))
    elif zero_points.dtype == np.uint8:
        zero_points = _unpacked(zero_points, op.N, op.bits)[:, : scales.shape[1], None]
    else:
        zero_points = zero_points.reshape(scales.shape)
    codes = _unpacked(b, op.N, op.bits).reshape(op.N, -1, op.block_size)
    weight = Quantization(scales, zero_points).dequantize(codes, dtype)
    return weight.reshape(op.N, -1)[:, : op.K].T


@kernel(ops.MatMulNBitsOp)
def matmul_n_bits(op: ops.MatMulNBitsOp, *operands: Any) -> Array:
    a, b, scales, zero_points, _, bias = operands
    real = widened(a) @ n_bits_weight(op, b, scales, zero_points, widened(a).dtype)
    return real if bias is None else real + widened(bias)
