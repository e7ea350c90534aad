"""The shipped examples, against exact arithmetic on the numbers that stand in their text."""

import ast
import re
from fractions import Fraction

import numpy as np
import pytest

AS_WRITTEN_AND_LOWERED = pytest.mark.parametrize("flags", [[], ["--target", "integer"]])
exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def constants(path):
    found = re.findall(r"%(\w+) = onnx.Constant dense<([^>]*)> : tensor<(\w+)>", path.read_text())
    return {
        name: np.array(ast.literal_eval(text), np.float32 if type.endswith("f32") else np.int64)
        for name, text, type in found
    }


def convolve(x, w):
    """Of one image, in integers. The shapes imply the groups."""
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (1, 2))
    groups = windows.reshape(-1, w.shape[1], *windows.shape[1:])
    each = len(w) // len(groups)
    return np.array([np.einsum("chwij,cij->hw", groups[o // each], w[o]) for o in range(len(w))])


def run(qopt_main, path, x, flags):
    np.save("x.npy", x)
    assert qopt_main("run", path, "--input", "x.npy", "--output", "y.npz", *flags).status == 0
    with np.load("y.npz") as outputs:
        (y,) = outputs.values()
    return y[0]


@AS_WRITTEN_AND_LOWERED
@pytest.mark.parametrize(
    ("name", "shape"),
    [("multiplier", (1, 1, 8, 8)), ("per-channel", (1, 2, 7, 7)), ("group-conv", (1, 12, 6, 6))],
)
def test_qlinear_conv(qopt_main, examples, name, shape, flags):
    path = examples / f"{name}.mlir"
    c = constants(path)
    x = np.random.default_rng(0).integers(64, 192, shape, np.uint8)
    sums = convolve(x[0] - c["x_zero"], c["w"] - c["w_zero"].reshape(-1, 1, 1, 1))
    sums += np.reshape(c.get("bias", 0), (-1, 1, 1))
    multiplier = exact(c["x_scale"]) * exact(c["w_scale"].reshape(-1, 1, 1)) / exact(c["y_scale"])
    expected = np.clip(np.vectorize(round)(exact(sums) * multiplier) + c["y_zero"], 0, 255)

    assert np.isin(expected, (0, 255)).mean() < 0.2, "saturation would hide a wrong scale"
    np.testing.assert_array_equal(run(qopt_main, path, x, flags), expected)


@AS_WRITTEN_AND_LOWERED
def test_bias_scale_is_exact(qopt_main, examples, flags):
    path = examples / "bias-scale.mlir"
    blobs = dict(re.findall(r'(\w+): "0x08000000(\w+)"', path.read_text()))
    w, bias = (np.frombuffer(bytes.fromhex(blobs[key]), np.int8) for key in ("weight", "bias"))
    codes = np.random.default_rng(0).integers(-128, 128, (1, 24, 8, 8))
    codes[0, 4, :2, :2] = 0
    sums = convolve(np.pad(codes[0], [(0, 0), (1, 1), (1, 1)]), w.reshape(24, 1, 3, 3))
    quarters = 2 * sums + bias.reshape(24, 1, 1)

    y = run(qopt_main, path, (codes / 2).astype(np.float32), flags)
    np.testing.assert_array_equal(4 * y, quarters)
    assert y[4, 0, 0] == 2.75


@pytest.mark.parametrize(
    "name", ["multiplier", "per-channel", "bias-scale", "group-conv", "residual-cnn"]
)
def test_every_pass_checks_and_the_lowered_text_runs_alone(qopt_main, qopt_opt, examples, name):
    path = examples / f"{name}.mlir"
    assert qopt_opt(path, "-p", "lower-to-integer", "--check-each", "-o", "low.mlir").status == 0
    assert qopt_main("run", "low.mlir").status == 0
