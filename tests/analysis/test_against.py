"""A peer's worker recovers, and a file's values find their layers."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.analysis.judging.verdicts import Failed
from qopt.analysis.peers.process import find_peer
from qopt.analysis.peers.worker import frame_int8
from support.graphs import random_graph
from support.models import model_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (4, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def onnxruntime(peer_module):
    peer_module("onnxruntime")
    with find_peer("onnxruntime") as peer:
        yield peer


def test_the_worker_outlives_a_refusal_and_restarts_after_a_crash(onnxruntime):
    relu = qopt.load(model_of("y = Relu(x)", {"x": X}))
    with pytest.raises(Failed, match="data type"):
        onnxruntime.run(relu, {"x": X.astype(np.int8)})
    onnxruntime._process.child.kill()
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
    assert np.array_equal(onnxruntime.run(qopt.load(model), inputs)["y"], inputs["x"])
    model = onnx.shape_inference.infer_shapes(model)
    assert frame_int8(model).keys() == {"x", "y"}
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    runtime.InferenceSession(model.SerializeToString(), options)
    assert "QLinearMatMul" in [n.op_type for n in onnx.load(tmp_path / "fused.onnx").graph.node]


def chain(first="MatMul(d0, w)"):
    """Two products between three quantizes."""
    nodes = (
        f"q0 = QuantizeLinear(x, s, z) d0 = DequantizeLinear(q0, s, z) m1 = {first} "
        "q1 = QuantizeLinear(m1, s, z) d1 = DequantizeLinear(q1, s, z) m2 = MatMul(d1, w) "
        "y = QuantizeLinear(m2, s, z)"
    )
    codes = np.random.default_rng(1).integers(-9, 9, (2, 64, 64), np.int8)
    weights = "w = DequantizeLinear(wq, t) v = DequantizeLinear(vq, t) "
    grids = {"s": np.float32(0.1), "t": np.float32(0.023), "z": np.uint8(128)}
    return qopt.load(model_of(weights + nodes, {"x": X}, wq=codes[0], vq=codes[1], **grids))


def test_a_fault_in_a_file_stays_in_its_layer():
    report = qopt.check(chain(), [X], against=chain("MatMul(d0, v)"))
    layers = report.to_json()["layers"]
    assert [layer["verdict"] == "wrong" for layer in layers] == [False, True, False]
    assert layers[2]["own_error"] < 0.1 < 10 < layers[2]["inherited_error"]
    wrong = report._layers[1]
    assert (wrong.errors_by_channel.shape, wrong.errors_by_position.shape) == ((64,), (4,))
    assert wrong.errors_by_channel.sum() == wrong.errors_by_position.sum() > 200


def test_layers_merge_where_a_file_has_no_such_value():
    constants = {"a": np.float32(3), "b": np.float32(0.7), "c": np.float32(2.1)}
    source = qopt.load(model_of("t = Mul(x, a) y = Mul(t, b)", {"x": X}, **constants))
    folded, broken = (qopt.load(model_of(f"y = Mul(x, {k})", {"x": X}, **constants)) for k in "ca")
    report = qopt.check(source, [X], against=folded)
    assert report.verdict == "rounding"
    assert "(2 layers)" in str(report)
    assert qopt.check(source, [X], against=broken).verdict == "wrong"


@pytest.mark.parametrize("seed", range(12))
def test_a_right_lowering_raises_no_alarm_as_a_file(seed):
    model, inputs = random_graph(seed)[:2]
    module = qopt.load(model)
    assert qopt.check(module, inputs, against=qopt.lower(module)).verdict in ("exact", "rounding")
