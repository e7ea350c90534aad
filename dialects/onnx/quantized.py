"""ONNX's quantized ops, and those of onnxruntime's `com.microsoft` domain.

Below, `Q` is QuantizeLinear and `DQ` is DequantizeLinear. Where ONNX leaves the precision open, an
op computes the real value in float64 and rounds it once, ties to even.
"""

from typing import Any, ClassVar

import numpy as np
from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, opt_operand_def

from ...errors import Error
from ...numerics.arrays import (
    Array,
    DType,
    Shape,
    along,
    broadcast_shapes,
    format_shape,
    matmul_shape,
    normalize_axis,
)
from ...numerics.quantization import Quantization, check_divisor
from ..base import Op, check_same_dtype, define
from ..properties import flag_prop, int_prop
from ..shared import Convolution, check_channels, check_fits, global_pool_shape
from ..tensors import CODES, FLOATS, INDICES, INTEGERS, dtype_of, rank_of
from .constant import constant_value
from .layers import GeneralProduct


class Microsoft(Op):
    DOMAIN: ClassVar[str] = "com.microsoft"


def _check_output_scale(scale: SSAValue | None) -> None:
    if (values := constant_value(scale)) is not None:
        check_divisor(values)


def _check_per_tensor(op: Op, shapes: tuple[Any, ...], *names: str) -> None:
    for (name, _), shape in zip(op.get_irdl_definition().operands, shapes, strict=True):
        if name.startswith(names) and shape and set(shape) - {1, None}:
            raise Error(f"{name} must have one element, not shape {format_shape(shape)}")


def _check_factor(name: str, factor: Shape, summed: int, *parameters: Shape | None) -> None:
    """A factor's parameters are per-tensor, or constant along the axis that is summed."""
    kept = "row" if summed == -1 else "column"
    for suffix, shape in zip(("zero_point", "scale"), parameters, strict=False):
        if shape is None or len(shape) < 2 or len(factor) < 2:
            length = factor[-3 - summed] if len(factor) > 1 else 1
            check_channels(f"{name}_{suffix}", shape, length, f"the {kept} axis of {name}")
        else:
            fitting = [*factor]
            fitting[summed] = 1
            check_fits(tuple(fitting), **{f"{name}_{suffix}": shape})


def per_row(parameter: Array) -> Array:
    """A first factor's parameter, ready to broadcast: a vector runs along the rows."""
    return along(parameter, 0, 2) if parameter.ndim == 1 or parameter.size == 1 else parameter


def per_column(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


class LinearMap(Op):
    """The scale and zero point have one element, or one for each index of `axis`."""

    axis = int_prop(1)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        x: Shape = shapes[0]
        for name, shape in zip(("scale", "zero_point"), shapes[1:], strict=True):
            if shape and set(shape) - {1, None}:
                length = x[normalize_axis(self.axis, len(x))]
                check_channels(name, shape, length, f"axis {self.axis}")
        return x

    def quantization(self, *parameters: Any) -> Quantization:
        """What the op's scale and zero point mean, given their values."""
        scale, zero_point = parameters
        x = self.operands[0]
        if zero_point is None:
            zero_point = np.zeros((), dtype_of(self.result if FLOATS.accepts(dtype_of(x)) else x))
        return Quantization(scale, zero_point).map(lambda p: along(p, self.axis, rank_of(x)))


@define("onnx.QuantizeLinear")
class QuantizeLinearOp(LinearMap):
    """`saturate(round(x / scale) + zero_point)`, ties to even. NaN gives the lowest code.

    The scale must be finite and not zero.
    """

    x = operand_def(FLOATS)
    scale = operand_def(FLOATS)
    zero_point = opt_operand_def(INTEGERS)
    saturate = flag_prop(True)

    def check(self) -> None:
        _check_output_scale(self.scale)
        if self.results and not (
            INTEGERS.accepts(dtype := dtype_of(self.result)) and dtype.itemsize < 8
        ):
            raise Error(f"cannot quantize to {dtype}")

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.zero_point) if self.zero_point else None


@define("onnx.DequantizeLinear")
class DequantizeLinearOp(LinearMap):
    """`(x - zero_point) * scale`."""

    x = operand_def(INTEGERS)
    scale = operand_def(FLOATS)
    zero_point = opt_operand_def(INTEGERS)

    def check(self) -> None:
        check_same_dtype(self.x, self.zero_point)

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.scale)


@define("onnx.QLinearConv")
class QLinearConvOp(Convolution):
    """`Q(Conv(DQ(x), DQ(w)) + bias * x_scale * w_scale)`.

    The weight's parameters have one element, or one for each output channel. In that case the
    bias and the accumulator are per-channel too.
    """

    x = operand_def(CODES)
    x_scale = operand_def(FLOATS)
    x_zero_point = operand_def(CODES)
    w = operand_def(CODES)
    w_scale = operand_def(FLOATS)
    w_zero_point = operand_def(CODES)
    y_scale = operand_def(FLOATS)
    y_zero_point = operand_def(CODES)
    bias = opt_operand_def(INDICES)

    def check(self) -> None:
        check_same_dtype(self.x, self.x_zero_point)
        check_same_dtype(self.w, self.w_zero_point)
        _check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = self.conv_shape(shapes[0], shapes[3], shapes[8])
        _check_per_tensor(self, shapes, "x_", "y_")
        check_channels("w_scale", shapes[4], shape[1], "the output channel axis")
        check_channels("w_zero_point", shapes[5], shape[1], "the output channel axis")
        return shape

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.y_zero_point)


