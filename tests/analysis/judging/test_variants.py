"""A peer's own grid for a product's activations passes, and hides no fault."""

import numpy as np
import pytest

import qopt
from qopt.analysis.judging.layer import judge_layer, judge_module
from qopt.analysis.layers.cuts import layer_ends, layers_between
from qopt.analysis.litert_allowances import FIXED_POINT, XNNPACK
from qopt.dialects.program import entry
from support.models import model_of, run_onnxruntime

STRIDES = {"strideH": 1, "strideW": 1}
LAYERS = {
    "FULLY_CONNECTED": ([3, 64], [6, 64], [3, 6], "FullyConnected", {}),
    "BATCH_MATMUL": ([2, 3, 64], [2, 64, 6], [2, 3, 6], "BatchMatMul", {}),
    "CONV_2D": ([2, 5, 5, 8], [4, 3, 3, 8], [2, 5, 5, 4], "Conv2D", STRIDES),
    "CONV_2D by pixel": ([2, 5, 5, 8], [4, 1, 1, 8], [2, 5, 5, 4], "Conv2D", STRIDES),
}


def dynamic_range_layer(kind):
    pytest.importorskip("ai_edge_litert")
    from support.tflite import File, load, run_litert

    random = np.random.default_rng(0)
    (image, shape, result, table, options), f = LAYERS[kind], File()
    w = f.constant(random.integers(-127, 128, shape, np.int8), quant=(0.003, 0))
    bias = [f.constant(np.zeros(shape[0], np.float32))] if kind != "BATCH_MATMUL" else []
    y = f.tensor(result, "float32")
    f.op(kind.split()[0], [f.input(image, "float32"), w, *bias], y, table, **options)
    data, x = f.finish(y), random.normal(0.5, 1, image).astype(np.float32)
    return load(data), x, lambda x: run_litert(data, [x], "AUTO")[0]


@pytest.mark.parametrize("kind", LAYERS)
def test_xnnpack_s_grid_is_known_to_a_fraction_of_a_step(kind):
    module, x, run = dynamic_range_layer(kind)

    def verdict(got, allowances=XNNPACK):
        return judge_module(module, [x], got, allowances)[0].verdict

    assert verdict(run(x)) == "rounding"
    assert verdict(run(x), FIXED_POINT) == "wrong"
    assert verdict(run(x) * np.float32(1.001)) == "wrong"
    nudged = x.copy()
    nudged.flat[0] += np.ptp(x) / 255
    assert verdict(run(nudged)) == "wrong"


@pytest.mark.parametrize(
    ("nodes", "dtype", "outlier"),
    [("t = {0}(x, w, s) y = {0}(t, w, s)", np.float32, 1), ("y = {0}(x, w, s)", np.float16, 200)],
)
def test_int8_blocks_are_followed_where_they_are_coarse(nodes, dtype, outlier, peer_module):
    random = np.random.default_rng(0)
    product = "com.microsoft.MatMulNBits<K = 80, N = 80, block_size = 32, accuracy_level = 4>"
    inputs = {"x": random.normal(size=(4, 80)).astype(dtype)}
    inputs["x"][:, 7] = outlier
    w, s = random.integers(0, 256, (80, 3, 16), np.uint8), np.full(240, 0.025, dtype)
    model = model_of(nodes.format(product), inputs, w=w, s=s)
    got, module = run_onnxruntime(peer_module("onnxruntime"), model, inputs), qopt.load(model)
    assert judge_module(module, inputs, got)[0].verdict == "rounding"
    assert judge_module(module, inputs, got * dtype(1.05))[0].verdict == "wrong"


@pytest.mark.parametrize("op", ["Sub(t, c)", "Softmax(t)"])
def test_a_float16_value_may_go_on_unrounded_but_an_input_may_not(op):
    x = (24 + np.random.default_rng(0).normal(size=(8, 4))).astype(np.float16)
    wide, half = x.astype(np.float64) * 0.75, np.float16
    powers = np.exp(wide)
    right = wide - 18 if "Sub" in op else powers / powers.sum(1, keepdims=True)

    def verdict(nodes, given, got):
        function = entry(qopt.load(model_of(nodes, given, k=half(0.75), c=half(18))))
        last = layers_between(function, layer_ends(function))[-1]
        written = last.source.trace(dict.fromkeys(last.source.inputs, wide.astype(half)))
        return judge_layer(last, written, got.astype(half))[0].verdict

    assert verdict(f"t = Mul(x, k) y = {op}", {"x": x}, right) == "rounding"
    assert verdict(f"t = Mul(x, k) y = {op}", {"x": x}, right * 1.05) == "wrong"
    if "Sub" in op:
        assert verdict(f"y = {op}", {"t": x}, right) == "wrong"
