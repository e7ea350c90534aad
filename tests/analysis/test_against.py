"""A peer's bound is neither too wide nor too narrow, and a file's values find their layers."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.analysis.judging.layer import judge_module
from qopt.analysis.judging.verdicts import Failed
from qopt.analysis.peers.process import find_peer
from qopt.analysis.peers.worker import frame_int8
from support.faulty import conv_layer, run_faulty
from support.graphs import random_graph
from support.models import model_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (4, 64)).astype(np.float32)


def verdict_of(model, inputs, got):
    return judge_module(qopt.load(model), inputs, got)[0].verdict


@pytest.fixture(scope="module")
def onnxruntime(peer_module):
    peer_module("onnxruntime")
    with find_peer("onnxruntime") as peer:
        yield peer


def test_one_step_away_from_a_boundary_is_wrong():
    model, inputs = conv_layer()
    right = run_faulty(model, inputs, "")
    assert verdict_of(model, inputs, right) == "exact"
    assert verdict_of(model, inputs, run_faulty(model, inputs, "saturate pairs")) == "wrong"
    right.flat[np.argmax((right > 0) & (right < 255))] += 1
    assert verdict_of(model, inputs, right) == "wrong"


def test_any_tie_rule_is_rounding_but_truncation_is_wrong():
    inputs = {"x": np.float32([0.5, 1.5, 2.5, 2.75])}
    model = model_of("y = QuantizeLinear(x, s)", inputs, s=np.float32(1))
    assert verdict_of(model, inputs, np.uint8([1, 2, 3, 3])) == "rounding"
    assert verdict_of(model, inputs, np.uint8([0, 1, 2, 2])) == "wrong"


@pytest.mark.parametrize(
    "nodes",
    [
        *(f"y = {op}(x)" for op in ("Softmax", "LogSoftmax", "Erf", "Tanh", "Sigmoid", "Exp")),
        *(f"y = {op}(x)" for op in ("Gelu", "HardSwish", "Softplus", "ReduceL2", "ReduceL1")),
        "y = Div(x, w)",
        "y = LayerNormalization(x, w, w)",
        "y = MatMul(x, w)",
        "a = Erf(x) b = Sub(a, w) c = Mul(b, b) d = Sqrt(c) y = Div(d, w)",
    ],
)
def test_float_ops_have_a_bound_that_holds_and_bites(onnxruntime, nodes):
    model = model_of(nodes, {"x": X}, w=np.linspace(0.5, 2, 64, dtype=np.float32))
    got = onnxruntime.run(qopt.load(model), {"x": X})["y"]
    assert verdict_of(model, {"x": X}, got) in ("exact", "rounding")
    assert verdict_of(model, {"x": X}, got * np.float32(1.0002)) == "wrong"


def test_an_op_without_a_rule_is_not_judged():
    inputs = {"x": X.reshape(1, 4, 8, 8)}
    model = model_of("y = LRN<size = 3>(x)", inputs)
    assert verdict_of(model, inputs, inputs["x"]) == "unjudged"


def test_a_tie_inside_a_layer_excuses_only_what_it_can_reach():
    inputs = {"x": np.float32([0.5, 1.2])}
    nodes = "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Mul(d, ten)"
    model = model_of(nodes, inputs, s=np.float32(1), ten=np.float32(10))
    assert verdict_of(model, inputs, np.float32([10, 10])) == "unjudged"
    assert verdict_of(model, inputs, np.float32([20, 10])) == "wrong"
    assert verdict_of(model, inputs, np.float32([0, 20])) == "wrong"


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
