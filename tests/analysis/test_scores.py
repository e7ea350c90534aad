"""Which outputs are read as scores, by the quantizer's report and by a comparison alike."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import qopt
from qopt.analysis.scores import score_outputs
from qopt.dialects.program import entry
from support.small_models import Network


def loaded(net, shape, folder):
    onnx.save(net.model([("x", TensorProto.FLOAT, [2, 4, 6])], shape), folder / "model.onnx")
    return qopt.load(folder / "model.onnx")


def head(net, columns=5):
    return net.add("MatMul", "head", "x", net.normal(6, columns))


def conv(net):
    return net.add("Conv", "conv", "x", net.normal(3, 4, 1))


@pytest.mark.parametrize(
    ("build", "shape", "kinds"),
    [
        (head, [2, 4, 5], ["logits"]),
        (lambda net: net.add("Mul", "y", head(net), np.float32(0.1)), [2, 4, 5], ["logits"]),
        (lambda net: net.add("Softmax", "y", head(net)), [2, 4, 5], ["probabilities"]),
        (lambda net: net.add("Tanh", "logits", head(net)), [2, 4, 5], ["logits"]),
        (lambda net: net.add("Tanh", "y", head(net)), [2, 4, 5], []),
        (lambda net: net.add("Add", "residual", head(net, 6), "x"), [2, 4, 6], []),
        (conv, [2, 3, 6], []),
        (
            lambda net: net.add("Flatten", "y", net.add("GlobalAveragePool", "pool", conv(net))),
            [2, 3],
            ["logits"],
        ),
    ],
)
def test_what_holds_scores(build, shape, kinds, tmp_path):
    build(net := Network())
    assert list(score_outputs(entry(loaded(net, shape, tmp_path))).values()) == kinds


@pytest.mark.parametrize(
    ("columns", "offset", "is_centred"), [(1000, 50, True), (1000, 0, False), (4, 50, False)]
)
def test_only_a_vocabulary_loses_its_offset(columns, offset, is_centred, tmp_path, capsys):
    net = Network()
    net.add("Add", "y", head(net, columns), net.normal(columns) + offset)
    model, data = loaded(net, [2, 4, columns], tmp_path), [{"x": net.normal(2, 4, 6)}]
    quantized = qopt.quantize(model, data, mode="dynamic")
    assert "class or token scores" in capsys.readouterr().err
    [output] = qopt.compare(model, quantized, data, quiet=True).to_json()["outputs"]
    assert (output["centred_sqnr"] is not None) == is_centred
