"""Float convolutions, matrix products and pools."""

from typing import Any, ClassVar

from xdsl.irdl import operand_def, opt_operand_def

from ...errors import Error, Unsupported
from ...numerics.arrays import Shape, matmul_shape
from ..base import check_same_dtype, define
from ..interfaces import Bias, Pools, Product
from ..properties import flag_prop
from ..shared import Averaging, Convolution, Pooling, Transposable, check_fits, global_pool_shape
from ..tensors import FLOATS, NUMBERS, rank_of
from .attributes import float32_prop


class FloatConvolution(Convolution):
    x = operand_def(FLOATS)
    w = operand_def(FLOATS)
    bias = opt_operand_def(FLOATS)

    def bias_term(self) -> Bias | None:
        return Bias("bias", self.bias, trailing_axes=rank_of(self.x) - 2) if self.bias else None

    def check(self) -> None:
        check_same_dtype(*self.operands)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return self.conv_shape(*shapes)


@define("onnx.Conv")
class ConvOp(FloatConvolution):
    """`x` convolved with `w`, of shape `[out, in / group, ...]`, plus a bias for each channel."""


@define("onnx.ConvTranspose")
class ConvTransposeOp(FloatConvolution, Transposable):
    """The transpose of a convolution. `w` has shape `[in, out / group, ...]`."""

    TRANSPOSED: ClassVar[bool] = True


@define("onnx.MatMul")
class MatMulOp(Product):
    """`a @ b`, as in NumPy."""

    a = operand_def(NUMBERS)
    b = operand_def(NUMBERS)

    def check(self) -> None:
        check_same_dtype(*self.operands)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return matmul_shape(*shapes)


class GeneralProduct(Product):
    alpha = float32_prop(1.0)
    transA = flag_prop()
    transB = flag_prop()

    def is_transposed(self, is_first: bool) -> bool:
        return self.transA if is_first else self.transB

    def gain(self) -> float:
        return self.alpha

    def gemm_shape(self, a: Shape, b: Shape, c: Shape | None) -> Shape:
        if len(a) != 2 or len(b) != 2:
            raise Unsupported(f"both factors must have rank 2, not {len(a)} and {len(b)}")
        shape = matmul_shape(a[::-1] if self.transA else a, b[::-1] if self.transB else b)
        check_fits(shape, c=c)
        return shape


@define("onnx.Gemm")
class GemmOp(GeneralProduct):
    """`alpha * a @ b + beta * c`, after transposing `a` or `b` if asked."""

    a = operand_def(FLOATS)
    b = operand_def(FLOATS)
    c = opt_operand_def(FLOATS)
    beta = float32_prop(1.0)

    def bias_term(self) -> Bias | None:
        return Bias("c", self.c, gain=self.beta) if self.c else None

    def check(self) -> None:
        check_same_dtype(*self.operands)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        return self.gemm_shape(*shapes)


def _check_kernel(op: Pooling) -> None:
    if not op.kernel_shape:
        raise Error("attribute 'kernel_shape' is missing")


@define("onnx.MaxPool")
class MaxPoolOp(Pooling):
    """The largest element of each window. Padding never wins.

    An optional second result is its flat index in `x`, with the spatial axes reversed if
    `storage_order` is set.
    """

    x = operand_def(NUMBERS)
    storage_order = flag_prop()

    MOST_RESULTS: ClassVar[int] = 2

    def check(self) -> None:
        _check_kernel(self)


@define("onnx.AveragePool")
class AveragePoolOp(Averaging):
    """The mean of each window. Padding is 0, and counts only with `count_include_pad`."""

    x = operand_def(FLOATS)

    def check(self) -> None:
        _check_kernel(self)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        shape = super().infer_shape(*shapes)
        if self.count_include_pad and self.ceil_mode and None not in shapes[0][2:]:
            axes = self.window.axes(shapes[0][2:], self.kernel_shape)
            # ONNX's reference counts such an overhang, and onnxruntime does not.
            if any(a.dilation > 1 and a.reach > a.before + a.size + a.after for a in axes):
                raise Error("count_include_pad is ambiguous where a dilated window overhangs")
        return shape


class GlobalPool(Pools):
    def infer_shape(self, *shapes: Any) -> Shape | None:
        return global_pool_shape(shapes[0])


@define("onnx.GlobalMaxPool")
class GlobalMaxPoolOp(GlobalPool):
    """The largest element of each channel."""

    x = operand_def(NUMBERS)


@define("onnx.GlobalAveragePool")
class GlobalAveragePoolOp(GlobalPool):
    """The mean of each channel."""

    x = operand_def(FLOATS)
