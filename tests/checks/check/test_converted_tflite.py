"""A .tflite model may be computed in a file as it is in LiteRT, and in no looser way."""

import subprocess

import numpy as np
import pytest

import qopt
from support.tflite import File, load

pytestmark = pytest.mark.usefixtures("verdicts_only")

IMAGE, GRID = (1, 8, 8, 8), (0.05, -20)


def network(gain=1.0):
    """`gain` scales the weights of the layer 'conv1'. A pool and a softmax hide most of that."""
    random, f = np.random.default_rng(0), File()
    x = start = f.input(IMAGE, "int8", GRID)
    for index in range(3):
        scale = 0.013 * (gain if index == 1 else 1)
        w = f.constant(random.integers(-16, 17, (8, 3, 3, 8), np.int8), quant=(scale, 0))
        b = f.constant(random.integers(-99, 99, 8, np.int32), quant=(GRID[0] * scale, 0))
        y = f.tensor(IMAGE, "int8", GRID, f"conv{index}")
        x = f.op("CONV_2D", [x, w, b], y, "Conv2D", strideW=1, strideH=1)
    x = f.op("ADD", [x, start], f.tensor(IMAGE, "int8", (0.07, 3)), "Add")
    window = dict.fromkeys(("strideW", "strideH", "filterWidth", "filterHeight"), 8)
    y = f.tensor((1, 1, 1, 8), "int8", (0.07, 3))
    x = f.op("AVERAGE_POOL_2D", [x], y, "Pool2D", padding=1, **window)
    y = f.tensor((1, 1, 1, 8), "int8", (1 / 256, -128))
    return f.finish(f.op("SOFTMAX", [x], y, "Softmax", beta=1.0))


def assert_only_the_fault_is_wrong(source, convert):
    right = qopt.check(source, against=convert(network()), quiet=True).to_json()
    assert (right["verdict"], right["whole_model"]["trace"]) == ("rounding", "file")
    layers = qopt.check(source, against=convert(network(1.05)), quiet=True).to_json()["layers"]
    assert [layer["name"] for layer in layers if layer["verdict"] == "wrong"] == ["conv1"]


@pytest.mark.slow
def test_a_model_that_is_kept_as_mlir_may_round_twice(tmp_path):
    qopt.save(load(network()), tmp_path / "kept.mlir")
    source = qopt.load(tmp_path / "kept.mlir")
    assert_only_the_fault_is_wrong(source, lambda data: qopt.lower(load(data), "tflite"))


@pytest.mark.slow
def test_arms_converter_is_right(peer_command, tmp_path):
    def convert(data):
        (tmp_path / "m.tflite").write_bytes(data)
        command = [peer_command("tosa-converter-for-tflite"), "m.tflite", "--text", "-o", "m.mlir"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / "m.mlir"

    assert_only_the_fault_is_wrong(load(network()), convert)
