"""Ops that work on each element alone, with NumPy's broadcasting."""

from typing import Any

from xdsl.irdl import operand_def, opt_operand_def

from ...errors import Error
from ...numerics.arrays import DType, Shape, format_shape
from ..base import Op, check_same_dtype, define
from ..shared import Elementwise
from ..tensors import ANY, NUMBERS


class Arithmetic(Elementwise):
    a = operand_def(NUMBERS)
    b = operand_def(NUMBERS)

    def check(self) -> None:
        check_same_dtype(self.a, self.b)


@define("onnx.Add")
class AddOp(Arithmetic):
    """`a + b`."""


@define("onnx.Mul")
class MulOp(Arithmetic):
    """`a * b`."""


@define("onnx.Relu")
class ReluOp(Elementwise):
    """`max(x, 0)`."""

    x = operand_def(NUMBERS)


@define("onnx.Clip")
class ClipOp(Op):
    """`min(max(x, min), max)`. Each bound has one element."""

    x = operand_def(NUMBERS)
    min = opt_operand_def(NUMBERS)
    max = opt_operand_def(NUMBERS)

    def check(self) -> None:
        check_same_dtype(*self.operands)

    def infer_shape(self, *shapes: Any) -> Shape | None:
        for bound in shapes[1:]:
            if bound and set(bound) - {1, None}:
                raise Error(f"a bound has one element, not shape {format_shape(bound)}")
        return shapes[0]


@define("onnx.Cast")
class CastOp(Elementwise):
    """`x` in the result's element type. Floats become integers by truncation."""

    x = operand_def(ANY)

    def infer_dtype(self) -> DType | None:
        return None
