"""onnxruntime's ops and ONNX's rarer forms of quantization, as written and lowered."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import qopt
from qopt.analysis.judging.reference import Reference
from qopt.analysis.layers.split import Slice
from qopt.dialects.program import body_ops, entry
from qopt.passes.rewriting import WEIGHT_ONLY
from support.models import model_of, reasons, run_both_ways, run_onnxruntime

f32 = np.float32


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ort(peer_module):
    return lambda model, inputs: run_onnxruntime(peer_module("onnxruntime"), model, inputs)


def codes(rng, shape, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def dyadic(rng, shape, dtype=f32):
    """Scales with which float arithmetic is exact, so that results must be identical."""
    return np.asarray(2.0 ** rng.integers(-4, 0, shape)).astype(dtype)


def onnx_reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)[0]


def agreed(model, inputs, oracle, atol=0):
    """The lowered module, after comparing it and its source with the oracle."""
    expected = oracle(model, inputs)
    results, lowered = run_both_ways(model, inputs)
    for got in results:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(np.float64(got), np.float64(expected), 0, atol)
    return lowered


def names(module):
    return {op.name for op in module.walk()}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_points", ["none", "packed", "float"])
@pytest.mark.parametrize("bias", ["", ", , bias"])
def test_matmul_n_bits(bits, zero_points, bias, rng, ort):
    """The last of three blocks is short, and packed zero points do not fill their bytes."""
    inputs = {"x": rng.integers(-4, 5, (2, 3, 40)).astype(f32)}
    constants = {"b": codes(rng, (5, 3, 2 * bits), np.uint8), "s": dyadic(rng, (5, 3))}
    constants["bias"] = dyadic(rng, 5)
    whole = rng.integers(0, 2**bits, (5, 3))
    padded = np.pad(whole, [(0, 0), (0, -3 % (8 // bits))]).reshape(5, -1, 8 // bits)
    packed = (padded << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    def model(z):
        operands = f"x, b, s, {'' if z is None else 'z'}{bias}".rstrip(", ")
        node = f"y = com.microsoft.MatMulNBits<K=40, N=5, bits={bits}, block_size=16>({operands})"
        return model_of(node, inputs, **constants, **({} if z is None else {"z": z}))

    z = {"none": None, "packed": packed, "float": whole.astype(f32)}[zero_points]
    # onnxruntime takes float zero points at few widths, so it is given the same ones packed.
    expected = ort(model(None if z is None else packed), inputs)
    lowered = agreed(model(z), inputs, lambda *_: expected)
    assert reasons(lowered) == {"onnx.MatMulNBits": WEIGHT_ONLY}


@pytest.mark.parametrize("shape", [(6,), (3, 6), (2, 3, 6)])
@pytest.mark.parametrize("columns", [(), (1,), (4,)])
@pytest.mark.parametrize(
    "node",
    [
        "DynamicQuantizeMatMul(x, w, ws)",
        "DynamicQuantizeMatMul(x, w, ws, wz, bias)",
        "MatMulIntegerToFloat(x, w, s, ws)",
        "MatMulIntegerToFloat(x, w, s, ws, z, wz, bias)",
    ],
)
def test_products_with_a_float_result(node, columns, shape, rng, ort):
    x = codes(rng, shape, np.uint8)
    x.flat[:2] = 0, 255
    inputs = {"x": (f32(x) - 100) / 8 if "Dynamic" in node else x}
    weight = {"w": codes(rng, (6, 4), np.uint8), "wz": codes(rng, columns, np.uint8)}
    others = {"ws": dyadic(rng, columns), "s": f32([0.5]), "z": np.uint8(9), "bias": dyadic(rng, 4)}
    model = model_of(f"y = com.microsoft.{node}", inputs, **weight, **others)
    assert "qint.matmul" in names(agreed(model, inputs, ort))


def test_a_vector_times_a_stack_with_scales_by_column_is_refused(rng):
    constants = {"w": codes(rng, (2, 6, 4), np.uint8), "s": dyadic(rng, (2, 1, 4))}
    node = "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)"
    with pytest.raises(qopt.Error, match="vector"):
        qopt.load(model_of(node, {"x": np.ones(6, f32)}, **constants))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "node",
    [
        "QLinearMul(x, s, z, other, t, u, t, u)",
        "QLinearConcat<axis=-3>(t, u, x, s, z, x, t, u)",
        "QLinearSigmoid(x, s, z, fine, u)",
        "QLinearLeakyRelu<alpha=0.3>(x, s, z, t, u)",
        "QLinearLeakyRelu(x, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(x, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[2, 3], channels_last=1>(x, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[3, 3], pads=[1, 0, 1, 1], count_include_pad=1>"
        "(x, s, z, t, u)",
        "QLinearAveragePool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1>"
        "(x, s, z, t, u)",
    ],
)
def test_qlinear_ops_become_integer(node, dtype, rng, ort):
    inputs = {"x": codes(rng, (2, 3, 5, 4), dtype)}
    scales = {"s": f32(0.02317), "t": f32(0.03719), "fine": f32(0.00413)}
    others = {"z": dtype(100), "u": dtype(13), "other": codes(rng, (3, 1, 4), dtype)}
    model = model_of(f"y = com.microsoft.{node}", inputs, True, **scales, **others)
    assert reasons(agreed(model, inputs, ort)) == {}


@pytest.mark.parametrize(("opset", "axis"), [(13, -1), (13, 1), (11, 1)])
def test_qlinear_softmax(opset, axis, rng, ort):
    inputs = {"x": codes(rng, (2, 3, 5), np.uint8)}
    node = f"y = com.microsoft.QLinearSoftmax<opset={opset}, axis={axis}>(x, s, z, t, u)"
    model = model_of(node, inputs, s=f32(0.02), z=np.uint8(9), t=f32(1 / 256), u=np.uint8(0))
    assert list(reasons(agreed(model, inputs, ort))) == ["onnx.QLinearSoftmax"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_microsoft_quantize_and_dequantize(dtype, channels, rng, ort):
    inputs = {"x": rng.normal(0, 20, (2, 3, 4)).astype(f32)}
    nodes = "q = com.microsoft.QuantizeLinear<axis=1>(x, s, z)"
    nodes += "y = com.microsoft.DequantizeLinear<axis=1>(q, s, z)"
    model = model_of(nodes, inputs, s=dyadic(rng, channels) / 3, z=codes(rng, channels, dtype))
    assert reasons(agreed(model, inputs, ort)) == {}


@pytest.mark.parametrize(("low", "high"), [(-3, 5), (1, 2), (-2, -1), (0, 0)])
@pytest.mark.parametrize("outputs", ["y, s, z", "q, y, z", "q, s, y"])
def test_dynamic_quantize(low, high, outputs, rng, ort):
    inputs = {"x": rng.uniform(low, high, (7, 9)).astype(f32)}
    agreed(model_of(f"{outputs} = DynamicQuantizeLinear(x)", inputs), inputs, ort)


LAYERS = {
    "matmul": ("MatMul(a, b)", (2, 3, 6), (6, 4), 1),
    "vector": ("MatMul(a, b)", (6,), (2, 6, 4), 2),
    "conv": ("Conv<group=2, pads=[1, 2]>(a, b, bias)", (2, 4, 5), (4, 2, 3), 0),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("channels", [(), (4,)])
def test_a_dynamically_quantized_input_gives_integer_sums(layer, channels, rng, ort):
    node, shape, w_shape, axis = LAYERS[layer]
    x = codes(rng, shape, np.uint8)
    x.flat[:2] = 0, 255
    inputs = {"x": (f32(x) - 100) / 8}
    nodes = f"""q, s, z = DynamicQuantizeLinear(x)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis={axis}>(w, ws, wz)  y = {node}"""
    weight = {"w": codes(rng, w_shape, np.int8), "wz": codes(rng, channels, np.int8)}
    model = model_of(nodes, inputs, True, **weight, ws=dyadic(rng, channels), bias=dyadic(rng, 4))
    left = names(agreed(model, inputs, ort))
    assert left & {"qint.conv", "qint.matmul"}
    assert not left & {"onnx.Conv", "onnx.MatMul", "onnx.DequantizeLinear"}


NARROW = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("activations", [np.uint8, ml_dtypes.int4])
def test_narrow_codes_become_integer(layer, dtype, activations, rng):
    node, shape, w_shape, axis = LAYERS[layer]
    inputs = {"x": rng.normal(0, 2, shape).astype(f32)}
    nodes = f"""q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis={axis}>(w, ws, wz)  c = {node}  y = QuantizeLinear(c, s, z)"""
    weight = {"w": codes(rng, w_shape, dtype), "wz": codes(rng, 4, dtype), "ws": dyadic(rng, 4)}
    others = {"s": f32(0.5), "z": np.array(3, activations), "bias": dyadic(rng, 4)}
    model = model_of(nodes, inputs, opset=25, **weight, **others)
    assert reasons(agreed(model, inputs, onnx_reference)) == {}


@pytest.mark.parametrize("dtype", [np.int8, *NARROW])
@pytest.mark.parametrize(("axis", "blocks"), [(0, (2, 7)), (-1, (5, 3))])
def test_blocked_scales(dtype, axis, blocks, rng):
    inputs = {"x": rng.normal(0, 1, (5, 7)).astype(f32)}
    settings = f"<axis={axis}, block_size=3>"
    nodes = f"q = QuantizeLinear{settings}(x, s, z)  y = DequantizeLinear{settings}(q, s, z)"
    model = model_of(nodes, inputs, opset=25, s=dyadic(rng, blocks), z=codes(rng, blocks, dtype))
    assert "blocked" in reasons(agreed(model, inputs, onnx_reference))["onnx.DequantizeLinear"]


@pytest.mark.parametrize(("blocks", "size"), [((), 0), ((4,), 0), ((2, 4), 3)])
def test_weight_only_layers_stay_float_and_say_so(blocks, size, rng, ort):
    inputs = {"x": rng.integers(-9, 9, (3, 6)).astype(f32)}
    nodes = f"b = DequantizeLinear<axis={int(not size)}, block_size={size}>(w, s)  y = MatMul(x, b)"
    model = model_of(nodes, inputs, w=codes(rng, (6, 4), ml_dtypes.int4), s=dyadic(rng, blocks))
    assert reasons(agreed(model, inputs, ort))["onnx.MatMul"] == WEIGHT_ONLY


SMALL_FLOATS = [
    *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2),
    *(ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn),
]


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, *NARROW])
def test_small_types_survive_the_text_form(dtype, rng, tmp_path):
    inputs = {"x": f32([[-1e9, -2.6, -0.3, 0, 0.01, 0.375, 1.25, 1e9]])}
    every = np.arange(256).astype(np.uint8).view(dtype)[: 256 if "8" in dtype.__name__ else 16]
    w = codes(rng, 16, dtype) if dtype in NARROW else every
    nodes = """q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear(w, s, z)  y = Concat<axis=1>(a, b)"""
    model = model_of(nodes, inputs, opset=25, w=w[None], s=f32(0.5), z=np.zeros((), dtype))
    for module in (qopt.load(model), agreed(model, inputs, onnx_reference)):
        (tmp_path / "m.mlir").write_text(str(module))
        copy = qopt.load(tmp_path / "m.mlir")
        assert str(copy) == str(module)
        np.testing.assert_array_equal(qopt.run(copy, inputs)["y"], onnx_reference(model, inputs))


def test_the_checker_reads_float8_codes_whole():
    w = np.array([0.5, -1.75], ml_dtypes.float8_e4m3fn)
    ops = body_ops(entry(qopt.load(model_of("y = DequantizeLinear(w, s)", {}, w=w, s=f32(2)))))
    piece, values = Slice(ops, {}, ops[-1].result), [op.result for op in ops]
    written = dict(zip(values, piece.run({}, values), strict=True))
    assert Reference(piece, written, set()).expected.tolist() == [1, -3.5]


@pytest.mark.parametrize(
    "node", ["c = MatMul(a, a)", "c = Mul(a, a)", "c = Tanh(a)", "m = Mul(a, a)  c = Sin(m)"]
)
def test_float16_scales(node, rng):
    """As written the op rounds to float16, which moves a result by a step at most."""
    inputs = {"x": codes(rng, (16, 16), np.int8)}
    nodes = f"a = DequantizeLinear(x, s, z)  {node}  y = QuantizeLinear(c, t, z)"
    t = np.float16(0.83 if "MatMul" in node else 0.0113)
    model = model_of(nodes, inputs, s=np.float16(0.0371), t=t, z=np.int8(3))
    lowered = agreed(model, inputs, onnx_reference, atol=int(node.startswith("c = M")))
    assert reasons(lowered) == {}


@pytest.mark.parametrize("run_time", [False, True])
@pytest.mark.parametrize(("shape", "rows"), [((4, 4), (4,)), ((2, 4, 4), (2, 4, 1))])
def test_zero_points_by_row(shape, rows, run_time, rng):
    x, z, w = codes(rng, shape, np.uint8), codes(rng, rows, np.uint8), codes(rng, (4, 4), np.int8)
    inputs, constants = ({"x": x, "z": z}, {}) if run_time else ({"x": x}, {"z": z})
    model = model_of("y = MatMulInteger(x, w, z)", inputs, w=w, **constants)
    expected = (np.int32(x) - z.reshape(*shape[:-1], 1)) @ np.int32(w)
    assert "qint.matmul" in names(agreed(model, inputs, lambda *_: expected))


def between(nodes, x, same=False, s=0.0625, t=0.125, **constants):
    """`nodes`, which make `c` from `a`, between a dequantize and a quantize."""
    nodes = f"a = DequantizeLinear(x, s, z)  {nodes}  y = QuantizeLinear(c, t, u)"
    grids = {"s": f32(s), "z": np.array(5, x.dtype), "t": f32(s if same else t)}
    grids["u"] = np.array(5 if same else 2, x.dtype)
    return model_of(nodes, {"x": x}, True, **grids, **constants), {"x": x}


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, ml_dtypes.int4])
@pytest.mark.parametrize(
    "nodes",
    [
        "c = Tanh(a)",
        "c = HardSwish(a)",
        "c = Abs(a)",
        "g = Sigmoid(a)  c = Mul(a, g)",
        "r = Relu(a)  q = Sqrt(r)  c = Sub(q, k)",
        "m = Mul(a, a)  n = Add(m, k)  c = Log(n)",
        "g = Greater(a, k)  n = Neg(a)  c = Where(g, a, n)",
        "e = Erf(a)  m = Transpose<perm=[0, 2, 1]>(e)  c = Relu(m)",
    ],
)
def test_functions_become_tables(nodes, dtype, rng):
    x = rng.integers(0 if dtype == np.uint16 else -8, 8 if dtype == ml_dtypes.int4 else 128, 512)
    model, inputs = between(
        nodes, x.astype(dtype).reshape(2, 4, -1), s=0.0713, t=0.0297, k=f32(0.4)
    )
    lowered = agreed(model, inputs, onnx_reference)
    assert "qint.lookup" in names(lowered)
    assert reasons(lowered) == {}


def test_a_table_keeps_the_roundings_of_its_chain():
    """The sine of a large square shows the square's last bit."""
    x = np.arange(-128, 128).astype(np.int8)
    agreed(*between("m = Mul(a, a)  c = Sin(m)", x, s=17.3, t=0.01), onnx_reference)


