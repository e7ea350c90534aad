"""A slice of tests/fuzz/readers.py, and each kind of odd file that it or a user has met."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qopt
from qopt.formats import read
from qopt.numerics.targets import find_target

HEADER = '<ir_version: 10, opset_import: ["" : 21]>\n'


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_mutants_give_a_result_or_an_error():
    command = [sys.executable, Path(__file__).parents[1] / "fuzz/readers.py", "0", "400", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(", 0 failed") == 7


def test_a_split_along_no_axis_is_refused():
    text = b"""func.func @main(%x: tensor<4xf32>) {
      %a, %b = onnx.Split(%x) {axis = 1, num_outputs = 2} : tensor<2xf32>, tensor<2xf32>
      func.return
    }"""
    with pytest.raises(qopt.Error, match=r"m\.mlir:2:.*axis 1"):
        read(text, "m.mlir")


def test_a_misfit_behind_dynamic_types_is_refused():
    text = b"""func.func @main(%x: tensor<1x2x1xsi8>, %w: tensor<2x2x1xsi8>) -> tensor<?x?x?xf32> {
      %s = onnx.Constant dense<[1.0, 10.0]> : tensor<2xf32>
      %a = onnx.DequantizeLinear(%x, %s) : tensor<?x?x?xf32>
      %b = onnx.DequantizeLinear(%w, %s) : tensor<?x?x?xf32>
      %y = onnx.ConvTranspose(%a, %b) {group = 3} : tensor<?x?x?xf32>
      func.return %y : tensor<?x?x?xf32>
    }"""
    with pytest.raises(qopt.Error, match=r"m\.mlir:5:.*group 3 does not divide"):
        qopt.lower(read(text, "m.mlir"))


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize(
    "node",
    [
        'MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2000, 2000]>(a)',
        'AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [2000, 2000]>(a)',
        'Conv<auto_pad = "SAME_UPPER", dilations = [2000, 2000]>(a, b)',
        "ConvTranspose<pads = [2000, 2000, 0, 0], dilations = [2000, 2000]>(a, b)",
    ],
)
def test_padding_out_of_all_proportion_is_refused(node, engine):
    text = f"""{HEADER} g (int8[1,1,4,4] x) => (y) <float s = {{1}}, int8[1,1,2,2] w = {{1,2,3,4}}>
    {{ a = DequantizeLinear(x, s) b = DequantizeLinear(w, s)
       c = {node} y = QuantizeLinear(c, s) }}"""
    with pytest.raises(qopt.Error, match=r"padding an image of \[4, 4\] to \[200\d, 200\d\]"):
        lowered = qopt.lower(read(text.encode(), "m.onnxtxt"))
        qopt.Interpreter(lowered, engine).run([np.ones((1, 1, 4, 4), np.int8)])


def test_onnx_text_from_a_web_page():
    text = f'{HEADER}g (float[2] "a b") => (float[2] y) {{\n  y = Neg("a b")\n}}'
    module = read(text.replace(" ", "\xa0").encode(), "m.onnxtxt")
    assert qopt.run(module, {"a\xa0b": [1, -2]})["y"].tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("name", "space", "end"),
    [("t.TOML", " ", "\n"), ("t.toml", "\xa0", "\r\n"), ("t.toml", "", "\r")],
)
def test_a_target_as_people_save_it(tmp_path, name, space, end):
    text = f'# Ours{end}base{space}={space}"tosa"{end}multiplier_bits = 8{end}'
    (tmp_path / name).write_bytes(text.encode())
    assert find_target(tmp_path / name) == qopt.Target.like("tosa", name="t", multiplier_bits=8)


def test_an_empty_target_is_not_taken_for_the_default(tmp_path):
    (tmp_path / "t.toml").touch()
    with pytest.raises(qopt.Error, match=r"t\.toml: the file makes no choice"):
        find_target(tmp_path / "t.toml")
