"""Lowering the products that stay in the `onnx` dialect: without scales, or with run-time ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint
from ....dialects.base import Op
from ....dialects.onnx import layers, microsoft
from ....dialects.onnx import quantized as onnx
from ....dialects.onnx.elementwise import AddOp, CastOp, MulOp
from ....dialects.onnx.movement import TransposeOp
from ....dialects.tensors import CODES, dtype_of, rank_of, retyped, shape_of, tensor_type
from ...channels import channel_vector
from ...rewriting import Builder, Decline
from .sums import Sums, accumulator_type, unless_zero


def _laid_along(builder: Builder, parameter: SSAValue, axis: int) -> SSAValue:
    """A factor's parameter, ready to broadcast. A vector runs along `axis` of the matrix."""
    is_vector = rank_of(parameter) <= 1 or set(shape_of(parameter)) == {1}
    return builder.along(parameter, axis, 2) if is_vector else parameter


def _product(
    op: Op,
    builder: Builder,
    a: SSAValue,
    b: SSAValue,
    a_zero: SSAValue | None,
    b_zero: SSAValue | None,
) -> Sums:
    return Sums(
        op,
        a,
        b,
        a_zero and _laid_along(builder, a_zero, 0),
        b_zero and _laid_along(builder, b_zero, 1),
    )


def conv_integer(op: onnx.ConvIntegerOp, builder: Builder) -> SSAValue:
    return Sums(op, op.x, op.w, op.x_zero_point, op.w_zero_point).emit(builder, np.int32)


def matmul_integer(op: onnx.MatMulIntegerOp, builder: Builder, saturates: bool = False) -> SSAValue:
    sums = _product(op, builder, op.a, op.b, op.a_zero_point, op.b_zero_point)
    return sums.emit(builder, np.int32, pair_saturation=saturates)


def matmul_to_float(
    op: microsoft.MatMulIntegerToFloatOp | microsoft.DynamicQuantizeMatMulOp,
    builder: Builder,
    saturates: bool = False,
) -> SSAValue:
    if dtype_of(op.result) != np.float32:
        raise Decline("it computes in float32, but its operands are narrower")
    if isinstance(op, microsoft.DynamicQuantizeMatMulOp):
        types = retyped(op.a, np.uint8), tensor_type((), np.float32), tensor_type((), np.uint8)
        a, a_scale, a_zero = builder.emit_all(onnx.DynamicQuantizeLinearOp, [op.a], *types)
    else:
        a, a_scale, a_zero = op.a, _laid_along(builder, op.a_scale, 1), op.a_zero_point
    sums = _product(op, builder, a, op.b, a_zero, op.b_zero_point)
    total = builder.emit(
        CastOp, [sums.emit(builder, np.int32, pair_saturation=saturates)], op.result.type
    )
    scale = builder.emit(MulOp, [a_scale, _laid_along(builder, op.b_scale, 1)])
    real = builder.emit(MulOp, [total, scale], op.result.type)
    return builder.emit(AddOp, [real, op.bias], op.result.type) if op.bias else real


def _real(builder: Builder, sums: Sums, bias: SSAValue | None, *scales: SSAValue) -> SSAValue:
    """The real value of the sums, in float64."""

    def widened(value: SSAValue) -> SSAValue:
        return builder.emit(CastOp, [value], retyped(value, np.float64))

    total = sums.emit(builder, np.int64 if bias else accumulator_type(sums.bound()), bias)
    scale = widened(scales[0])
    for factor in scales[1:]:
        scale = builder.emit(MulOp, [scale, widened(factor)])
    return builder.emit(MulOp, [widened(total), scale], retyped(total, np.float64))


def _scaled(
    op: onnx.QLinearConvOp | onnx.QLinearMatMulOp | microsoft.QGemmOp,
    builder: Builder,
    sums: Sums,
    bias: SSAValue | None,
    *scales: SSAValue,
) -> SSAValue:
    real = _real(builder, sums, bias, *scales)
    if not op.y_scale:
        return builder.emit(CastOp, [real], op.result.type)
    return builder.emit(onnx.QuantizeLinearOp, [real, op.y_scale, op.y_zero_point], op.result.type)


