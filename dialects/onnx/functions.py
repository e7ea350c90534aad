"""The elementary functions of one float."""

from xdsl.irdl import operand_def

from ..base import define
from ..shared import Elementwise
from ..tensors import FLOATS


class FloatFunction(Elementwise):
    x = operand_def(FLOATS)


@define("onnx.Floor")
class FloorOp(FloatFunction):
    """`x` rounded down."""


@define("onnx.Ceil")
class CeilOp(FloatFunction):
    """`x` rounded up."""


@define("onnx.Round")
class RoundOp(FloatFunction):
    """`x` rounded to the nearest integer, ties to even."""


@define("onnx.Reciprocal")
class ReciprocalOp(FloatFunction):
    """`1 / x`."""


@define("onnx.Sqrt")
class SqrtOp(FloatFunction):
    """The square root of `x`."""


@define("onnx.Exp")
class ExpOp(FloatFunction):
    """`e` to the power of `x`."""


@define("onnx.Expm1")
class Expm1Op(FloatFunction):
    """`exp(x) - 1`."""


@define("onnx.Log")
class LogOp(FloatFunction):
    """The natural logarithm of `x`."""


@define("onnx.Log1p")
class Log1pOp(FloatFunction):
    """`log(1 + x)`."""


@define("onnx.Erf")
class ErfOp(FloatFunction):
    """The error function of `x`."""


@define("onnx.Sin")
class SinOp(FloatFunction):
    """The sine of `x`."""


@define("onnx.Cos")
class CosOp(FloatFunction):
    """The cosine of `x`."""


@define("onnx.Tan")
class TanOp(FloatFunction):
    """The tangent of `x`."""


@define("onnx.Asin")
class AsinOp(FloatFunction):
    """The inverse sine of `x`."""


@define("onnx.Acos")
class AcosOp(FloatFunction):
    """The inverse cosine of `x`."""


@define("onnx.Atan")
class AtanOp(FloatFunction):
    """The inverse tangent of `x`."""


@define("onnx.Sinh")
class SinhOp(FloatFunction):
    """The hyperbolic sine of `x`."""


@define("onnx.Cosh")
class CoshOp(FloatFunction):
    """The hyperbolic cosine of `x`."""


@define("onnx.Tanh")
class TanhOp(FloatFunction):
    """The hyperbolic tangent of `x`."""


@define("onnx.Asinh")
class AsinhOp(FloatFunction):
    """The inverse hyperbolic sine of `x`."""


@define("onnx.Acosh")
class AcoshOp(FloatFunction):
    """The inverse hyperbolic cosine of `x`."""


@define("onnx.Atanh")
class AtanhOp(FloatFunction):
    """The inverse hyperbolic tangent of `x`."""