@define("onnx.QLinearMatMul")
class QLinearMatMulOp(Op):
    """`Q(DQ(a) @ DQ(b))`. The parameters of `a` may vary by row, and those of `b` by column."""

    a = operand_def(CODES)
    a_scale = operand_def(FLOATS)
    a_zero_point = operand_def(CODES)
    b = operand_def(CODES)
    b_scale = operand_def(FLOATS)
    b_zero_point = operand_def(CODES)
    y_scale = operand_def(FLOATS)
    y_zero_point = operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.a, self.a_zero_point)
        check_same_dtype(self.b, self.b_zero_point)
        _check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = matmul_shape(shapes[0], shapes[3])
        _check_factor("a", shapes[0], -1, shapes[2], shapes[1])
        _check_factor("b", shapes[3], -2, shapes[5], shapes[4])
        _check_per_tensor(self, shapes, "y_")
        return shape

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.y_zero_point)


@define("onnx.ConvInteger")
class ConvIntegerOp(Convolution):
    """`Conv(x - x_zero_point, w - w_zero_point)` in int32. Padding holds `x_zero_point`."""

    x = operand_def(CODES)
    w = operand_def(CODES)
    x_zero_point = opt_operand_def(CODES)
    w_zero_point = opt_operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.x, self.x_zero_point)
        check_same_dtype(self.w, self.w_zero_point)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = self.conv_shape(shapes[0], shapes[1])
        _check_per_tensor(self, shapes, "x_")
        check_channels("w_zero_point", shapes[3], shape[1], "the output channel axis")
        return shape

    def infer_dtype(self) -> DType | None:
        return np.dtype(np.int32)


@define("onnx.MatMulInteger")
class MatMulIntegerOp(Op):
    """`(a - a_zero_point) @ (b - b_zero_point)` in int32, with zero points by row and by column."""

    a = operand_def(CODES)
    b = operand_def(CODES)
    a_zero_point = opt_operand_def(CODES)
    b_zero_point = opt_operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.a, self.a_zero_point)
        check_same_dtype(self.b, self.b_zero_point)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = matmul_shape(shapes[0], shapes[1])
        _check_factor("a", shapes[0], -1, shapes[2])
        _check_factor("b", shapes[1], -2, shapes[3])
        return shape

    def infer_dtype(self) -> DType | None:
        return np.dtype(np.int32)


@define("onnx.QGemm")
class QGemmOp(GeneralProduct, Microsoft):
    """`Q(alpha * (DQ(a) @ DQ(b) + c * a_scale * b_scale))`, or float without `y_scale`."""

    a = operand_def(CODES)
    a_scale = operand_def(FLOATS)
    a_zero_point = operand_def(CODES)
    b = operand_def(CODES)
    b_scale = operand_def(FLOATS)
    b_zero_point = operand_def(CODES)
    c = opt_operand_def(INDICES)
    y_scale = opt_operand_def(FLOATS)
    y_zero_point = opt_operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.a, self.a_zero_point)
        check_same_dtype(self.b, self.b_zero_point)
        _check_output_scale(self.y_scale)
        if bool(self.y_scale) != bool(self.y_zero_point):
            raise Error("y_scale and y_zero_point must be given together")

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = self.gemm_shape(shapes[0], shapes[3], shapes[6])
        _check_per_tensor(self, shapes, "a_", "y_")
        check_channels("b_scale", shapes[4], shape[1], "the column axis")
        check_channels("b_zero_point", shapes[5], shape[1], "the column axis")
        return shape

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.y_zero_point or self.a_scale)


class QLinearBinary(Microsoft):
    a = operand_def(CODES)
    a_scale = operand_def(FLOATS)
    a_zero_point = opt_operand_def(CODES)
    b = operand_def(CODES)
    b_scale = operand_def(FLOATS)
    b_zero_point = opt_operand_def(CODES)
    y_scale = operand_def(FLOATS)
    y_zero_point = opt_operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.a, self.a_zero_point, self.b, self.b_zero_point, self.y_zero_point)
        _check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        _check_per_tensor(self, shapes, "a_", "b_", "y_")
        return broadcast_shapes(shapes[0], shapes[3])


@define("onnx.QLinearAdd")
class QLinearAddOp(QLinearBinary):
    """`Q(DQ(a) + DQ(b))`, per tensor."""


class QLinearUnary(Microsoft):
    x = operand_def(CODES)
    x_scale = operand_def(FLOATS)
    x_zero_point = opt_operand_def(CODES)
    y_scale = operand_def(FLOATS)
    y_zero_point = opt_operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.x, self.x_zero_point, self.y_zero_point)
        _check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        _check_per_tensor(self, shapes, "x_", "y_")
        return shapes[0]


@define("onnx.QLinearGlobalAveragePool")
class QLinearGlobalAveragePoolOp(QLinearUnary):
    """`Q(GlobalAveragePool(DQ(x)))`. With `channels_last`, channels are the last axis."""

    channels_last = flag_prop()

    def infer_shape(self, *shapes: Any) -> Shape | None:
        super().infer_shape(*shapes)
        x: Shape = shapes[0]
        if not self.channels_last:
            return global_pool_shape(x)
        pooled = global_pool_shape((*x[:1], *x[1:][-1:], *x[1:-1]))
        return (pooled[0], *pooled[2:], pooled[1])
