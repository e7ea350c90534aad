"""Tensors with Python's operators, so that an expansion reads like its formula."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of, shape_of
from ...errors import Error
from ...numerics.arrays import Array, DType, Shape, finite_range, is_float, normalize_axis
from .builder import GraphBuilder

_FOLDS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_END = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. An array becomes a constant where an op reads it, which may be in a loop's body."""

    builder: "ValueBuilder"
    data: SSAValue | Array

    @property
    def shape(self) -> Shape:
        return shape_of(self.data) if isinstance(self.data, SSAValue) else self.data.shape

    @property
    def dtype(self) -> DType:
        return dtype_of(self.data) if isinstance(self.data, SSAValue) else self.data.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Array | None:
        return constant_value(self.data) if isinstance(self.data, SSAValue) else self.data

    def like(self, other: "Value | float") -> "Value":
        """A number as a scalar of this element type."""
        if isinstance(other, Value):
            return other
        if is_float(self.dtype) and finite_range(self.dtype)[1] < abs(other) < math.inf:
            raise Error(f"{other:g} is beyond the range of {self.dtype}")
        return Value(self.builder, np.array(other, self.dtype))

    def _binary(self, op_type: str, other: "Value | float") -> "Value":
        other = self.like(other)
        if op_type in _FOLDS and self.rank == other.rank == 0 and self.dtype == other.dtype:
            a, b = self.constant, other.constant
            if a is not None and b is not None:
                return Value(self.builder, np.asarray(_FOLDS[op_type](a, b)))
        return self.builder.op(op_type, self, other)

    def __add__(self, other: "Value | float") -> "Value":
        return self._binary("Add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary("Mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary("Div", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        """The quotient of two sizes."""
        a, b = self.constant, self.like(other).constant
        if a is None or b is None:
            return self / other
        if b < 1 or a % b:
            raise Error(f"a size of {a} does not divide by {b}")
        return Value(self.builder, np.asarray(a // b))

    def __matmul__(self, other: "Value") -> "Value":
        return self._binary("MatMul", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._binary("Less", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self._binary("LessOrEqual", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._binary("Greater", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self._binary("GreaterOrEqual", other)

    def __and__(self, other: "Value") -> "Value":
        return self._binary("And", other)

    def equals(self, other: "Value | float") -> "Value":
        return self._binary("Equal", other)

    def plus(self, other: "Value | None") -> "Value":
        return self if other is None else self + other

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return self.builder.op("Where", condition, self, self.like(otherwise))

    def cast(self, dtype: Any) -> "Value":
        if self.dtype == dtype:
            return self
        return Value(self.builder, self.builder.cast(self.builder.emitted(self), dtype))

    def widened(self) -> "Value":
        """Half precision as float32, in which onnxruntime computes with it."""
        return self.cast(np.float32) if self.dtype.name in ("float16", "bfloat16") else self

    def size(self, axis: int) -> "Value":
        """The length of an axis, as an int64 scalar."""
        axis = normalize_axis(axis, self.rank)
        if (size := self.shape[axis]) is not None:
            return Value(self.builder, np.array(size, np.int64))
        return self.builder.op("Shape", self).pick(axis)

    def indices(self) -> "Value":
        """0 to this scalar, which is left out."""
        return self.builder.op("Range", self.like(0), self, self.like(1))

    def pick(self, index: int) -> "Value":
        """`self[index]`."""
        if (array := self.constant) is not None and self.rank and index < len(array):
            return Value(self.builder, np.asarray(array[index]))
        return self.builder.op("Gather", self, np.array(index, np.int64))

    def cut(self, axis: int, start: "Value | int", end: "Value | int" = _END) -> "Value":
        """`start:end` along an axis."""
        axis, vector = normalize_axis(axis, self.rank), self.builder.vector
        first, last = vector(start).constant, vector(end).constant
        if (array := self.constant) is not None and first is not None and last is not None:
            kept = array.swapaxes(0, axis)[int(first[0]) : int(last[0])]
            return Value(self.builder, kept.swapaxes(0, axis).copy())
        return self.builder.op("Slice", self, vector(start), vector(end), vector(axis))

    def transpose(self, *order: int) -> "Value":
        if (array := self.constant) is not None and len(order) == self.rank:
            return Value(self.builder, array.transpose(order).copy())
        return self.builder.op("Transpose", self, perm=list(order))

    def reshape(self, *sizes: "Value | int") -> "Value":
        """As ONNX's Reshape: 0 keeps a size, and -1 takes what is left."""
        return self.builder.op("Reshape", self, self.builder.vector(*sizes))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.builder.op("Unsqueeze", self, self.builder.vector(*axes))

    def expand_as(self, other: "Value") -> "Value":
        return self.builder.op("Expand", self, self.builder.op("Shape", other))

    def pad(self, axis: int, size: "Value", fill: float = 0) -> "Value":
        """Filled up to `size` at the end of an axis."""
        pads = self.builder.vector(0, size - self.size(axis))
        return self.builder.op("Pad", self, pads, self.like(fill), self.builder.vector(axis))


class ValueBuilder(GraphBuilder):
    """Takes and gives `Value`s."""

    def op(self, op_type: str, /, *operands: Value | Array | None, **attributes: Any) -> Value:
        return Value(self, self.emit(op_type, *map(data_of, operands), **attributes))

    def ops(
        self, op_type: str, count: int, /, *operands: Value | None, **attributes: Any
    ) -> list[Value]:
        """The first `count` results of an op."""
        results = self.emit_all(op_type, count, *map(data_of, operands), **attributes)
        return [Value(self, result) for result in results]

    def concat(self, axis: int, *parts: Value | None) -> Value:
        given = [part for part in parts if part is not None]
        return given[0] if len(given) == 1 else self.op("Concat", *given, axis=axis)

    def vector(self, *elements: Value | int) -> Value:
        """Scalars as one int64 vector."""
        known = [e.constant if isinstance(e, Value) else e for e in elements]
        if all(element is not None for element in known):
            return Value(self, np.array(known, np.int64))
        parts = [
            self.vector(element) if constant is not None else cast(Value, element).unsqueeze(0)
            for element, constant in zip(elements, known, strict=True)
        ]
        return self.concat(0, *parts)

    def scan_values(
        self,
        step: Callable[[list[Value]], list[Value]],
        states: Sequence[Value],
        sequences: Sequence[Value],
    ) -> list[Value]:
        """`step` takes the states and a row of each sequence, and gives states and rows."""

        def body(arguments: Sequence[SSAValue]) -> list[SSAValue]:
            return list(map(self.emitted, step([Value(self, value) for value in arguments])))

        carried, scanned = (list(map(self.emitted, values)) for values in (states, sequences))
        return [Value(self, result) for result in self.scan(carried, scanned, body)]

    def emitted(self, value: Value | None) -> SSAValue:
        """A result that nothing reads is `None`, and an empty constant stands in for it."""
        data = np.zeros(0, np.float32) if value is None else value.data
        return data if isinstance(data, SSAValue) else self.constant(data)


def data_of(operand: Value | Array | None) -> SSAValue | Array | None:
    return operand.data if isinstance(operand, Value) else operand
