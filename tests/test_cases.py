"""The worked examples of cases.toml, as written and lowered."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import qopt
from support.programs import unlowered

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    case = CASES[name]
    model = onnx.parser.parse_model(case["model"])
    onnx.save(model, tmp_path / "model.onnx")
    dtypes = {
        port.name: onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        for port in [*model.graph.input, *model.graph.output]
    }
    inputs = {port: np.array(value, dtypes[port]) for port, value in case["input"].items()}
    expected = np.array(case["expect"], dtypes["y"])

    source = qopt.load(tmp_path / "model.onnx")
    lowered = qopt.lower(source)
    for module in (source, lowered):
        got = qopt.run(module, inputs)["y"]
        np.testing.assert_array_equal(got, expected, case["why"], strict=True)
    if case.get("integer"):
        assert unlowered(lowered) == []
    assert qopt.check(source, inputs).verdict in ("exact", "rounding")
