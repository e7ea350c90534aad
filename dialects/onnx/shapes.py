"""Ops that measure tensors, or make them to measure."""

import numpy as np
from xdsl.irdl import operand_def

from ...errors import Error
from ...numerics.arrays import DType
from ..base import Op, check_same_dtype, define
from ..properties import int_prop, opt_array_prop, opt_int_prop
from ..tensors import ANY, INDICES, NUMBERS, dtype_of


class Measure(Op):
    x = operand_def(ANY)

    def infer_dtype(self) -> DType | None:
        return np.dtype(np.int64)


@define("onnx.Shape")
class ShapeOp(Measure):
    """The sizes of the axes of `x` from `start` up to `end`."""

    start = int_prop(0)
    end = opt_int_prop()


@define("onnx.Size")
class SizeOp(Measure):
    """The number of elements of `x`."""


@define("onnx.NonZero")
class NonZeroOp(Measure):
    """The coordinates of the elements that are not zero, one row for each axis."""


@define("onnx.ConstantOfShape")
class ConstantOfShapeOp(Op):
    """A tensor of `shape` filled with `value`, by default a float32 zero."""

    shape = operand_def(INDICES)
    value = opt_array_prop(ANY)

    def check(self) -> None:
        if self.value is not None and self.value.size != 1:
            raise Error(f"the value has one element, not {self.value.size}")

    def infer_dtype(self) -> DType | None:
        return np.dtype(np.float32) if self.value is None else self.value.dtype


@define("onnx.Range")
class RangeOp(Op):
    """`start`, `start + delta` and so on, short of `limit`."""

    start = operand_def(NUMBERS)
    limit = operand_def(NUMBERS)
    delta = operand_def(NUMBERS)

    def check(self) -> None:
        check_same_dtype(*self.operands)


@define("onnx.OneHot")
class OneHotOp(Op):
    """Along a new `axis` of length `depth`, `values[1]` at each index, else `values[0]`."""

    indices = operand_def(NUMBERS)
    depth = operand_def(NUMBERS)
    values = operand_def(ANY)
    axis = int_prop(-1)

    def infer_dtype(self) -> DType | None:
        return dtype_of(self.values)
