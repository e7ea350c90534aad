"""Activation functions."""

from xdsl.irdl import operand_def

from ..base import check_same_dtype, define
from ..properties import choice_prop
from ..shared import Elementwise
from ..tensors import NUMBERS
from .attributes import float32_prop
from .functions import FloatFunction


@define("onnx.Sigmoid")
class SigmoidOp(FloatFunction):
    """`1 / (1 + exp(-x))`."""


@define("onnx.HardSigmoid")
class HardSigmoidOp(FloatFunction):
    """`alpha * x + beta`, clipped to [0, 1]."""

    alpha = float32_prop(0.2)
    beta = float32_prop(0.5)


@define("onnx.Swish")
class SwishOp(FloatFunction):
    """`x * sigmoid(alpha * x)`."""

    alpha = float32_prop(1.0)


@define("onnx.HardSwish")
class HardSwishOp(FloatFunction):
    """`x * clip(x / 6 + 1 / 2, 0, 1)`."""


@define("onnx.Gelu")
class GeluOp(FloatFunction):
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its approximation with tanh."""

    approximate = choice_prop(("none", "tanh"))


@define("onnx.LeakyRelu")
class LeakyReluOp(FloatFunction):
    """`x`, or `alpha * x` where `x` is negative."""

    alpha = float32_prop(0.01)


@define("onnx.PRelu")
class PReluOp(Elementwise):
    """`x`, or `slope * x` where `x` is negative."""

    x = operand_def(NUMBERS)
    slope = operand_def(NUMBERS)

    def check(self) -> None:
        check_same_dtype(*self.operands)


@define("onnx.ThresholdedRelu")
class ThresholdedReluOp(FloatFunction):
    """`x` where it exceeds `alpha`, and 0 elsewhere."""

    alpha = float32_prop(1.0)


@define("onnx.Elu")
class EluOp(FloatFunction):
    """`x`, or `alpha * (exp(x) - 1)` where `x` is negative."""

    alpha = float32_prop(1.0)


@define("onnx.Selu")
class SeluOp(FloatFunction):
    """`gamma * elu(x, alpha)`."""

    alpha = float32_prop(1.67326324)
    gamma = float32_prop(1.05070099)


@define("onnx.Celu")
class CeluOp(FloatFunction):
    """`x`, or `alpha * (exp(x / alpha) - 1)` where `x` is negative."""

    alpha = float32_prop(1.0)


@define("onnx.Softplus")
class SoftplusOp(FloatFunction):
    """`log(1 + exp(x))`."""


@define("onnx.Softsign")
class SoftsignOp(FloatFunction):
    """`x / (1 + |x|)`."""


@define("onnx.Mish")
class MishOp(FloatFunction):
    """`x * tanh(softplus(x))`."""


@define("onnx.Shrink")
class ShrinkOp(FloatFunction):
    """`x` moved towards zero by `bias` where `|x|` exceeds `lambd`, and 0 elsewhere."""

    bias = float32_prop(0.0)
    lambd = float32_prop(0.5)
