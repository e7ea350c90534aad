"""Exp, logistic and tanh as gemmlowp computes them, and LiteRT's interpolated tables.

Values are int32 numbers held in int64. `Qn` has `n` integer bits and `31 - n` fractional ones.
With `bits` = 15 they are int16 numbers.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from .arrays import Array
from .rounding import round_float, shift_right

ONE = 2**31 - 1
NEWTON_START = round(48 / 17 * 2**29), round(-32 / 17 * 2**29)
"""In Q2, the line that best fits `1 / d` for `d` in 1/2..1."""
NEWTON_STEPS = 3


def mul_high(a: Array | int, b: Array | int, shift: int = 31) -> Array:
    return shift_right(np.asarray(a, np.int64) * b, np.array(shift), "half_up")


def halved(values: Array, times: int) -> Array:
    return shift_right(values, np.array(times), "half_away")


def exp_of_negative(x: Array, integer_bits: int, bits: int = 31) -> Array:
    """In Q0. A series about -1/8 covers the last quarter, and each higher bit is a factor."""
    times, one = partial(mul_high, shift=bits), 2**bits
    quarter = 1 << bits - 2 - integer_bits
    part = (x & quarter - 1) - quarter
    t = (part << integer_bits) + one // 8
    square = times(t, t)
    higher = halved(times(square, square), 2) + times(square, t)
    series = t + halved(times(higher, round(one / 3)) + square, 1)
    centre = round(one * math.exp(-1 / 8))
    result = np.minimum(centre + times(centre, series), one - 1)
    for bit in range(integer_bits + 2):
        factor = round(one * math.exp(-(2.0**bit) / 4))
        result = np.where((part - x) & quarter << bit, times(result, factor), result)
    return np.where(x == 0, one - 1, result)


def _two_over_one_plus(x: Array, bits: int) -> Array:
    """From Q0 to Q2."""
    times, half = partial(mul_high, shift=bits), (x + 2**bits) >> 1
    start = halved(np.array(NEWTON_START), 31 - bits)
    estimate = start[0] + times(half, start[1])
    for _ in range(NEWTON_STEPS):
        estimate = estimate + 4 * times(estimate, 2 ** (bits - 2) - times(half, estimate))
    return estimate


def logistic(x: Array, integer_bits: int = 4, bits: int = 31) -> Array:
    """To Q0."""
    estimate = _two_over_one_plus(exp_of_negative(-np.abs(x), integer_bits, bits), bits)
    upper = np.minimum(2 * estimate, 2**bits - 1)
    return np.where(x == 0, 2 ** (bits - 1), np.where(x > 0, upper, 2**bits - 1 - upper))


def tanh(x: Array, integer_bits: int = 4, bits: int = 31) -> Array:
    """To Q0."""
    estimate = _two_over_one_plus(exp_of_negative(-np.abs(x), integer_bits + 1, bits), bits)
    return np.sign(x) * np.minimum(4 * estimate - 2**bits, 2**bits - 1)


def knots(function: Callable[[Array], Array], low: float, high: float, dtype: DTypeLike) -> Array:
    """513 int16 samples in steps of 2^-15, each moved to halve the error at the next midpoint."""
    step = (high - low) / 512
    points = low + np.arange(513, dtype=dtype) * step

    def away(values: Array) -> Array:
        return round_float(values, "half_away")

    values, middles = (function(x) * 32768 for x in (points, points[:-1] + step / 2))
    samples = away(values)
    samples[:-1] -= away((away((values[1:] + samples[:-1]) / 2) - away(middles)) / 2)
    return np.clip(samples, -32768, 32767).astype(np.int64)


def between_knots(table: Array, x: Array) -> Array:
    """The line through the two `knots` around each int16 code."""
    index = 256 + (x >> 7)
    return table[index] + mul_high(table[index + 1] - table[index], x & 127, 7)
