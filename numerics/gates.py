"""The sigmoid and tanh of an integer LSTM, for every int16 code. Results have 15 fraction bits.

LiteRT computes gemmlowp's series in 16-bit fixed point. tflite-micro interpolates in a table.
"""

from functools import cache

import numpy as np

from . import fixed_functions
from .arrays import Array
from .rounding import shift_right

LARGEST_ERROR = {"tflite": 12.1, "tflite-micro": 2.5}
"""In steps of the result, for any code on any grid."""


def _down(x: Array, bits: int) -> Array:
    return shift_right(x, np.array(bits), "half_up")


def _by_series(x: Array, function: str, fraction_bits: int) -> Array:
    compute = fixed_functions.tanh if function == "tanh" else fixed_functions.logistic
    return compute(x, 15 - fraction_bits, bits=15)


def _knots() -> Array:
    """`sigmoid(i / 24)` with 16 fraction bits, each raised by half of the next chord's sag."""
    curve = 2**16 / (1 + np.exp(-np.arange(511) / 48))
    starts, middles, ends = curve[:-2:2], curve[1::2], curve[2::2]
    return np.append(np.rint(starts + (middles - (starts + ends) / 2) / 2), 2**16 - 1).astype(int)


def _by_knots(x: Array, function: str, fraction_bits: int) -> Array:
    return interpolated(_down(3 * x << 12, fraction_bits), function)


def interpolated(x: Array, function: str) -> Array:
    """`x` counts in steps of 1 / (3 * 4096)."""
    bits = 8 if function == "tanh" else 9  # tanh(x) = 2 * sigmoid(2 * x) - 1
    size: Array = np.abs(x)
    knots, index = _knots(), np.minimum(size >> bits, 254)
    line = (knots[index] << bits) + size % 2**bits * np.diff(knots)[index]
    is_beyond = size >> bits > 254
    if function == "tanh":
        return np.sign(x) * _down(np.where(is_beyond, 2**16 - 1 << 8, line) - 2**23, 8)
    upper = _down(np.where(is_beyond, 2**15 - 1 << 10, line), 10)
    return np.where(x >= 0, upper, 2**15 - upper)


@cache
def table(runtime: str, function: str, fraction_bits: int) -> Array:
    compute = _by_series if runtime == "tflite" else _by_knots
    return compute(np.arange(-(2**15), 2**15), function, fraction_bits).astype(np.int16)
