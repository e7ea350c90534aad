"""Sums go through float BLAS, yet stay exact where float32 would drop the last bit."""

import numpy as np
import pytest
from onnx import numpy_helper

import qopt
from support.programs import parse_graph

# 255 * 255 * 258 is just below 2^24, and 255 * 255 * 259 is odd and just above it.
DEPTHS = [257, 258, 259, 517, 519, 4099]
LAYOUTS = {
    "matmul": ("MatMulInteger", lambda n: (3, n), lambda n: (n, 2), (3, 2)),
    "channels": ("ConvInteger", lambda n: (1, n, 3), lambda n: (2, n, 1), (1, 2, 3)),
    "taps": ("ConvInteger", lambda n: (1, 1, n + 2), lambda n: (2, 1, n), (1, 2, 3)),
    "depthwise": ("ConvInteger<group=2>", lambda n: (1, 2, n + 2), lambda n: (2, 1, n), (1, 2, 3)),
}


def run_both(text, inputs, constant):
    """Run as written and lowered, with the inputs named in `constant` fixed in the model."""
    model = parse_graph(text)
    for port in [port for port in model.graph.input if port.name in constant]:
        model.graph.input.remove(port)
        model.graph.initializer.append(numpy_helper.from_array(inputs[port.name], port.name))
    source, given = qopt.load(model), {k: v for k, v in inputs.items() if k not in constant}
    return [qopt.run(module, given)["y"] for module in (source, qopt.lower(source))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("constant", [(), ("w", "xz", "wz")], ids=["run-time", "constant"])
@pytest.mark.parametrize(
    ("x", "xz", "w", "wz"), [(255, 0, 255, 0), (0, 255, 255, 0), (0, 255, 0, 255)]
)
def test_bytes_around_two_to_the_24(layout, constant, x, xz, w, wz):
    op, x_shape, w_shape, y_shape = LAYOUTS[layout]
    for depth in DEPTHS:
        text = f"""main (uint8{[*x_shape(depth)]} x, uint8{[*w_shape(depth)]} w, uint8 xz, uint8 wz)
            => (int32{[*y_shape]} y) {{ y = {op}(x, w, xz, wz) }}"""
        values = {
            "x": np.full(x_shape(depth), x),
            "w": np.full(w_shape(depth), w),
            "xz": xz,
            "wz": wz,
        }
        inputs = {name: np.array(value, np.uint8) for name, value in values.items()}
        expected = np.full(y_shape, (x - xz) * (w - wz) * depth, np.int32)
        for got in run_both(text, inputs, constant):
            np.testing.assert_array_equal(got, expected, f"depth {depth}", strict=True)


@pytest.mark.parametrize("constant", [(), ("w",)], ids=["run-time", "constant"])
def test_large_partial_sums_that_cancel(constant):
    w = np.repeat([127, -127], 20000).astype(np.int8).reshape(-1, 1)
    x = np.random.default_rng(0).integers(250, 256, (4, len(w)), np.uint8)
    text = "main (uint8[4,40000] x, int8[40000,1] w) => (int32[4,1] y) { y = MatMulInteger(x, w) }"
    for got in run_both(text, {"x": x, "w": w}, constant):
        np.testing.assert_array_equal(got, x.astype(np.int64) @ w)


def test_a_bias_beyond_two_to_the_24_keeps_its_last_bit():
    # (2^24 + 2^23 + 1 + x) / 2^24 is a tie for x = -1, and just below one for x = -2.
    text = """main (int8[1,1,3] x) => (int8[1,1,3] y)
        <float s = {1}, int8 z = {0}, int8[1,1,1] w = {1}, float ys = {16777216},
         int32[1] b = {25165825}>
        { y = QLinearConv(x, s, z, w, s, z, ys, z, b) }"""
    for got in run_both(text, {"x": np.array([[[-2, -1, 0]]], np.int8)}, ()):
        assert got.tolist() == [[[1, 2, 2]]]
