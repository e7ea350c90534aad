"""Random valid graphs lower, survive printing, and raise no false alarm."""

from collections import Counter

import numpy as np
import onnx
import pytest

import qopt
from qopt.checks.conform.cases.graphs import random_graph
from qopt.numerics import fixed_point
from qopt.passes.fusion import inputs as sinking
from qopt.passes.fusion import outputs as absorbing
from qopt.passes.lowering.exact import fused
from support.effort import effort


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
    sizes = {constant.name: np.prod(constant.dims) for constant in graph.initializer}

    def is_fixed(node):
        """A scale or zero point that is known only at run time leaves its op as it is."""
        return all(name in sizes for name in node.input[1:] if name)

    dequantizes = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    per_tensor = {n.output[0] for n in dequantizes if is_fixed(n) and sizes[n.input[1]] == 1}

    def must_lower(node):
        if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
            return per_tensor.issuperset(filter(None, node.input))
        on_codes = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")
        return node.op_type in on_codes and is_fixed(node)

    left = Counter(op.name for op in lowered.walk())
    assert left["qint.conv"] + left["qint.matmul"] >= sum(map(must_lower, live_nodes(graph)))
    assert left["torch.quantize"] == left["torch.dequantize"] == 0
    operators = [n for n in graph.node if n.op_type.startswith(("QLinear", "QGemm"))]
    if any(x.name in node.input[1:] for node in operators for x in graph.input):
        return  # With parameters known only at run time, these expand to quantizes of their own.
    for op in ("QuantizeLinear", "DequantizeLinear"):
        assert left[f"onnx.{op}"] <= sum(n.op_type == op and not is_fixed(n) for n in graph.node)


# A pool behind a scale that is an input gives only zeros.
UNEXERCISED = {89}


@pytest.mark.parametrize("seed", range(effort(70, 200)))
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
    accepted = ["unjudged"] if seed in UNEXERCISED else ["exact", "rounding"]
    assert report.verdict in accepted, report.to_json()


def test_a_seed_names_one_graph():
    assert random_graph(7)[0] == random_graph(7)[0] != random_graph(8)[0]


@pytest.mark.parametrize("seed", range(10))
def test_passes_that_do_nothing_are_noticed(seed):
    model, _ = random_graph(seed)
    with pytest.raises(AssertionError):
        assert_lowered(model.graph, qopt.load(model))


FAULTS = {
    "multiplier 1% high": (fixed_point, "rescale", lambda f: lambda m, *rest: f(m * 1.01, *rest)),
    "no bias": (fused, "constant_bias", lambda f: lambda op: f(op) * 0),
    "no clamp": (absorbing, "clamp_bounds", lambda f: lambda op: (-np.inf, np.inf)),
    "padding with code 0": (sinking, "_exact_code", lambda f: lambda *given: f(*given) * 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_pass_is_noticed(fault, monkeypatch, tmp_path):
    module, name, spoil = FAULTS[fault]
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    with pytest.raises(AssertionError, match="assert 'wrong' in"):
        # Seed 49 meets all four, which saves time. The others stand by for a new generator.
        for seed in (49, *range(200)):
            test_random_graph(seed, tmp_path)
