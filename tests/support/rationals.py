"""Rounding and saturation of exact rationals, from their definitions."""

import math
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)
NEAREST = {
    "half_even": round,
    "half_up": lambda value: math.floor(value + HALF),
    "half_away": lambda value: math.floor(abs(value) + HALF) * (-1 if value < 0 else 1),
}
ROUNDED = NEAREST | {"floor": math.floor, "truncate": math.trunc}


def nearest(values, rounding):
    return np.asarray(np.frompyfunc(ROUNDED[rounding], 1, 1)(values), object)
