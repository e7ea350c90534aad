"""Exact weighted sums of any width, by long multiplication in int32."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .....errors import Error
from .....numerics.arrays import Array
from .....numerics.rounding import DIRECTED, Rounding
from ..tensors import Tensor, TensorLike
from .graph import INT32, Graph, fits
from .integers import TOO_WIDE, Int

_DIGIT = 14
"""Bits. Seven products of two digits, and a carry, fit in int32."""
_MASK = (1 << _DIGIT) - 1


def big(values: Any) -> Array:
    """Python's integers, with at least one axis so that NumPy keeps them."""
    return np.atleast_1d(values).astype(object)


def _small(values: Array) -> Array:
    return values.astype(np.int64)


class Sum(NamedTuple):
    """`constant + sum(x * factor)`, with factors that are `big`."""

    terms: list[tuple[Int, Array]]
    constant: Array

    @staticmethod
    def of(graph: Graph, x: TensorLike, zero_point: Array) -> "Sum":
        if isinstance(x, Unsummed):
            return x.parts.plus(-big(zero_point))
        if x.dtype.itemsize < 4:
            return Sum([(Int.of(graph, x, zero_point), big(1))], big(0))
        return Sum([(Int.of(graph, x), big(1))], -big(zero_point))

    def times(self, factor: Any) -> "Sum":
        return Sum([(x, f * big(factor)) for x, f in self.terms], self.constant * big(factor))

    def plus(self, other: "Sum | Array") -> "Sum":
        if isinstance(other, Sum):
            return Sum(self.terms + other.terms, self.constant + other.constant)
        return Sum(self.terms, self.constant + big(other))

    def ends(self) -> tuple[Array, Array]:
        low = high = self.constant
        for x, factor in self.terms:
            first, last = (factor * end for end in x.limits)
            low, high = low + np.minimum(first, last), high + np.maximum(first, last)
        return low, high

    @property
    def limits(self) -> tuple[int, int]:
        low, high = self.ends()
        return low.min(), high.max()

    def narrow(self) -> Int | None:
        """The sum, if no step to it can overflow."""
        steps = [Sum([term], big(0)) for term in self.terms]
        spans = [step.limits for step in (*steps, Sum([], self.constant))]
        bounds = sum(min(low, 0) for low, _ in spans), sum(max(high, 0) for _, high in spans)
        if not fits(bounds) or not all(fits((f.min(), f.max())) for _, f in self.terms):
            return None
        first, *others = (x * _small(factor) for x, factor in self.terms)
        return sum(others, first) + _small(self.constant)


@dataclass(frozen=True, kw_only=True)
class Unsummed(Tensor):
    """An accumulator too wide for int32. It has no name, and only a rescale can read it."""

    parts: Sum


def _digits(x: Int) -> list[Int]:
    """From the lowest. The last has the sign."""
    if fits(x.limits, (-_MASK - 1, _MASK)):
        return [x]
    return [x & _MASK, *_digits(x >> _DIGIT)]


def _constant_digits(values: Array) -> list[Array]:
    if fits((values.min(), values.max()), (-_MASK - 1, _MASK)):
        return [_small(values)]
    return [_small(values & _MASK), *_constant_digits(values >> _DIGIT)]


def floor_shift(total: Sum, shift: Array, saturates: bool) -> Int:
    """`total >> shift`. Unless it may saturate, it must fit int32."""
    if (narrow := total.narrow()) is not None:
        return narrow >> _small(np.minimum(shift, 31))
    least, most = (end >> shift for end in total.ends())
    limits = least.min(), most.max()
    if not fits(limits) and not saturates:
        raise Error(TOO_WIDE)
    # With the same whole number of digits to drop everywhere, the shift is a choice of digits.
    dropped = -(-shift.max() // _DIGIT)
    total, zero = total.times(1 << (dropped * _DIGIT - shift)), total.terms[0][0].lift(0)
    columns: dict[int, Int] = {}
    for x, factor in total.terms:
        for i, digit in enumerate(_digits(x)):
            for j, weight in enumerate(_constant_digits(factor)):
                if weight.any() or not j:
                    columns[i + j] = columns.get(i + j, zero) + digit * weight
    for place, weight in enumerate(_constant_digits(total.constant)):
        columns[place] = columns.get(place, zero) + weight
    result, kept = columns[0], list[Int]()
    for place in range(1, max(*columns, dropped) + 1):
        if place > dropped:
            kept.append(result & _MASK)
        result = (result >> _DIGIT) + columns.get(place, zero)
    for index, digit in reversed(list(enumerate(kept))):
        low, high = (end >> _DIGIT * (index + 1) for end in (limits if fits(limits) else INT32))
        if fits(limits):
            result = result.within(low, high)
        elif index:
            result = result.clamp(low - 1, high + 1)
        else:  # Where the upper digits saturate, so does the last.
            outer, result = result.clamp(low - 1, high + 1), result.clamp(low, high)
            excess = (outer - result).within(-1, 1)
            digit = (digit + excess * _MASK).clamp(0, _MASK)
        result = result * (_MASK + 1) + digit
    return result.within(*limits) if fits(limits) else result


def round_shift(
    total: Sum, shift: Array, rounding: Rounding, saturates: bool, slack: int = 0
) -> Int:
    """As `floor_shift`, but rounded. A total within `slack` of a step counts as on it."""
    if rounding in DIRECTED:
        down = floor_shift(total.plus(big(slack)), shift, saturates)
        if rounding == "floor":
            return down
        up = floor_shift(total.plus((1 << shift) - 1 - slack), shift, saturates)
        return down.at_least(up.at_most(0))
    half = (1 << shift) >> 1
    up = floor_shift(total.plus(half + slack), shift, saturates)
    if rounding == "half_up" or not shift.any():
        return up
    down = floor_shift(total.plus(half - slack - np.minimum(shift, 1)), shift, saturates)
    is_tie = up.apply("sub", down, [0, 1])
    goes_up = up.clamp(0, 1) if rounding == "half_away" else down & 1
    return down.apply("add", is_tie * goes_up, [*down.limits, *up.limits])