INDICES = {"i": [2, 0], "zero": [0], "one": [1], "end": [9], "last": [-1], "two": [2]}
MOVES = [
    "c = Gather<axis=2>(a, i)",
    "c = Slice(a, one, end, last, two)",
    "b, c = Split<axis=2, num_outputs=2>(a)",
    "b, d = Split<axis=3, num_outputs=2>(a)  c = Mul(b, d)",
    "b = Unsqueeze(a, last)  c = Expand(b, two)",
    "c = DepthToSpace<blocksize=2>(a)",
    "c = Concat<axis=1>(a, a)",
    "c = Resize(a, , factors)",
    "b = Transpose<perm=[0, 1, 3, 2]>(a)  c = MatMul(a, b)",
    "b = Shape(a)  d = Mul(a, a)  c = Reshape(d, b)",
]


@pytest.mark.parametrize("same", [True, False])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
@pytest.mark.parametrize("nodes", MOVES)
def test_moves_and_products_of_activations_touch_no_float(nodes, dtype, same, rng):
    x = codes(rng, (2, 4, 3, 4), dtype)
    model, inputs = between(nodes, x, same, **INDICES, factors=f32([1, 1, 2, 1.5]))
    lowered = agreed(model, inputs, onnx_reference)
    assert reasons(lowered) == {}
    assert not names(lowered) & {"qint.dequantize", "qint.quantize"}


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("nodes", MOVES)
def test_per_channel_parameters_follow_a_move_or_stay(nodes, axis, rng):
    inputs = {"x": codes(rng, (2, 4, 3, 4), np.int8)}
    nodes = f"a = DequantizeLinear<axis={axis}>(x, s, z)  {nodes}  y = QuantizeLinear(c, t)"
    grids = {"s": f32([0.5, 0.25, 1, 2]), "z": codes(rng, 4, np.int8), "t": f32(2)}
    model = model_of(nodes, inputs, **grids, **INDICES, factors=f32([1, 1, 2, 1.5]))
    agreed(model, inputs, onnx_reference)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("factors", [(1, 1, 2, 2), (1, 1, 1, 0.6), (1, 1, 1.4, 3)])
