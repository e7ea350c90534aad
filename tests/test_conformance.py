"""ONNX's own single-node cases: each one passes or is refused, and none is wrong."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import qopt
from qopt.dialects.onnx import Onnx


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


def outcome(case):
    try:
        module = qopt.load(case.model)
        for inputs, outputs in case.data_sets:
            results = qopt.run(module, [np.asarray(array(value)) for value in inputs])
            for actual, expected in zip(results.values(), outputs, strict=True):
                compare(actual, np.asarray(array(expected)), case)
    except qopt.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", case.model.graph.node[0].op_type


@pytest.fixture(scope="module")
def outcomes():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    found = {"passed": {}, "refused": {}, "failed": {}}
    for case in cases:
        verdict, detail = outcome(case)
        found[verdict][case.name] = detail
    return found


def test_no_case_is_wrong_or_crashes(outcomes):
    assert outcomes["failed"] == {}


def test_most_cases_pass(outcomes):
    assert len(outcomes["passed"]) >= 900


def test_every_op_of_onnx_passes_a_case(outcomes):
    names = {kind.name.removeprefix("onnx.") for kind in Onnx.operations}
    assert set(filter(onnx.defs.has, names)) - set(outcomes["passed"].values()) == set()


def test_all_quantization_cases_pass(outcomes):
    ops = r"test_((de|dynamic)?quantizelinear|qlinear|convinteger|matmulinteger)"
    assert {name: why for name, why in outcomes["refused"].items() if re.match(ops, name)} == {}
    assert sum(bool(re.match(ops, name)) for name in outcomes["passed"]) == 43
