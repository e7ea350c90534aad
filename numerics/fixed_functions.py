"""Exp, logistic and tanh as gemmlowp computes them, and LiteRT's interpolated tables.

Values are int32 numbers held in int64. `Qn` has `n` integer bits and `31 - n` fractional ones.
"""

import math
from collections.abc import Callable

import numpy as np

from .arrays import Array
from .rounding import round_float, shift_right

ONE = 2**31 - 1
NEWTON_START = round(48 / 17 * 2**29), round(-32 / 17 * 2**29)
"""In Q2, the line that best fits `1 / d` for `d` in 1/2..1."""
NEWTON_STEPS = 3


def _q0(value: float) -> int:
    return round(value * 2**31)


def mul_high(a: Array | int, b: Array | int, shift: int = 31) -> Array:
    return shift_right(np.asarray(a, np.int64) * b, np.array(shift), "half_up")


def halved(values: Array, times: int) -> Array:
    return shift_right(values, np.array(times), "half_away")


def exp_of_negative(x: Array, integer_bits: int) -> Array:
    """In Q0. A series about -1/8 covers the last quarter, and each higher bit is a factor."""
    quarter = 1 << 29 - integer_bits
    part = (x & quarter - 1) - quarter
    t = (part << integer_bits) + _q0(1 / 8)
    square = mul_high(t, t)
    higher = halved(mul_high(square, square), 2) + mul_high(square, t)
    series = t + halved(mul_high(higher, _q0(1 / 3)) + square, 1)
    result = _q0(math.exp(-1 / 8)) + mul_high(_q0(math.exp(-1 / 8)), series)
    for bit in range(integer_bits + 2):
        factor = _q0(math.exp(-(2.0**bit) / 4))
        result = np.where((part - x) & quarter << bit, mul_high(result, factor), result)
    return np.where(x == 0, ONE, result)


def _two_over_one_plus(x: Array) -> Array:
    """From Q0 to Q2."""
    half = (x + 2**31) >> 1
    estimate = NEWTON_START[0] + mul_high(half, NEWTON_START[1])
    for _ in range(NEWTON_STEPS):
        estimate = estimate + 4 * mul_high(estimate, 2**29 - mul_high(half, estimate))
    return estimate


def logistic(x: Array) -> Array:
    """From Q4 to Q0."""
    upper = np.minimum(2 * _two_over_one_plus(exp_of_negative(-np.abs(x), 4)), ONE)
    return np.where(x == 0, 2**30, np.where(x > 0, upper, ONE - upper))


def tanh(x: Array) -> Array:
    """From Q4 to Q0."""
    estimate = _two_over_one_plus(exp_of_negative(-np.abs(x), 5))
    return np.sign(x) * np.minimum(4 * (estimate - 2**29), ONE)


def knots(function: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """513 int16 samples in steps of 2^-15, each moved to halve the error at the next midpoint."""
    step = (high - low) / 512
    points = low + np.arange(513).astype(step.dtype) * step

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
