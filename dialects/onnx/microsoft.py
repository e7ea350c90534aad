"""The quantized ops of onnxruntime's `com.microsoft` domain."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from xdsl.irdl import operand_def, opt_operand_def, var_operand_def

from ...errors import Error
from ...numerics.arrays import (
    DType,
    Shape,
    along,
    broadcast_shapes,
    broadcasts_to,
    format_shape,
    matmul_shape,
    normalize_axis,
)
from ..base import Op, check_same_dtype, define
from ..grids import Arrangement, Grid, per_tensor
from ..interfaces import Bias, ByElement, HasGrids
from ..properties import flag_prop, int_prop
from ..shared import Averaging, check_channels, check_fits
from ..tensors import BOOLS, CODES, FLOATS, INDICES, NUMBERS, dtype_of, shape_of
from .attributes import float32_prop
from .layers import GeneralProduct
from .movement import joined_shape
from .quantized import CodeMatMul, CodeProduct, check_factor, check_output_scale, check_per_tensor


class Microsoft(Op):
    DOMAIN: ClassVar[str] = "com.microsoft"


@define("onnx.QGemm")
class QGemmOp(GeneralProduct, CodeProduct, Microsoft):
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

    def arrangement(self, owner: str) -> Arrangement | None:
        return partial(along, axis=0 if self.transB else 1, rank=2)

    def bias_term(self) -> Bias | None:
        return Bias("c", self.c, counts_steps=True, gain=self.alpha) if self.c else None

    def check(self) -> None:
        super().check()
        if bool(self.y_scale) != bool(self.y_zero_point):
            raise Error("y_scale and y_zero_point must be given together")

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = self.gemm_shape(shapes[0], shapes[3], shapes[6])
        check_per_tensor(self, shapes, "a_", "y_")
        check_channels("b_scale", shapes[4], shape[1], "the column axis")
        check_channels("b_zero_point", shapes[5], shape[1], "the column axis")
        return shape

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.y_zero_point or self.a_scale)


class QLinearBinary(Microsoft, HasGrids, ByElement):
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
        check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        check_per_tensor(self, shapes, "a_", "b_", "y_")
        return broadcast_shapes(shapes[0], shapes[3])


@define("onnx.QLinearAdd")
class QLinearAddOp(QLinearBinary):
    """`Q(DQ(a) + DQ(b))`, per tensor."""


@define("onnx.QLinearMul")
class QLinearMulOp(QLinearBinary):
    """`Q(DQ(a) * DQ(b))`, per tensor."""


class QLinearUnary(Microsoft, HasGrids):
    x = operand_def(CODES)
    x_scale = operand_def(FLOATS)
    x_zero_point = opt_operand_def(CODES)
    y_scale = operand_def(FLOATS)
    y_zero_point = opt_operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.x, self.x_zero_point, self.y_zero_point)
        check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        check_per_tensor(self, shapes, "x_", "y_")
        return shapes[0]


@define("onnx.QLinearSigmoid")
class QLinearSigmoidOp(QLinearUnary, ByElement):
    """`Q(Sigmoid(DQ(x)))`."""


@define("onnx.QLinearLeakyRelu")
class QLinearLeakyReluOp(QLinearUnary, ByElement):
    """`Q(LeakyRelu(DQ(x)))`."""

    alpha = float32_prop(0.01)


@define("onnx.QLinearSoftmax")
class QLinearSoftmaxOp(QLinearUnary):
    """`Q(Softmax(DQ(x)))` along `axis`, or for an `opset` below 13 over all axes from it on."""

    axis = int_prop(-1)
    opset = int_prop()

    @property
    def axes(self) -> tuple[int, ...]:
        axis = normalize_axis(self.axis, rank := len(shape_of(self.x)))
        return tuple(range(axis, rank if self.opset < 13 else axis + 1))

    def check(self) -> None:
        super().check()
        normalize_axis(self.axis, len(shape_of(self.x)))


class QLinearPool(QLinearUnary, Averaging):
    channels_last = flag_prop()

    def image_axes(self) -> tuple[int, ...]:
        return tuple(axis - self.channels_last for axis in super().image_axes())

    def infer_shape(self, *shapes: Any) -> Shape | None:
        x: Shape = super().infer_shape(*shapes) or ()
        if not self.channels_last:
            return Averaging.infer_shape(self, x)
        pooled = Averaging.infer_shape(self, (*x[:1], *x[1:][-1:], *x[1:-1])) or ()
        return (*pooled[:1], *pooled[2:], *pooled[1:2])


@define("onnx.QLinearAveragePool")
class QLinearAveragePoolOp(QLinearPool):
    """`Q(AveragePool(DQ(x)))`. With `channels_last`, channels are the last axis.

    Unlike AveragePool, `count_include_pad` also counts where `ceil_mode` lets a window overhang.
    """

    def check(self) -> None:
        super().check()
        if not self.kernel_shape:
            raise Error("attribute 'kernel_shape' is missing")
        if set(self.dilations) - {1}:
            raise Error("unknown attribute 'dilations'")


@define("onnx.QLinearGlobalAveragePool")
class QLinearGlobalAveragePoolOp(QLinearPool):
    """`Q(GlobalAveragePool(DQ(x)))`. With `channels_last`, channels are the last axis."""

    def check(self) -> None:
        super().check()
        if unknown := self.settings().keys() - {"channels_last"}:
            raise Error(f"unknown attribute '{min(unknown)}'")


@define("onnx.QLinearConcat")
class QLinearConcatOp(Microsoft, HasGrids):
    """`Q(Concat(DQ(x), ...))`. `parts` holds each `x` with its scale and zero point."""

    y_scale = operand_def(FLOATS)
    y_zero_point = operand_def(CODES)
    parts = var_operand_def(NUMBERS)
    axis = int_prop()

    def grids(self) -> Mapping[str, Grid]:
        names, found = list(self.named_operands())[2:], dict[str, Grid]()
        for name, start in zip(names[::3], range(2, len(self.operands), 3), strict=True):
            kept: Any = {"scale": str(start + 1), "zero_point": str(start + 2)}
            found[name] = Grid(self, name, kept, arrange=per_tensor)
        return {**found, **super().grids()}

    def check(self) -> None:
        check_output_scale(self.y_scale)
        scales = self.parts[1::3]
        if (
            not self.parts
            or len(self.parts) % 3
            or not all(FLOATS.accepts(dtype_of(s)) for s in scales)
        ):
            raise Error("each tensor to join needs a float scale and a zero point")
        check_same_dtype(self.y_zero_point, *self.parts[0::3], *self.parts[2::3])

    def infer_shape(self, *shapes: Any) -> Shape | None:
        for shape in (*shapes[0::3], *shapes[1::3]):
            if set(shape) - {1, None}:
                raise Error(f"a parameter must have one element, not shape {format_shape(shape)}")
        return joined_shape(shapes[2::3], self.axis)

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.y_zero_point)


@define("onnx.QLinearWhere")
class QLinearWhereOp(Microsoft, HasGrids, ByElement):
    """`Q(Where(condition, DQ(a), DQ(b)))`, per tensor."""

    condition = operand_def(BOOLS)
    a = operand_def(CODES)
    a_scale = operand_def(FLOATS)
    a_zero_point = operand_def(CODES)
    b = operand_def(CODES)
    b_scale = operand_def(FLOATS)
    b_zero_point = operand_def(CODES)
    y_scale = operand_def(FLOATS)
    y_zero_point = operand_def(CODES)

    def check(self) -> None:
        check_same_dtype(self.a, self.a_zero_point, self.b, self.b_zero_point, self.y_zero_point)
        check_output_scale(self.y_scale)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        check_per_tensor(self, shapes, "a_", "b_", "y_")
        return broadcast_shapes(shapes[0], shapes[1], shapes[4])

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.y_zero_point)


@define("onnx.MatMulInteger16")
class MatMulInteger16Op(Microsoft, CodeProduct):
    """`a @ b` in int32, for int16 factors."""

    a = operand_def(CODES)
    b = operand_def(CODES)

    def check(self) -> None:
        if not dtype_of(self.a) == dtype_of(self.b) == np.int16:
            raise Error("both factors must be int16")

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return matmul_shape(*shapes)


def _unless_single(scale: Shape) -> Shape | None:
    """One element is per-tensor, whatever its rank."""
    return None if set(scale) == {1} else scale


def _scaled_product_shape(
    a: Shape, b: Shape, scale: Shape, zero_point: Shape | None, bias: Shape | None
) -> Shape:
    if len(b) < 2:
        raise Error("the second factor must be a matrix")
    if len(a) == 1 and len(_unless_single(scale) or ()) > 1:
        raise Error("the first factor is a vector, so b_scale must be one too, or a scalar")
    shape = matmul_shape(a, b)
    check_factor("b", b, -2, zero_point)
    check_fits(shape, b_scale=_unless_single(scale), bias=bias)
    return shape


class ScaledMatMul(Microsoft, CodeMatMul):
    def arrangement(self, owner: str) -> Arrangement | None:
        """The scales multiply the sums, so they may vary along axes that their factor lacks."""
        operands = self.named_operands()
        scale, codes = operands[f"{owner}_scale"], operands[owner]
        assert scale and codes
        if sizes := _unless_single(shape_of(scale)):
            along_sum = (1, *sizes)[-1 if owner == "a" else -2]
            if along_sum != 1 or not broadcasts_to(sizes, shape_of(codes)):
                return None
        return super().arrangement(owner)

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.named_operands()["b_scale"] or self.source)


@define("onnx.MatMulIntegerToFloat")
class MatMulIntegerToFloatOp(ScaledMatMul):
    """`Cast(MatMulInteger(a, b)) * (a_scale * b_scale) + bias`. Scales broadcast to the result."""

    a = operand_def(CODES)
    b = operand_def(CODES)
    a_scale = operand_def(FLOATS)
    b_scale = operand_def(FLOATS)
    a_zero_point = opt_operand_def(CODES)
    b_zero_point = opt_operand_def(CODES)
    bias = opt_operand_def(FLOATS)

    def check(self) -> None:
        super().check()
        check_same_dtype(self.a_scale, self.b_scale, self.bias)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        a, b, a_scale, b_scale, _, b_zero_point, bias = shapes
        check_per_tensor(self, shapes, "a_zero_point")
        shape = _scaled_product_shape(a, b, b_scale, b_zero_point, bias)
        check_fits(shape, a_scale=_unless_single(a_scale))
        return shape


@define("onnx.DynamicQuantizeMatMul")
class DynamicQuantizeMatMulOp(ScaledMatMul):
    """DynamicQuantizeLinear of `a`, then MatMulIntegerToFloat."""

    a = operand_def(FLOATS)
    b = operand_def(CODES)
    b_scale = operand_def(FLOATS)
    b_zero_point = opt_operand_def(CODES)
    bias = opt_operand_def(FLOATS)

    def check(self) -> None:
        check_same_dtype(self.b, self.b_zero_point)
        check_same_dtype(self.a, self.b_scale, self.bias)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return _scaled_product_shape(*shapes)
