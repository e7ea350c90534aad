"""Functions that NumPy lacks, in float64."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from .arrays import Array

_LIMIT, _STEPS = 28, 512
"""The tables reach to where erfc underflows, with this many points in each unit."""
_CACHED_ELEMENTS = 2**14


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def erf(x: Array) -> Array:
    return _from_nearest_point(x, _taylor_table(math.erf, 1))


def erfc(x: Array) -> Array:
    """`1 - erf(x)`, without its cancellation."""
    return _from_nearest_point(x, _taylor_table(math.erfc, -1))


@cache
def _taylor_table(function: Callable[[float], float], sign: int) -> list[Array]:
    """Coefficients of degree 4 to 0 at each point, for a function whose slope is `sign * erf'`."""
    x = np.arange(-_LIMIT * _STEPS, _LIMIT * _STEPS + 1) / _STEPS
    slope = sign * 2 / math.sqrt(math.pi) * np.exp(-x * x)
    factors = (x * (3 - 2 * x * x) / 6, (2 * x * x - 1) / 3, -x, 1)
    return [*(slope * factor for factor in factors), np.array(list(map(function, x.tolist())))]


def _from_nearest_point(x: Array, table: list[Array]) -> Array:
    flat = np.clip(x.reshape(-1), -_LIMIT, _LIMIT, dtype=np.float64)
    for start in range(0, flat.size, _CACHED_ELEMENTS):
        piece = flat[start : start + _CACHED_ELEMENTS]
        nearest = np.rint(piece * _STEPS)
        offset, index = piece - nearest / _STEPS, nearest.astype(np.intp) + _LIMIT * _STEPS
        total = table[0].take(index, mode="clip")  # NaN has no index, but spreads from `offset`.
        for coefficients in table[1:]:
            total *= offset
            total += coefficients.take(index, mode="clip")
        piece[:] = total
    return flat.reshape(x.shape)
