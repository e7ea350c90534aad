"""`arith` and `math` on scalars, written with Python's operators."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .....errors import Error
from .....numerics.arrays import Array, DType, is_integer


def element_type(dtype: DType) -> str:
    """Integers lose their sign, and those of under 8 bits take a byte."""
    if not is_integer(dtype) and dtype.name not in ("float32", "float64"):
        raise Error(f"{dtype} elements are not supported")
    return f"{'i' if is_integer(dtype) else 'f'}{8 * dtype.itemsize}"


def signed(value: int, width: int) -> int:
    """The signed integer with the same lowest bits."""
    half = 1 << (width - 1)
    return (value + half) % (2 * half) - half


class Block:
    """Lines of text that define values."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers, self.lines = numbers, list[str]()

    def fresh(self) -> str:
        return f"%v{next(self.numbers)}"

    def emit(self, text: str) -> str:
        self.lines += f"{(name := self.fresh())} = {text}".split("\n")
        return name

    def literal(self, value: Array) -> str:
        """Floats are written as their bits, which no parser can round."""
        type, size = element_type(value.dtype), value.itemsize
        if is_integer(value.dtype):
            return self.emit(f"arith.constant {int(value.astype(f'i{size}'))} : {type}")
        return self.emit(f"arith.constant 0x{int(value.view(f'u{size}')):X} : {type} // {value!s}")


Integer: TypeAlias = "Int | int"


