"""A model that is quantized for a target holds only what its back end computes rightly."""

import numpy as np
import pytest

import qopt
from qopt.checks.lint import lint
from qopt.numerics.targets import TARGETS
from qopt.passes.list_float_ops import unverified_ops
from support.models import model_of

RANDOM = np.random.default_rng(0)
DATA = [{"x": RANDOM.normal(size=(1, 2, 8, 8)).astype(np.float32)} for _ in range(4)]
SHAPES = {"w": (3, 2, 1, 1), "v": (3, 3, 1, 1), "m": (3, 4), "b": (3,)}
WEIGHTS = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
WEIGHTS["b"] += 3


def between_layers(middle):
    nodes = f"t = Conv(x, w, b) [middle] p = {middle} y = Conv(p, v)"
    return qopt.load(model_of(nodes, DATA[0], **WEIGHTS))


@pytest.mark.parametrize("target", ["integer", "onnxruntime-avx2", "tflite"])
@pytest.mark.parametrize(
    ("window", "is_quantized"),
    [
        ("ceil_mode = 1, count_include_pad = 1", True),
        ("ceil_mode = 1, count_include_pad = 1, pads = [1, 1, 1, 1]", False),
        ("dilations = [1, 1]", True),
        ("dilations = [2, 2]", False),
    ],
)
def test_pools_are_right_in_onnxruntime(quantized, target, window, is_quantized):
    module = between_layers(f"AveragePool<kernel_shape = [3, 3], strides = [2, 2], {window}>(t)")
    written = quantized(module, DATA, target=target)
    wanted, (got,) = qopt.run(module, DATA[0])["y"], written.run(DATA[0])
    assert (wanted**2).sum() > 1000 * ((got - wanted) ** 2).sum()
    assert (written.operand("middle", 0) is not None) == is_quantized


@pytest.mark.parametrize("target", TARGETS)
def test_every_layer_has_a_kernel(target):
    nodes = """t = Conv(x, w, b) r = Relu(t) u = ConvTranspose(r, v) c = Conv(u, v) s = Add(c, r)
        g = GlobalAveragePool(s) f = Flatten(g) y = Gemm(f, m)"""
    module = qopt.load(model_of(nodes, DATA[0], **WEIGHTS))
    findings = lint(qopt.quantize(module, DATA, target=target, quiet=True), target)
    assert not findings.has("warning") and not findings.has("error"), str(findings)


@pytest.mark.parametrize("target", ["tflite", "tflite-micro", "xnnpack", "tosa", "qnnpack"])
def test_a_pool_and_the_last_layer_are_ones_that_the_target_follows(target):
    module = between_layers("AveragePool<kernel_shape = [2, 2]>(t)")
    lowered = qopt.lower(qopt.quantize(module, DATA, target=target, quiet=True), target)
    assert unverified_ops(lowered) == []
    wanted, got = (qopt.run(x, DATA[0])["y"] for x in (module, lowered))
    assert (wanted**2).sum() > 1000 * ((got - wanted) ** 2).sum()


@pytest.mark.parametrize(
    ("op", "scale", "zero"), [("Sigmoid", 1 / 256, -128), ("Tanh", 1 / 128, 0)]
)
def test_functions_get_the_grid_of_literts_specification(quantized, op, scale, zero):
    written = quantized(between_layers(f"{op}(t)"), DATA, target="tflite-micro")
    (quantize,) = (
        x for x in written.nodes.values() if x.input[0] == written.nodes["middle"].output[0]
    )
    grid = [written.constants[name] for name in quantize.input[1:]]
    assert grid == [scale, zero] and grid[1].dtype == np.int8


@pytest.mark.parametrize("mode", ["dynamic", "weights"])
def test_a_mode_without_a_kernel_is_refused(mode):
    with pytest.raises(qopt.Error, match="tflite-micro has no kernel"):
        qopt.quantize(between_layers("Relu(t)"), None, mode=mode, target="tflite-micro")
