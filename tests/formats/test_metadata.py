"""A model's metadata survives whatever is done to the model."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.dialects.metadata import metadata_of

TEXT = 'caf\u00e9 \u732b "a" \\ \0\r\n// -----\n```\n{-# }'
GRAPH = """<ir_version: 10, opset_import: ["": 21]>
g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }"""
RANDOM = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)


@pytest.fixture
def model():
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(RANDOM, "w"))
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", TEXT: TEXT, "": "", "a": "1"})
    model.doc_string, model.domain, model.model_version = TEXT, "org.example", 2**62
    model.graph.doc_string = "graph"
    model.graph.metadata_props.add(key="of", value="graph")
    model.graph.input[0].doc_string, model.graph.output[0].doc_string = "in", "out"
    return model


def described(model):
    graph = model.graph
    props = [[(x.key, x.value) for x in owner.metadata_props] for owner in (model, graph)]
    texts = [x.doc_string for x in (model, graph, *graph.input, *graph.output)]
    return props, texts, model.domain, model.model_version


@pytest.mark.parametrize("mode", [None, "static", "dynamic", "weights"])
def test_it_survives_quantizing_and_mlir_text(model, mode, tmp_path):
    module = qopt.load(model)
    if mode:
        module = qopt.quantize(module, RANDOM if mode == "static" else None, mode=mode, quiet=True)
    qopt.save(module, tmp_path / "m.mlir")
    qopt.save(qopt.load(tmp_path / "m.mlir"), tmp_path / "m.onnx")
    assert described(onnx.load(tmp_path / "m.onnx")) == described(model)


def test_it_survives_lowering(model, tmp_path):
    qopt.save(qopt.lower(qopt.quantize(qopt.load(model), RANDOM, quiet=True)), tmp_path / "m.mlir")
    assert metadata_of(qopt.load(tmp_path / "m.mlir")).props["names"] == "{0: 'cat'}"


@pytest.mark.parametrize("value", ["1", "{x = 1}", "{domain = 1}", '{props = [["a"]]}'])
def test_malformed_metadata_is_refused(value, tmp_path):
    function = "func.func @main(%x: tensor<f32>) -> tensor<f32> { func.return %x : tensor<f32> }"
    path = tmp_path / "m.mlir"
    path.write_text(f"builtin.module attributes {{qopt.metadata = {value}}} {{ {function} }}")
    with pytest.raises(qopt.Error, match=r"qopt\.metadata"):
        qopt.save(qopt.load(path), tmp_path / "m.onnx")
