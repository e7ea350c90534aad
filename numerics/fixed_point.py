"""Real multipliers as integers and shifts, for the `integer` target.

docs/bounds.md derives `ROUNDOFF` and `ABSOLUTE_ERROR` from the widths chosen here.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Array
from .rounding import round_float

ROUNDOFF = 2.0**-31
ABSOLUTE_ERROR = 2.0**-23

_MULTIPLIER_BITS = 31
_SUM_SHIFT = 40
_SATURATED = 2.0**18
"""So many steps from the zero point, every code of up to 16 bits has saturated."""


class Rescale(NamedTuple):
    """`(x * multiplier + offset) / 2^shift`."""

    multiplier: Array
    offset: Array
    shift: Array


def _exponent(values: Array) -> Array:
    """The `e` with `2^(e-1) <= abs(value) < 2^e`; very small for 0."""
    return np.where(values == 0, -2000, np.frexp(values)[1])


def _round_to_odd(values: Array) -> Array:
    """Keeps whether the value was whole, so that a later, coarser rounding is still right."""
    floor = np.floor(values)
    return floor.astype(np.int64) | (floor != values)


def rescale(multiplier: Array, offset: Array, largest_x: int) -> Rescale:
    """`x * multiplier + offset` in fixed point, for a result that saturates at 16 bits or fewer.

    `offset` is at most half of `multiplier`, or else more than twice `largest_x * multiplier`.
    """
    multiplier, offset = np.broadcast_arrays(multiplier, offset)
    # Both caps only change values that saturate anyway, and they leave a shift of at least 11.
    drowned = np.abs(offset) > 2 * np.maximum(np.abs(multiplier), _SATURATED)
    multiplier = np.where(drowned, 0, np.clip(multiplier, -2 * _SATURATED, 2 * _SATURATED))
    offset = np.clip(offset, -_SATURATED, _SATURATED)
    shift = np.minimum(_MULTIPLIER_BITS - _exponent(multiplier), 61 - _exponent(offset))
    # With more, even the largest `x` would not reach the last bit of `ABSOLUTE_ERROR`.
    shift = np.minimum(shift, max(61, largest_x.bit_length() + 24))
    whole = np.minimum(np.rint(np.ldexp(multiplier, shift)), 2**_MULTIPLIER_BITS - 1)
    return Rescale(
        np.asarray(whole, np.int32),
        np.asarray(_round_to_odd(np.ldexp(offset, shift))),
        np.asarray(shift, np.int32),
    )


def mean_multiplier(multiplier: Array) -> tuple[Array, Array]:
    """A multiplier of a mean as `(multiplier, shift)`. Above 2^60 any mean but 0 saturates."""
    multiplier = np.clip(multiplier, -(2.0**60), 2.0**60)
    shift = np.clip(_MULTIPLIER_BITS - _exponent(multiplier), 0, _SUM_SHIFT)
    return np.asarray(np.rint(np.ldexp(multiplier, shift)), np.int64), np.asarray(shift, np.int32)


def weighted_sum(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Two multipliers of codes as integers with one shift: `(a, b, shift)`."""
    # Beyond this ratio the larger term, unless it is 0, saturates whatever the smaller one is.
    cap = 2 * _SATURATED * np.maximum(np.minimum(np.abs(a), np.abs(b)), 1)
    a, b = np.clip(a, -cap, cap), np.clip(b, -cap, cap)
    shift = np.minimum(_SUM_SHIFT, 62 - _exponent(np.maximum(np.abs(a), np.abs(b))))
    a, b = (np.rint(np.ldexp(multiplier, shift)).astype(np.int64) for multiplier in (a, b))
    # Common factors of two only make the numbers harder to read.
    shift = np.maximum(shift, 0)
    bits: Array = a | b
    spare = np.minimum(np.bitwise_count((bits & -bits) - 1), shift)
    return np.asarray(a >> spare), np.asarray(b >> spare), np.asarray(shift - spare, np.int32)


def split_multiplier(multiplier: Array, bits: int) -> tuple[Array, Array]:
    """`(whole, shift)` as TFLite splits it: ties away, and flushed to 0 below 2^-32."""
    fraction, exponent = np.frexp(multiplier)
    whole = round_float(np.asarray(np.ldexp(fraction, bits)), "half_away")
    carried = np.abs(whole) == 2**bits
    whole, exponent = np.where(carried, whole / 2, whole), exponent + carried
    kept = exponent >= -31
    return np.asarray(whole * kept, np.int32), np.asarray(bits - exponent * kept, np.int32)


def short_multiplier(multiplier: Array) -> tuple[Array, Array]:
    """`(whole, shift)` with 15 bits, which TFLite rounds from the 31."""
    whole, shift = split_multiplier(multiplier.astype(np.float64), 31)
    short = np.minimum(whole.astype(np.int64) + 2**15 >> 16, 2**15 - 1)
    return np.asarray(short, np.int32), np.asarray(shift - 16)


def common_shift(multipliers: Array) -> tuple[Array, int]:
    """Multipliers of at most 256 as integers, with the least shift that loses nothing more."""
    whole = np.rint(np.ldexp(multipliers, _SUM_SHIFT + 8)).astype(np.int64)
    bits = int(np.bitwise_or.reduce(whole, axis=None)) | 1 << _SUM_SHIFT + 8
    spare = (bits & -bits).bit_length() - 1
    return whole >> spare, _SUM_SHIFT + 8 - spare
