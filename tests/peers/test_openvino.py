"""OpenVINO runs in float32, and reports to nobody."""

import numpy as np

import qopt
from support.models import model_of


def test_it_is_judged_in_place_without_loading_its_telemetry(peer_package, monkeypatch, tmp_path):
    peer_package("openvino")
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was loaded')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    random = np.random.default_rng(0)
    x = {"x": random.normal(size=(8, 64)).astype(np.float32), "unread": np.float32([1])}
    w = random.normal(size=(64, 64)).astype(np.float32)
    model = model_of("p = MatMul(x, w) y = Softmax(p)", x, w=w)
    report = qopt.check(qopt.load(model), x, against="openvino").to_json()
    assert report["whole_model"]["verdict"] in ("exact", "rounding")
    assert report["coverage"]["judged"] == 2


def test_a_fused_pair_may_err_by_float32s_rounding_of_its_range(peer_package):
    peer_package("openvino")
    x = {"x": np.arange(-128, 128).astype(np.int8).reshape(4, 64)}
    nodes = "d = DequantizeLinear(x, s, z) r = Relu(d) q = QuantizeLinear(r, s, z)"
    grid = {"s": np.float32(0.0274837), "z": np.int8(-15)}
    module = qopt.load(model_of(f"{nodes} y = DequantizeLinear(q, s, z)", x, **grid))
    assert qopt.check(module, x, against="openvino").to_json()["verdict"] == "rounding"
