"""Arithmetic in int32 that tracks its range, since TOSA leaves an overflow undefined."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .....errors import Error
from .....numerics.arrays import Array, collapse, integer_range
from ..tensors import Tensor, TensorLike, limits_of
from .graph import INT32, PROPAGATE, Graph, fits, offset_of, storage

Operand: TypeAlias = "Int | Array | int"
TOO_WIDE = "its values may need more than TOSA's 32 bits"


@dataclass(frozen=True)
class Int:
    """A tensor of int32, or an array."""

    graph: Graph
    value: TensorLike

    @staticmethod
    def of(graph: Graph, x: TensorLike, zero_point: Array | int = 0) -> "Int":
        """`x - zero_point`, for integers of any type."""
        if not isinstance(x, Tensor):
            return Int(graph, np.asarray(x.astype(np.int64) - zero_point))
        (low, high), offset = limits_of(x), offset_of(x.dtype)
        if not fits((low, high)):
            raise Error(TOO_WIDE)
        wide = graph.tensor(x) if x.dtype.itemsize >= 4 else graph.map("cast", [x], np.int32)
        stored = replace(wide, dtype=np.dtype(np.int32), limits=(low - offset, high - offset))
        return Int(graph, stored) - (np.asarray(zero_point, np.int64) - offset)

    @property
    def limits(self) -> tuple[int, int]:
        return limits_of(self.value)

    def within(self, low: int, high: int) -> "Int":
        """With limits that the caller has proved."""
        if not isinstance(self.value, Tensor):
            return self
        return Int(self.graph, replace(self.value, limits=(low, high)))

    def lift(self, other: Operand) -> "Int":
        if isinstance(other, Int):
            return other
        return Int(self.graph, collapse(np.asarray(other, np.int64)))

    def apply(self, name: str, other: "Int", ends: list[int], *attributes: str) -> "Int":
        """An op whose result lies between the least and the greatest of `ends`."""
        if not fits(limits := (min(ends), max(ends))):
            raise Error(TOO_WIDE)
        result = self.graph.map(name, [self.value, other.value], np.int32, *attributes)
        return Int(self.graph, replace(result, limits=limits))

    def _is(self, number: int) -> bool:
        return not self.value.shape and self.limits == (number, number)

    def __add__(self, other: Operand) -> "Int":
        if (other := self.lift(other))._is(0) or self._is(0):
            return self if other._is(0) else other
        return self.apply("add", other, [a + b for a in self.limits for b in other.limits])

    def __sub__(self, other: Operand) -> "Int":
        if (other := self.lift(other))._is(0):
            return self
        return self.apply("sub", other, [a - b for a in self.limits for b in other.limits])

    def __mul__(self, other: Operand) -> "Int":
        if (other := self.lift(other))._is(1):
            return self
        return self.apply("mul", other, [a * b for a in self.limits for b in other.limits])

    def __rshift__(self, other: Operand) -> "Int":
        if (other := self.lift(other).clamp(0, 31))._is(0):
            return self
        ends = [a >> b for a in self.limits for b in other.limits]
        return self.apply("arithmetic_right_shift", other, ends, "round = false")

    def __and__(self, mask: int) -> "Int":
        return self.apply("bitwise_and", self.lift(mask), [0, mask])

    def wrapping(self, function: Callable[["Int", "Int"], "Int"], other: "Int") -> "Int":
        """A sum or a difference that wraps, made of two halves that cannot."""
        low = function(self & 0xFFFF, other & 0xFFFF)
        high = function(self >> 16, other >> 16) + (low >> 16)
        high = high.apply("logical_left_shift", self.lift(16), [*INT32])
        return high.apply("bitwise_or", low & 0xFFFF, [*INT32])

    def at_least(self, other: Operand) -> "Int":
        if (other := self.lift(other)).limits[1] <= self.limits[0] and not other.value.shape:
            return self
        return self.apply("maximum", other, [*map(max, self.limits, other.limits)], PROPAGATE)

    def at_most(self, other: Operand) -> "Int":
        if (other := self.lift(other)).limits[0] >= self.limits[1] and not other.value.shape:
            return self
        return self.apply("minimum", other, [*map(min, self.limits, other.limits)], PROPAGATE)

    def clamp(self, low: Operand, high: Operand) -> "Int":
        return self.at_least(low).at_most(high)

    def stored(self, dtype: DTypeLike) -> Tensor:
        """As a tensor of a type that holds its values."""
        if not fits(self.limits, integer_range(dtype := np.dtype(dtype))):
            raise Error(f"its values may overflow {dtype}")
        x = self.graph.tensor((self - offset_of(dtype)).value)
        x = x if storage(dtype) == np.int32 else self.graph.map("cast", [x], dtype)
        return replace(x, dtype=dtype, limits=self.limits)
