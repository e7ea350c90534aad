"""Targets that a user defines, in Python and in TOML."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
from backends.cases import Maker, run_lowered

import qopt

CHOICES = {"multiplier_bits": 8, "accumulator_bits": 16}
TOML = 'base = "tosa"\nmultiplier_bits = 8\naccumulator_bits = 16\n'


@pytest.mark.parametrize("in_file", [False, True])
def test_narrow_multiplier_and_accumulator(tmp_path, in_file):
    (path := tmp_path / "npu.toml").write_text(TOML)
    case = Maker(2, np.int8).matmul(per_channel=False, loud=True)
    sums = (case.x.values.astype(int) - case.x.zero_point) @ case.w.values.T + case.bias
    wrapped = sums.astype(np.int16)
    assert (wrapped != sums).any()
    fraction, exponent = np.frexp(float(case.x.scale) * float(case.w.scale) / float(case.y.scale))
    multiplier = round(fraction * 256) * Fraction(2) ** int(exponent - 8)
    steps = [floor(int(total) * multiplier + Fraction(1, 2)) for total in wrapped.flat]
    y, _ = run_lowered(case, str(path) if in_file else qopt.Target.like("tosa", **CHOICES))
    np.testing.assert_array_equal(y.flat, np.clip(np.add(steps, case.y.zero_point), -128, 127))
