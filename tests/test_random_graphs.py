"""Random valid graphs lower, survive printing, and raise no false alarm."""

import numpy as np
import onnx
import pytest

import qopt
from support.graphs import random_graph


def reread(module, path):
    path.write_text(str(module))
    return qopt.load(path)


def live_nodes(graph):
    """The nodes that lie between an input and an output."""
    live, varying, nodes = {y.name for y in graph.output}, {x.name for x in graph.input}, []
    for node in graph.node:
        if varying.intersection(node.input):
            varying.update(node.output)
    for node in reversed(graph.node):
        if live.intersection(node.output) and varying.intersection(node.output):
            live.update(node.input)
            nodes.append(node)
    return nodes


def assert_lowered(graph, lowered):
    """What has an integer form is in `qint`. The ONNX graph says what that is, not the passes."""
    constants = {c.name: onnx.numpy_helper.to_array(c) for c in graph.initializer}
    if any(x.name in node.input[1:] for x in graph.input for node in graph.node if is_qdq(node)):
        return  # A scale or zero point that is known only at run time leaves its layer as it is.
    on_one_grid = {
        node.output[0]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and constants[node.input[1]].size == 1
    }

    def must_lower(node):
        if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
            return on_one_grid.issuperset(filter(None, node.input))
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            return all(name in constants for name in node.input[1:] if name)
        is_product = node.op_type in ("QLinearConv", "QLinearMatMul")
        return is_product and all(name in constants for name in node.input[1:] if name)

    left = [op.name for op in lowered.walk()]
    products = left.count("qint.conv") + left.count("qint.matmul")
    assert products >= sum(map(must_lower, live_nodes(graph)))
    assert [name for name in left if "quantize" in name.lower() and "qint." not in name] == []


def is_qdq(node):
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


@pytest.mark.parametrize("seed", range(200))
def test_random_graph(seed, tmp_path):
    model, inputs = random_graph(seed)
    onnx.checker.check_model(model, full_check=True)
    source = qopt.load(model)
    lowered = qopt.lower(source)
    assert_lowered(model.graph, lowered)
    for module in (source, lowered):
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


def test_passes_that_do_nothing_are_noticed():
    noticed = 0
    for seed in range(20):
        model, _ = random_graph(seed)
        try:
            assert_lowered(model.graph, qopt.load(model))
        except AssertionError:
            noticed += 1
    assert noticed >= 15
