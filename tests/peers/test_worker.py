"""A built-in peer's worker recovers, and fuses a cut-out layer as it would in a model."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.analysis.judging.verdicts import Failed
from qopt.peers.backends.onnxruntime import frame_int8
from qopt.peers.onnx_models import OnnxHandover
from qopt.peers.registry import find_peer
from support.models import model_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (4, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def onnxruntime(peer_module):
    peer_module("onnxruntime")
    with find_peer("onnxruntime") as peer:
        yield peer


def test_the_worker_outlives_a_refusal_and_restarts_after_a_crash(onnxruntime):
    relu = OnnxHandover(qopt.load(model_of("y = Relu(x)", {"x": X}))).plain
    with pytest.raises(Failed, match="other"):
        onnxruntime.run(relu, {"other": X})
    onnxruntime._child.process.kill()
    with pytest.raises(Failed, match="crashed"):
        onnxruntime.run(relu, {"x": X})
    assert np.array_equal(onnxruntime.run(relu, {"x": X})["y"], np.maximum(X, 0))


def test_onnxruntime_fuses_a_framed_int8_layer(onnxruntime, peer_module, tmp_path):
    runtime, inputs = peer_module("onnxruntime"), {"x": np.int8([[-128, 5, 127]])}
    nodes = "a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, o) c = MatMul(a, b)"
    grids = {"s": np.float32(0.5), "t": np.float32(0.25), "z": np.int8(3), "o": np.int8(0)}
    model = model_of(
        f"{nodes} y = QuantizeLinear(c, t, z)", inputs, w=np.eye(3, dtype=np.int8), **grids
    )
    layer = OnnxHandover(qopt.load(model), is_cut_out=True).plain
    assert np.array_equal(onnxruntime.run(layer, inputs)["y"], inputs["x"])
    model = onnx.shape_inference.infer_shapes(model)
    assert frame_int8(model).keys() == {"x", "y"}
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    runtime.InferenceSession(model.SerializeToString(), options)
    assert "QLinearMatMul" in [n.op_type for n in onnx.load(tmp_path / "fused.onnx").graph.node]
