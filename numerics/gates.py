"""The sigmoid and tanh of an integer LSTM, for every int16 code. Results have 15 fraction bits.

LiteRT computes gemmlowp's series in 16-bit fixed point. tflite-micro interpolates in a table.
"""

import math
from functools import cache

import numpy as np

from .arrays import Array
from .rounding import Rounding, shift_right

LARGEST_ERROR = {"tflite": 12.1, "tflite-micro": 2.5}
"""In steps of the result, for any code on any grid."""

_ONE = 2**15 - 1


def _shifted(x: Array, bits: int) -> Array:
    """`x * 2^bits`, rounded or saturated."""
    return np.clip(x << bits, -_ONE - 1, _ONE) if bits >= 0 else _down(x, -bits, "half_away")


def _down(x: Array, bits: int, rounding: Rounding = "half_up") -> Array:
    return shift_right(x, np.array(bits), rounding)


def _times(a: Array, b: Array | int) -> Array:
    return _down(a * b, 15)


def _exp(x: Array, fraction_bits: int) -> Array:
    """Of `x <= 0`: a series around -1/8 for the last quarter, and a factor for each other bit."""
    quarter = 1 << fraction_bits - 2
    part = x % quarter - quarter
    t = _shifted(part, 15 - fraction_bits) + 2**12
    square = _times(t, t)
    higher = _shifted(_times(square, square), -2) + _times(square, t)
    series = t + _shifted(_times(higher, round(2**15 / 3)) + square, -1)
    centre = round(2**15 * math.exp(-1 / 8))
    result = np.minimum(centre + _times(series, centre), _ONE)
    for power in range(-2, min(15 - fraction_bits, 5)):
        is_set = (part - x) >> fraction_bits + power & 1
        result = np.where(is_set, _times(result, round(2**15 * math.exp(-(2**power)))), result)
    return np.where(x < -32 << fraction_bits, 0, result)


def _two_over_one_plus(x: Array) -> Array:
    """With 13 fraction bits, by three steps of Newton's method."""
    half = _shifted(x + _ONE, -1)
    guess = round(2**13 * 48 / 17) + _times(half, round(2**13 * -32 / 17))
    for _ in range(3):
        guess = guess + _shifted(_times(guess, 2**13 - _times(half, guess)), 2)
    return guess


def _by_series(x: Array, function: str, fraction_bits: int) -> Array:
    if function == "tanh":
        return np.sign(x) * _shifted(
            _two_over_one_plus(_exp(-abs(x), fraction_bits - 1)) - 2**13, 2
        )
    upper = _shifted(_two_over_one_plus(_exp(-abs(x), fraction_bits)), 1)
    return np.select([x > 0, x < 0], [upper, _ONE - upper], 2**14)


def _knots() -> Array:
    """`sigmoid(i / 24)` with 16 fraction bits, each raised by half of the next chord's sag."""
    curve = 2**16 / (1 + np.exp(-np.arange(511) / 48))
    starts, middles, ends = curve[:-2:2], curve[1::2], curve[2::2]
    return np.append(np.rint(starts + (middles - (starts + ends) / 2) / 2), 2**16 - 1).astype(int)


def _by_knots(x: Array, function: str, fraction_bits: int) -> Array:
    x = _down(3 * x << 12, fraction_bits)
    bits = 8 if function == "tanh" else 9  # tanh(x) = 2 * sigmoid(2 * x) - 1
    knots, index = _knots(), np.minimum(abs(x) >> bits, 254)
    line = (knots[index] << bits) + abs(x) % 2**bits * np.diff(knots)[index]
    is_beyond = abs(x) >> bits > 254
    if function == "tanh":
        return np.sign(x) * _down(np.where(is_beyond, 2**16 - 1 << 8, line) - 2**23, 8)
    upper = _down(np.where(is_beyond, _ONE << 10, line), 10)
    return np.where(x >= 0, upper, 2**15 - upper)


@cache
def table(runtime: str, function: str, fraction_bits: int) -> Array:
    compute = _by_series if runtime == "tflite" else _by_knots
    return compute(np.arange(-(2**15), 2**15), function, fraction_bits).astype(np.int16)
