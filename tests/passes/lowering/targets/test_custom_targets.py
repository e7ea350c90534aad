"""Targets that a user defines, in Python and in TOML."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest

import qopt
from qopt.checks.lint import lint
from qopt.numerics.targets import TARGETS, find_target
from support.backends.cases import Maker, run_lowered
from support.paths import EXAMPLES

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


@pytest.mark.parametrize("base", TARGETS)
def test_a_name_changes_no_finding(base):
    module = qopt.load(EXAMPLES / "multiplier.mlir")
    found = [str(lint(module, x)) for x in (base, qopt.Target.like(base, name="npu"))]
    assert found[1].replace("npu", base) == found[0]
    assert ("QNNPACK" in found[1]) == (base in ("integer", "qnnpack"))


@pytest.mark.parametrize("base", TARGETS)
@pytest.mark.parametrize("version", ["", "version = 2"])
def test_a_file_with_only_a_base_is_that_target(tmp_path, base, version):
    (path := tmp_path / f"{base}.toml").write_text(f'base = "{base}"\n{version}')
    assert find_target(path) == TARGETS[base]


@pytest.mark.parametrize(
    ("text", "field", "in_version_1", "in_version_2"),
    [
        ('base = "onnxruntime"\nadd = "exact"', "float_matmul", "matmul", "float32"),
        ('add = "onnxruntime"', "float_matmul", "float32", "matmul"),
        ('add = "onnxruntime"\nfloat_matmul = "matmul"', "float_matmul", "matmul", "matmul"),
        ('add = "xnnpack"', "max_mul_multiplier", 256, np.inf),
        ('pool = "qnnpack"', "max_pool", "qnnpack", "exact"),
    ],
)
def test_only_version_1_implies_choices(tmp_path, text, field, in_version_1, in_version_2):
    for header, expected in (("", in_version_1), ("version = 2\n", in_version_2)):
        (path := tmp_path / "npu.toml").write_text(header + text)
        assert getattr(find_target(path), field) == expected
    path.write_text("version = 3\n" + text)
    with pytest.raises(qopt.Error, match="version must be"):
        find_target(path)
