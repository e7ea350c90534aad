"""Comparisons, logic and selection."""

import numpy as np
from xdsl.irdl import operand_def

from ...errors import Error
from ...numerics.arrays import DType, bit_width
from ..base import check_same_dtype, define
from ..properties import choice_prop, flag_prop
from ..shared import Elementwise
from ..tensors import ANY, BOOLS, FLOATS, INTEGERS, dtype_of


class Predicate(Elementwise):
    def infer_dtype(self) -> DType | None:
        return np.dtype(np.bool_)


class Comparison(Predicate):
    a = operand_def(ANY)
    b = operand_def(ANY)

    def check(self) -> None:
        check_same_dtype(self.a, self.b)


@define("onnx.Equal")
class EqualOp(Comparison):
    """`a == b`."""


@define("onnx.Less")
class LessOp(Comparison):
    """`a < b`."""


@define("onnx.LessOrEqual")
class LessOrEqualOp(Comparison):
    """`a <= b`."""


@define("onnx.Greater")
class GreaterOp(Comparison):
    """`a > b`."""


@define("onnx.GreaterOrEqual")
class GreaterOrEqualOp(Comparison):
    """`a >= b`."""


@define("onnx.IsNaN")
class IsNaNOp(Predicate):
    """Whether `x` is not a number."""

    x = operand_def(FLOATS)


@define("onnx.IsInf")
class IsInfOp(Predicate):
    """Whether `x` is an infinity of a sign to detect."""

    x = operand_def(FLOATS)
    detect_negative = flag_prop(True)
    detect_positive = flag_prop(True)


@define("onnx.Not")
class NotOp(Predicate):
    """Whether `x` is false."""

    x = operand_def(BOOLS)


class Connective(Predicate):
    a = operand_def(BOOLS)
    b = operand_def(BOOLS)


@define("onnx.And")
class AndOp(Connective):
    """Whether both are true."""


@define("onnx.Or")
class OrOp(Connective):
    """Whether either is true."""


@define("onnx.Xor")
class XorOp(Connective):
    """Whether exactly one is true."""


class Bitwise(Elementwise):
    a = operand_def(INTEGERS)
    b = operand_def(INTEGERS)

    def check(self) -> None:
        check_same_dtype(self.a, self.b)


@define("onnx.BitwiseAnd")
class BitwiseAndOp(Bitwise):
    """`a & b`."""


@define("onnx.BitwiseOr")
class BitwiseOrOp(Bitwise):
    """The bits that are set in `a` or in `b`."""


@define("onnx.BitwiseXor")
class BitwiseXorOp(Bitwise):
    """`a ^ b`."""


@define("onnx.BitShift")
class BitShiftOp(Bitwise):
    """`a << b` or `a >> b`. A signed `a` keeps its sign when it is shifted right."""

    direction = choice_prop(("LEFT", "RIGHT"))


@define("onnx.BitCast")
class BitCastOp(Elementwise):
    """The bits of `x`, read as the result's element type, which is as wide."""

    x = operand_def(ANY)

    def infer_dtype(self) -> DType | None:
        return None

    def check(self) -> None:
        dtypes = map(dtype_of, (self.x, *self.results))  # The importer first checks it untyped.
        if len({8 if dtype.kind == "b" else bit_width(dtype) for dtype in dtypes}) > 1:
            raise Error("the result's elements must be as wide as the operand's")


@define("onnx.BitwiseNot")
class BitwiseNotOp(Elementwise):
    """`~x`."""

    x = operand_def(INTEGERS)


OPEN = "qopt.open"
"""Marks a Where whose `b` stands for values that the model's own op leaves undefined."""


@define("onnx.Where")
class WhereOp(Elementwise):
    """`a` where `condition` holds, and `b` elsewhere."""

    condition = operand_def(BOOLS)
    a = operand_def(ANY)
    b = operand_def(ANY)

    def check(self) -> None:
        check_same_dtype(self.a, self.b)

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.a)