def _conv(op: onnx.QLinearConvOp, builder: Builder) -> SSAValue:
    rank = rank_of(op.x)
    sums = Sums(op, op.x, op.w, op.x_zero_point, op.w_zero_point)
    scales = (builder.along(scale, 1, rank) for scale in (op.x_scale, op.w_scale))
    return _scaled(op, builder, sums, op.bias and builder.along(op.bias, 1, rank), *scales)


def _matmul(op: onnx.QLinearMatMulOp, builder: Builder) -> SSAValue:
    scales = _laid_along(builder, op.a_scale, 0), _laid_along(builder, op.b_scale, 1)
    if 1 in (rank_of(op.a), rank_of(op.b)) and any(map(rank_of, scales)):
        raise Decline("a factor is a vector, and per-channel scales are known only at run time")
    sums = _product(op, builder, op.a, op.b, op.a_zero_point, op.b_zero_point)
    return _scaled(op, builder, sums, None, *scales)


def _gemm(op: microsoft.QGemmOp, builder: Builder) -> SSAValue:
    a = builder.emit(TransposeOp, [op.a]) if op.transA else op.a
    b = builder.emit(TransposeOp, [op.b]) if op.transB else op.b
    sums = _product(op, builder, a, b, op.a_zero_point, op.b_zero_point)
    scales = [_laid_along(builder, scale, 1) for scale in (op.a_scale, op.b_scale)]
    if op.alpha != 1:
        scales.append(builder.constant(np.array(op.alpha)))
    return _scaled(op, builder, sums, op.c, *scales)


def plain_dequantize(value: SSAValue) -> qint.DequantizeOp | None:
    """The op that gives `value` from codes, with constant parameters and no bias or clamp."""
    op = value.owner
    if not isinstance(op, qint.DequantizeOp) or op.settings().keys() - {"scale", "zero_point"}:
        return None
    return op if CODES.accepts(dtype_of(op.x)) else None


def _run_time_dequantize(value: SSAValue) -> onnx.DequantizeLinearOp | None:
    """The op that gives `value` from codes, with one scale and zero point that are operands."""
    op = value.owner
    if not isinstance(op, onnx.DequantizeLinearOp) or not CODES.accepts(dtype_of(op.x)):
        return None
    return op if all(set(shape_of(parameter)) <= {1} for parameter in op.operands[1:]) else None


def _run_time_input(op: layers.MatMulOp | layers.ConvOp, builder: Builder) -> SSAValue | None:
    """A float layer that could not be fused, since its input's parameters are not constant."""
    x, w = _run_time_dequantize(op.operands[0]), plain_dequantize(op.operands[1])
    if not x or not w or (rank := rank_of(w.x)) < 2:
        return None
    is_conv = isinstance(op, layers.ConvOp)
    w_scale, w_zero = (
        channel_vector(parameter, rank, 0 if is_conv else rank - 1)
        for parameter in (w.scale, w.zero_point)
    )

    def by_channel(vector: SSAValue) -> SSAValue:
        return builder.along(vector, 1, rank) if is_conv else builder.along(vector, 0, 1)

    x_zero = x.zero_point and by_channel(x.zero_point)
    sums = Sums(op, x.x, w.x, x_zero, unless_zero(builder, w_zero))
    real = _real(builder, sums, None, by_channel(x.scale), by_channel(builder.constant(w_scale)))
    if is_conv and op.bias:
        bias = builder.emit(CastOp, [op.bias], retyped(op.bias, np.float64))
        real = builder.emit(AddOp, [real, by_channel(bias)], real.type)
    return builder.emit(CastOp, [real], op.result.type)


PATTERNS: dict[type[Op], Callable[[Any, Builder], Any]] = {
    layers.MatMulOp: _run_time_input,
    layers.ConvOp: _run_time_input,
    onnx.ConvIntegerOp: conv_integer,
    onnx.MatMulIntegerOp: matmul_integer,
    microsoft.MatMulIntegerToFloatOp: matmul_to_float,
    microsoft.DynamicQuantizeMatMulOp: matmul_to_float,
    onnx.QLinearConvOp: _conv,
    onnx.QLinearMatMulOp: _matmul,
    microsoft.QGemmOp: _gemm,
}
