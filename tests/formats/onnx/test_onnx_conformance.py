"""ONNX's own single-node cases: each one passes or is refused, and none is wrong."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import qopt
from qopt.dialects.onnx import Onnx
from qopt.dialects.onnx.borrowed import borrowed_in
from support.models import round_trip
from support.paths import ROOT

pytestmark = pytest.mark.slow
OWN = {kind.name.removeprefix("onnx.") for kind in Onnx.operations}


def array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def compare(actual, expected, case):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    # ONNX's own runner allows bfloat16 two steps.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(np.float64(actual), np.float64(expected), rtol, case.atol)


def outcome(case, runs):
    """`runs` gets the module, with its first inputs and results."""
    op_type = case.model.graph.node[0].op_type
    try:
        module = qopt.load(case.model)
        for inputs, outputs in case.data_sets:
            arrays = [np.asarray(array(value)) for value in inputs]
            results = qopt.run(module, arrays)
            runs.setdefault(case.name, (op_type, module, arrays, results))
            for actual, expected in zip(results.values(), outputs, strict=True):
                expected = np.asarray(array(expected))
                if op_type == "Bernoulli":  # The case holds one draw, and no seed that gives it.
                    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                    return "random", op_type
                compare(actual, expected, case)
    except qopt.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    tier = "borrowed" if borrowed_in(module) else "own" if op_type in OWN else "expanded"
    return "passed", (tier, op_type)


@pytest.fixture(scope="module")
def runs():
    """`outcomes` fills it."""
    return {}


@pytest.fixture(scope="module")
def outcomes(runs):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    found = {"passed": {}, "refused": {}, "failed": {}, "random": {}}
    for case in cases:
        verdict, detail = outcome(case, runs)
        found[verdict][case.name] = detail
    return found


def test_no_case_is_wrong_or_crashes(outcomes):
    assert outcomes["failed"] == {}


def test_each_case_can_be_written_back(outcomes, runs):
    # Log1p is written in older ops, whose NaN may have the other sign.
    exact = {name: run for name, (_, *run) in runs.items() if "log1p_special" not in name}
    failures = {}
    for name, run in exact.items():
        try:
            round_trip(*run)
        except Exception as error:
            failures[name] = str(error)[:200]
    # Opset 8's Scan has a batch axis, which no later one has.
    assert "no ONNX opset" in failures.pop("test_scan_sum")
    assert failures == {}
    assert len(exact) >= 900


def test_most_cases_pass(outcomes):
    assert len(outcomes["passed"]) >= 1500


def test_the_docs_count_each_tier(outcomes):
    """Cases may move up a tier, so the docs must not claim more, nor be far behind."""
    page = (ROOT / "docs/borrowed.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| Right, (\w+) \| ([\d,]+) \|", page)
    counts = Counter(tier for tier, _ in outcomes["passed"].values())
    assert [tier for tier, _ in rows] == ["own", "expanded", "borrowed"]
    claimed = np.cumsum([int(count.replace(",", "")) for _, count in rows])
    found = np.cumsum([counts[tier] for tier, _ in rows])
    assert ((claimed <= found) & (found <= claimed + 150)).all(), counts


def test_every_op_of_onnx_passes_a_case(outcomes):
    passed = {op_type for tier, op_type in outcomes["passed"].values() if tier == "own"}
    # Their cases have sequences or optionals at the model's edge, which qopt refuses.
    inside_only = {name for name in OWN if re.search("Sequence|Optional", name)}
    assert set(filter(onnx.defs.has, OWN)) - passed - inside_only == set()


def test_all_quantization_cases_pass(outcomes):
    ops = r"test_((de|dynamic)?quantizelinear|qlinear|convinteger|matmulinteger)"
    assert {name: why for name, why in outcomes["refused"].items() if re.match(ops, name)} == {}
    assert sum(bool(re.match(ops, name)) for name in outcomes["passed"]) == 43