@dataclass(frozen=True)
class Int:
    """An exact integer. Its range decides the width of each op, so that none can overflow."""

    block: Block
    low: int
    high: int
    name: str = ""
    """A constant has none."""
    width: int = 0

    @property
    def bits(self) -> int:
        """How many it needs, with the sign."""
        return max(self.high, ~self.low).bit_length() + 1

    def at(self, width: int) -> str:
        """The value's name at another width. Too narrow a one wraps."""
        if not self.name:
            return self.block.emit(f"arith.constant {signed(self.low, width)} : i{width}")
        if width == self.width:
            return self.name
        op = "trunci" if width < self.width else "extsi" if self.low < 0 else "extui"
        return self.block.emit(f"arith.{op} {self.name} : i{self.width} to i{width}")

    def lift(self, other: Integer) -> "Int":
        return other if isinstance(other, Int) else Int(self.block, other, other)

    def _apply(self, op: str, other: "Int", low: int, high: int, bits: int = 0) -> "Int":
        if low == high:
            return self.lift(low)
        bits = max(bits, 32, self.bits, other.bits, Int(self.block, low, high).bits)
        width = 1 << (bits - 1).bit_length()
        name = self.block.emit(f"arith.{op} {self.at(width)}, {other.at(width)} : i{width}")
        return Int(self.block, low, high, name, width)

    def _monotone(
        self, op: str, other: Integer, function: Callable[[int, int], int], neutral: int | None
    ) -> "Int":
        """An op whose extremes lie at those of its operands."""
        other = self.lift(other)
        if other.low == other.high == neutral:
            return self
        ends = [function(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        shifted = other.high + 1 if op in ("shli", "shrsi") else 0
        return self._apply(op, other, min(ends), max(ends), shifted)

    def __add__(self, other: Integer) -> "Int":
        return self._monotone("addi", other, int.__add__, 0)

    def __sub__(self, other: Integer) -> "Int":
        return self._monotone("subi", other, int.__sub__, 0)

    def __mul__(self, other: Integer) -> "Int":
        return self._monotone("muli", other, int.__mul__, 1)

    def __lshift__(self, other: Integer) -> "Int":
        return self._monotone("shli", other, int.__lshift__, 0)

    def __rshift__(self, other: Integer) -> "Int":
        return self._monotone("shrsi", other, int.__rshift__, 0)

    def __and__(self, mask: Integer) -> "Int":
        """The mask is not negative."""
        return self._apply("andi", self.lift(mask), 0, self.lift(mask).high)

    def divide(self, divisor: "Int") -> tuple["Int", "Int"]:
        """The quotient by a positive divisor, rounded toward zero, and the remainder."""
        if self.bits > 64:  # It would be a call into a library that IREE lacks.
            raise Error("it needs a division of more than 64 bits")
        quotient = self._monotone("divsi", divisor, lambda a, b: a // b if a > 0 else -(-a // b), 1)
        if quotient.low == quotient.high:
            return quotient, self - quotient * divisor
        return quotient, self._apply("remsi", divisor, 1 - divisor.high, divisor.high - 1)

    def at_least(self, low: Integer) -> "Int":
        return self if self.low >= self.lift(low).high else self._monotone("maxsi", low, max, None)

    def at_most(self, high: Integer) -> "Int":
        return (
            self if self.high <= self.lift(high).low else self._monotone("minsi", high, min, None)
        )

    def clamp(self, low: Integer, high: Integer) -> "Int":
        return self.at_least(low).at_most(high)

    def wrapped(self, bits: int) -> "Int":
        if self.bits <= bits:
            return self
        half = 1 << (bits - 1)
        return Int(self.block, -half, half - 1, self.at(bits), bits)

    def real(self, dtype: DTypeLike) -> "Float":
        dtype, value = np.dtype(dtype), self.wrapped(64)
        width = 32 if value.bits <= 32 else 64
        text = f"arith.sitofp {value.at(width)} : i{width} to {element_type(dtype)}"
        return Float(self.block, self.block.emit(text), dtype)


FloatLike: TypeAlias = "Float | float"


@dataclass(frozen=True)
class Float:
    """A float. Each op rounds on its own."""

    block: Block
    name: str
    dtype: DType

    @property
    def type(self) -> str:
        return element_type(self.dtype)

    def _name_of(self, value: FloatLike) -> str:
        if isinstance(value, Float):
            return value.name
        return self.block.literal(np.array(value, self.dtype))

    def _define(self, text: str) -> "Float":
        return Float(self.block, self.block.emit(text), self.dtype)

    def apply(self, op: str, *others: FloatLike) -> "Float":
        return self._define(f"{op} {', '.join(map(self._name_of, (self, *others)))} : {self.type}")

    def __add__(self, other: FloatLike) -> "Float":
        return self.apply("arith.addf", other)

    def __sub__(self, other: FloatLike) -> "Float":
        return self.apply("arith.subf", other)

    def __mul__(self, other: FloatLike) -> "Float":
        # IREE would fuse a plain product with a sum that follows, so it gives only the sign of 0.
        return self.fma(other, 0).apply("math.copysign", self.apply("arith.mulf", other))

    def __truediv__(self, other: FloatLike) -> "Float":
        return self.apply("arith.divf", other)

    def fma(self, factor: FloatLike, addend: FloatLike) -> "Float":
        return self.apply("math.fma", factor, addend)

    def at_least(self, low: FloatLike) -> "Float":
        return self.apply("arith.maximumf", low)

    def at_most(self, high: FloatLike) -> "Float":
        return self.apply("arith.minimumf", high)

    def choose(
        self, predicate: str, other: FloatLike, then: FloatLike, otherwise: FloatLike
    ) -> "Float":
        """`then` where `arith.cmpf` holds of this value and `other`."""
        test = self.apply(f"arith.cmpf {predicate},", other).name
        choices = f"{self._name_of(then)}, {self._name_of(otherwise)}"
        return self._define(f"arith.select {test}, {choices} : {self.type}")

    def real(self, dtype: DTypeLike) -> "Float":
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        op = "extf" if dtype.itemsize > self.dtype.itemsize else "truncf"
        text = f"arith.{op} {self.name} : {self.type} to {element_type(dtype)}"
        return Float(self.block, self.block.emit(text), dtype)

    def whole(self, limit: int) -> Int:
        """A whole number clamped to a power of two on either side. NaN is the lowest."""
        value = self.choose("ogt", -limit, self, -limit)
        value = value.choose("olt", limit, value, limit)
        width = 32 if limit < 2**31 else 64
        name = self.block.emit(f"arith.fptosi {value.name} : {self.type} to i{width}")
        return Int(self.block, -limit, limit, name, width)

    def add_once(self, other: "Float") -> "Float":
        """The sum with a float64, rounded once to float32, as `numerics.rounding.add_once`."""
        a, emit = self.real(np.float64), self.block.emit
        part = (total := a + other) - a
        error = (a - (total - part)) + (other - part)
        outward = total.choose("olt", 0, error * -1, error)
        step = outward.choose("ogt", 0, 1, outward.choose("olt", 0, -1, 0)).whole(1)
        name = emit(f"arith.bitcast {total.name} : f64 to i64")
        bits = Int(self.block, -(2**63), 2**63 - 1, name, 64)
        odd = emit(f"arith.addi {name}, {(step - step * (bits & 1)).at(64)} : i64")
        return total._define(f"arith.bitcast {odd} : i64 to f64").real(np.float32)
