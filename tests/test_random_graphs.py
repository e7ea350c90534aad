"""Random valid graphs lower, survive printing, and raise no false alarm."""

import numpy as np
import onnx
import pytest

import qopt
from support.graphs import random_graph


def reread(module, path):
    path.write_text(str(module))
    return qopt.load(path)


@pytest.mark.parametrize("seed", range(200))
def test_random_graph(seed, tmp_path):
    model, inputs = random_graph(seed)
    onnx.checker.check_model(model, full_check=True)
    source = qopt.load(model)
    for module in (source, qopt.lower(source)):
        copy = reread(module, tmp_path / "module.mlir")
        assert str(copy) == str(module)
        expected, got = qopt.run(module, inputs), qopt.run(copy, inputs)
        assert list(got) == [output.name for output in model.graph.output]
        for name, value in got.items():
            np.testing.assert_array_equal(value, expected[name], strict=True)
    report = qopt.check(source, inputs)
    assert report.verdict != "wrong", report.to_json()


def test_a_seed_names_one_graph():
    assert random_graph(7)[0] == random_graph(7)[0] != random_graph(8)[0]
