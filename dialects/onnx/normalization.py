"""Softmax and the normalisations."""

from typing import Any, ClassVar

from xdsl.irdl import operand_def, opt_operand_def

from ...errors import Error
from ...numerics.arrays import Shape, compatible, format_shape, normalize_axis
from ..base import Op, define
from ..properties import int_prop
from ..shared import check_fits
from ..tensors import FLOATS
from .attributes import float32_prop


class AlongAxis(Op):
    """The result has the shape of `x`, to which any further operand broadcasts."""

    axis = int_prop(-1)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        normalize_axis(self.axis, len(shapes[0]))
        check_fits(shapes[0], **dict(zip(("scale", "bias"), shapes[1:], strict=False)))
        return shapes[0]


class ByChannel(Op):
    """`x` is `[batch, channel, ...]`, and any further operand has an element for each channel."""

    def infer_shape(self, *shapes: Any) -> Shape | None:
        x: Shape = shapes[0]
        if len(x) < 2:
            raise Error(f"shape {format_shape(x)} has no channels")
        for shape in shapes[1:]:
            if not compatible(shape, x[1:2]):
                raise Error(f"shape {format_shape(shape)} does not suit {x[1]} channels")
        return x


@define("onnx.Softmax")
class SoftmaxOp(AlongAxis):
    """`exp(x) / sum(exp(x))` along `axis`."""

    x = operand_def(FLOATS)


@define("onnx.LogSoftmax")
class LogSoftmaxOp(AlongAxis):
    """`x - log(sum(exp(x)))` along `axis`."""

    x = operand_def(FLOATS)


@define("onnx.Hardmax")
class HardmaxOp(AlongAxis):
    """1 at the first greatest element along `axis`, and 0 elsewhere."""

    x = operand_def(FLOATS)


@define("onnx.LpNormalization")
class LpNormalizationOp(AlongAxis):
    """`x` over its `p`-norm along `axis`, or 0 where that is 0."""

    x = operand_def(FLOATS)
    p = int_prop(2)

    def check(self) -> None:
        if self.p not in (1, 2):
            raise Error(f"p must be 1 or 2, not {self.p}")


@define("onnx.LayerNormalization")
class LayerNormalizationOp(AlongAxis):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` over the axes from `axis` on.

    The mean and the reciprocal of that root are optional further results.
    """

    x = operand_def(FLOATS)
    scale = operand_def(FLOATS)
    bias = opt_operand_def(FLOATS)
    epsilon = float32_prop(1e-5)

    MOST_RESULTS: ClassVar[int] = 3


@define("onnx.RMSNormalization")
class RMSNormalizationOp(AlongAxis):
    """`x / sqrt(mean(x * x) + epsilon) * scale` over the axes from `axis` on."""

    x = operand_def(FLOATS)
    scale = operand_def(FLOATS)
    epsilon = float32_prop(1e-5)


@define("onnx.BatchNormalization")
class BatchNormalizationOp(ByChannel):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, as in inference."""

    x = operand_def(FLOATS)
    scale = operand_def(FLOATS)
    bias = operand_def(FLOATS)
    mean = operand_def(FLOATS)
    variance = operand_def(FLOATS)
    epsilon = float32_prop(1e-5)


@define("onnx.InstanceNormalization")
class InstanceNormalizationOp(ByChannel):
    """Each channel of each sample standardised, times `scale`, plus `bias`."""

    x = operand_def(FLOATS)
    scale = operand_def(FLOATS)
    bias = operand_def(FLOATS)
    epsilon = float32_prop(1e-5)


@define("onnx.GroupNormalization")
class GroupNormalizationOp(ByChannel):
    """Each group of channels of each sample standardised, times `scale`, plus `bias`."""

    x = operand_def(FLOATS)
    scale = operand_def(FLOATS)
    bias = operand_def(FLOATS)
    epsilon = float32_prop(1e-5)
    num_groups = int_prop()


@define("onnx.LRN")
class LRNOp(ByChannel):
    """`x / (bias + alpha / size * s) ^ beta`, where `s` sums squares over `size` channels."""

    x = operand_def(FLOATS)
    alpha = float32_prop(1e-4)
    beta = float32_prop(0.75)
    bias = float32_prop(1.0)
    size = int_prop()

    def check(self) -> None:
        if self.size < 1:
            raise Error(f"size must be positive, not {self.size}")
