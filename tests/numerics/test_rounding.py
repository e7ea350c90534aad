from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qopt.numerics.rounding import ROUNDINGS, divide, round_float, saturate, shift_right
from support.rationals import NEAREST, ROUNDED

each_rounding = pytest.mark.parametrize("rounding", ROUNDINGS)
nudges = st.integers(-1, 1)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("half_even", [-2, -2, 0, 0, 2, 2]),
        ("half_away", [-3, -2, -1, 1, 2, 3]),
        ("half_up", [-2, -1, 0, 1, 2, 3]),
    ],
)
def test_ties(rounding, expected):
    halves = np.array([-5, -3, -1, 1, 3, 5])
    assert round_float(halves / 2, rounding).tolist() == expected
    assert shift_right(halves, np.array(1), rounding).tolist() == expected
    assert divide(halves * 3, np.array(6), rounding).tolist() == expected


@pytest.mark.parametrize("rounding", NEAREST)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_round_float_at_and_beside_ties(rounding, dtype):
    # Just below 0.5, and where floats are a whole step apart, `floor(x + 0.5)` goes wrong.
    whole = 2.0 ** np.arange(np.finfo(dtype).nmant + 3)
    centres = np.concatenate([whole - 0.5, whole + 0.5, whole + 1]).astype(dtype)
    values = np.concatenate([centres, *(np.nextafter(centres, dtype(to)) for to in (0, np.inf))])
    values = np.concatenate([values, -values])
    got = round_float(values, rounding)
    assert got.dtype == dtype
    assert got.tolist() == [NEAREST[rounding](Fraction(value)) for value in values.tolist()]


@each_rounding
@pytest.mark.parametrize(("dtype", "bits"), [(np.int32, 30), (np.int64, 62), (object, 150)])
@given(data=st.data(), nudge=nudges)
def test_shift_right(rounding, dtype, bits, data, nudge):
    shift = data.draw(st.integers(0, bits))
    value = data.draw(st.integers(-(2**bits) + 2, 2**bits - 2))
    values = [value, (value >> shift << shift) + (1 << shift) // 2 + nudge]
    got = shift_right(np.array(values, dtype), np.array([shift], dtype), rounding)
    assert got.tolist() == [ROUNDED[rounding](Fraction(v, 2**shift)) for v in values]


@each_rounding
@given(st.integers(-(2**30), 2**30), st.integers(1, 2**28), nudges)
def test_divide(rounding, quotient, denominator, nudge):
    values = [quotient, quotient * denominator + denominator // 2 + nudge]
    got = divide(np.array(values), np.array(denominator), rounding)
    assert got.tolist() == [ROUNDED[rounding](Fraction(v, denominator)) for v in values]


@pytest.mark.parametrize("source", [np.float16, np.float32, np.float64, np.int64, object])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32])
def test_saturate_clamps_before_it_casts(source, dtype):
    limits = np.iinfo(dtype)
    huge = {np.int64: 2**63 - 1, object: 2**100}.get(source, np.inf)
    got = saturate(np.array([-huge, 0, 100, huge], source), dtype)
    assert got.dtype == dtype
    assert got.tolist() == [limits.min, 0, 100, limits.max]


def test_saturate_takes_bounds_by_channel_and_sends_nan_to_the_lower():
    got = saturate(np.array([[np.nan, 9], [-9, 2]]), np.int8, np.array([-1, 3]), 5)
    assert got.tolist() == [[-1, 5], [-1, 3]]