@pytest.mark.parametrize(
    "settings",
    [
        'coordinate_transformation_mode="half_pixel"',
        'coordinate_transformation_mode="align_corners"',
        'coordinate_transformation_mode="asymmetric", extrapolation_value=-1.0',
    ],
)
@pytest.mark.parametrize("t", [0.07, 0.0313])
def test_linear_resize_becomes_integer(settings, factors, dtype, t, rng, ort):
    """onnxruntime interpolates in float32, which may move a result by one step."""
    node = f'c = Resize<mode="linear", {settings}>(a, , factors)'
    model, inputs = between(
        node, codes(rng, (3, 2, 5, 5), dtype), s=0.07, t=t, factors=f32(factors)
    )
    lowered = agreed(model, inputs, ort, atol=1)
    assert not names(lowered) & {"qint.dequantize", "qint.quantize"}


def test_a_pad_after_channels_that_share_their_zero_point(rng):
    inputs = {"x": codes(rng, (3, 2), np.uint8)}
    constants = {"s": f32([0.5, 4]), "z": np.uint8([7, 7]), "pads": [1, 0, 2, 0]}
    model = model_of("a = DequantizeLinear(x, s, z) y = Pad(a, pads)", inputs, **constants)
    assert not reasons(agreed(model, inputs, onnx_reference))
