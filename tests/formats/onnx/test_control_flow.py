"""If, Loop, Scan, sequences and optionals agree with onnxruntime, in every form of a module."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.cli.opt import main
from qopt.interpreter import control
from support.control import MODELS, model_from, samples
from support.models import run_onnxruntime


def forms(model, folder):
    module = qopt.load(model)
    qopt.save(module, folder / "m.mlir")
    qopt.save(module, folder / "m.onnx")
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    assert main([str(folder / "m.mlir"), "--print-op-generic", "-o", str(folder / "g.mlir")]) == 0
    assert str(qopt.load(folder / "m.mlir")) == str(module)
    return [module, *(qopt.load(folder / name) for name in ("m.mlir", "g.mlir", "m.onnx"))]


@pytest.mark.parametrize("name", MODELS)
def test_values_are_onnxruntimes(name, peer_module, tmp_path):
    runtime, model = peer_module("onnxruntime"), MODELS[name]
    modules = forms(model, tmp_path)
    for inputs in samples(model):
        expected = run_onnxruntime(runtime, model, inputs)
        exported = run_onnxruntime(runtime, onnx.load(tmp_path / "m.onnx"), inputs)
        np.testing.assert_allclose(exported, expected, 1e-5, 1e-6, strict=True)
        for module in (*modules, qopt.lower(modules[0])):
            got = qopt.run(module, inputs)["y"]
            np.testing.assert_allclose(got, expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("name", ["if", "loop", "scan", "nested"])
def test_quantized_layers_inside_are_lowered(name):
    names = [op.name for op in qopt.lower(qopt.load(MODELS[name])).walk()]
    assert "qint.matmul" in names and "onnx.MatMul" not in names


def test_a_branch_on_a_static_size_is_taken_at_once():
    text = """(float[2,3] x) => (y) <int64[1] one = {1}> {
        n = Shape<start = 1>(x) c = Equal(n, one)
        y = If(c) <then_branch = a () => (p) { p = Squeeze(x, one) },
                   else_branch = b () => (q) { q = Identity(x) }> }"""
    assert "onnx.If" not in str(qopt.load(model_from(text)))
    dynamic = qopt.load(model_from(text.replace("[2,3]", "[2,N]")))
    assert qopt.run(dynamic, [np.ones((2, 1), np.float32)])["y"].shape == (2,)
    with pytest.raises(qopt.Error, match=r"onnx.If 'y': the result has shape \[2, 3\]"):
        qopt.run(dynamic, [np.ones((2, 3), np.float32)])


def test_an_endless_loop_meets_the_limit_together_with_those_inside_it(monkeypatch):
    monkeypatch.setattr(control, "MOST_ITERATIONS", 1000)
    text = """(float[1] x) => (y) <bool t = {1}, int64 n = {600}> {
        y = Loop("", t, x) <body = a (int64 i, bool c, float[1] v) => (d, w) { d = Identity(c)
          w = Loop(n, t, v) <body = b (int64 j, bool e, float[1] u) => (f, z) {
            f = Identity(e) z = Neg(u) }> }> }"""
    with pytest.raises(qopt.Error, match="limit of 1,000 iterations"):
        qopt.run(qopt.load(model_from(text)), [np.float32([1])])


def test_without_a_first_condition_the_bodys_is_ignored():
    text = """(float[1] x) => (y) <int64 n = {3}> {
        y = Loop(n, "", x) <body = a (int64 i, bool c, float[1] v) => (d, w) {
          d = Not(c) w = Add(v, v) }> }"""
    assert qopt.run(qopt.load(model_from(text)), [np.float32([1])])["y"] == 8


@pytest.mark.parametrize(
    ("branch", "words"),
    [
        ("(p) { p = Neg(nothing) }", "reads 'nothing', which is not defined"),
        ("(p) { p = Neg<slope = 1>(x) }", "onnx.Neg 'p': unknown attribute 'slope'"),
        ("(p) { p = Cast<to = 7>(x) }", "cannot be both"),
        ("(p, q) { p = Neg(x) q = Neg(x) }", "each branch must give 1 results"),
    ],
)
def test_a_bad_branch_is_refused_by_name(branch, words):
    text = f"""(float[2] x, bool c) => (y) {{
        y = If(c) <then_branch = a () => {branch}, else_branch = b () => (r) {{ r = Abs(x) }}> }}"""
    with pytest.raises(qopt.Error, match=words):
        qopt.load(model_from(text))
