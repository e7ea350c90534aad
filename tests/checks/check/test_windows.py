"""Slices of many ops: a right peer passes, and a fault is wrong however loose the bound is."""

import numpy as np
import pytest

import qopt
from qopt.analysis.judging.layer import judge_layer, judge_module
from qopt.analysis.layers.cuts import layers_between
from qopt.dialects.program import body_ops, entry
from support.models import model_of, run_onnxruntime

f32 = np.float32
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (2, 8, 64)).astype(f32)
CONSTANTS = {
    "w": RANDOM.normal(0, 0.125, (64, 64)).astype(f32),
    "wq": RANDOM.integers(-63, 64, (64, 64), np.int8),
    "packed": RANDOM.integers(0, 256, (64, 2, 16), np.uint8),
    "blocks": RANDOM.uniform(0.02, 0.04, 128).astype(f32),
    "g": np.linspace(0.5, 2, 64, dtype=f32),
    "c": np.linspace(0.5, 2, 8, dtype=f32),
    "mask": f32([0] * 6 + [-3.4e38, -np.inf]),
    "s": f32(0.0625),
    "t": f32(0.003),
    "fine": f32(1 / 256),
    "z": np.uint8(128),
    "zero": np.uint8(0),
    "two": f32(2),
    "eight": f32(8),
    "last": np.int64([-1]),
    "k": np.int64([3]),
    "wider": f32([1, 1, 1.7]),
}
PASSING = ("exact", "rounding")
MIXED = "a = MatMul(x, w) "
DEQUANTIZED = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) "
DYNAMIC = (
    "q, qs, qz = DynamicQuantizeLinear({}) i = MatMulInteger(q, wq, qz) f = Cast<to = 1>(i) "
    "both = Mul(qs, t) m = Mul(f, both) "
)
N_BITS = (
    "com.microsoft.MatMulNBits<K = 64, N = 64, block_size = 32, accuracy_level = {}>"
    "(x, packed, blocks) "
)
LAYER_NORM = (
    "mean = ReduceMean(a, last) d = Sub(a, mean) p = Pow(d, two) v = ReduceMean(p, last) "
    "e = Add(v, fine) r = Sqrt(e) n = Div(d, r) y = Mul(n, g)"
)
ATTENTION = (
    "sh = Shape(m) h = Reshape(m, sh) ht = Transpose<perm = [0, 2, 1]>(h) l = MatMul(x, ht) "
    "d = Div(l, eight) e = Add(d, mask) p = Softmax(e) y = MatMul(p, h)"
)
ON_A = [
    *(f"y = {op}(a)" for op in ("Softmax", "LogSoftmax", "Gelu", "Sin", "LpNormalization")),
    *(f"y = Reduce{op}(a, last)" for op in ("Max", "Min", "L2", "LogSumExp", "SumSquare", "Mean")),
    "b = Abs(a) y = ReduceLogSum(b, last)",
    "y = LayerNormalization(a, g, g)",
    "y = InstanceNormalization(a, c, c)",
    "y = GroupNormalization<num_groups = 2>(a, c, c)",
    "y = BatchNormalization(a, c, c, c, c)",
    "b = Unsqueeze(a, last) y = LRN<size = 3, alpha = 0.5>(b)",
    'y = Resize<mode = "linear">(a, , wider)',
    "y, i = TopK(a, k)",
    "y, i = MaxPool<kernel_shape = [2]>(a)",
    "b = Greater(a, t) y = Where(b, a, g)",
    "y = Trilu(a)",
    "b = Div(a, two) e = Erf(b) f = Add(e, two) y = Mul(a, f)",
    LAYER_NORM,
]


def build(nodes, x=X, dtype=f32):
    words = set(nodes.translate(str.maketrans("(),", "   ")).split())
    used = {k: v.astype(dtype) if v.dtype == f32 else v for k, v in CONSTANTS.items() if k in words}
    inputs = {"x": x.astype(dtype)}
    return model_of(nodes, inputs, **used), inputs


@pytest.fixture
def verdicts(peer_module):
    """For what onnxruntime gives, and for that times `fault`."""

    def judge(nodes, fault, dtype=f32):
        model, inputs = build(nodes, dtype=dtype)
        got, module = run_onnxruntime(peer_module("onnxruntime"), model, inputs), qopt.load(model)
        nudged = np.nextafter(got, dtype(np.inf)) if dtype == f32 else got
        right = [judge_module(module, inputs, y)[0].verdict for y in (got, nudged)]
        return right, judge_module(module, inputs, got * dtype(fault))[0].verdict

    return judge


@pytest.mark.parametrize("nodes", [first + rest for first in (MIXED, DEQUANTIZED) for rest in ON_A])
def test_inherited_error_holds_and_bites(verdicts, nodes):
    (right, nudged), faulty = verdicts(nodes, 1.002)
    assert right in PASSING
    assert nudged in PASSING or "Where" in nodes or "Trilu" in nodes  # They copy exact values.
    assert faulty == "wrong"


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        (DYNAMIC.format("x") + ATTENTION, 1.005),
        (MIXED + DYNAMIC.format("a") + "y = Add(m, g)", 1.02),
        ("y = com.microsoft.DynamicQuantizeMatMul(x, wq, t)", 1.002),
        (
            "q, qs, qz = DynamicQuantizeLinear(x) "
            "y = com.microsoft.MatMulIntegerToFloat(q, wq, qs, t, qz)",
            1.002,
        ),
        ("v = DequantizeLinear(wq, t) y = MatMul(x, v)", 1.002),
        *(("y = " + N_BITS.format(level), 1.001) for level in (0, 1)),
        *(("y = " + N_BITS.format(level), 1.05) for level in (2, 3, 4)),
        ("b = " + N_BITS.format(4) + "a = Add(b, x) " + LAYER_NORM, 1.05),
        (
            "q = QuantizeLinear(x, s, z) "
            "p = com.microsoft.QLinearSoftmax<axis = -1, opset = 13>(q, s, z, fine, zero) "
            "y = DequantizeLinear(p, fine)",
            1.002,
        ),
    ],
)
def test_quantized_windows(verdicts, nodes, fault):
    right, faulty = verdicts(nodes, fault)
    assert set(right) <= set(PASSING)
    assert faulty == "wrong"


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MatMul(x, w)",
        "y = Softmax(x)",
        "y = LayerNormalization(x, g, g)",
        "y = " + N_BITS.format(0),
        MIXED + "b = Div(a, two) e = Erf(b) y = Mul(a, e)",
        "b = MatMul(x, w) a = Add(b, x) " + LAYER_NORM,
    ],
)
def test_float16(verdicts, nodes):
    (right, _), faulty = verdicts(nodes, 1.1, np.float16)
    assert right in PASSING
    assert faulty == "wrong"


def test_only_accuracy_level_4_lets_a_peer_quantize_activations():
    model, inputs = build("y = " + N_BITS.format(4))
    blocks = X.reshape(2, 8, 2, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    rounded = (np.rint(blocks / scales) * scales).reshape(X.shape)
    got = qopt.run(qopt.load(model), {"x": rounded})["y"]
    for level, verdict in ((4, "rounding"), (0, "wrong")):
        module = qopt.load(build("y = " + N_BITS.format(level))[0])
        assert judge_module(module, inputs, got)[0].verdict == verdict


def test_a_mask_made_in_the_window_adds_no_error(peer_module):
    nodes = "m = Cast<to = 1>(kept) off = Sub(one, m) low = Mul(off, least) e = Add(x, low)"
    inputs = {"x": X[..., :8], "kept": np.int64([1] * 6 + [0] * 2)}
    model = model_of(nodes + " y = Softmax(e)", inputs, one=f32(1), least=np.finfo(f32).min)
    got, module = run_onnxruntime(peer_module("onnxruntime"), model, inputs), qopt.load(model)
    assert judge_module(module, inputs, got)[0].verdict in PASSING
    assert judge_module(module, inputs, got * f32(1.001))[0].verdict == "wrong"


def test_a_bound_as_large_as_the_signal_excuses_nothing(peer_module):
    nodes = "h0 = Identity(x) " + " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(10))
    model, inputs = build(nodes + " y = Identity(h10)")
    got, module = run_onnxruntime(peer_module("onnxruntime"), model, inputs), qopt.load(model)
    assert judge_module(module, inputs, got)[0].verdict in PASSING
    for fault in (-1, 0, 1.01, 1.0001):
        assert judge_module(module, inputs, got * f32(fault))[0].verdict == "wrong"


@pytest.mark.parametrize(
    "choice", ["y = ArgMax(a)", "v, y = TopK(a, one)", "v, y = MaxPool<kernel_shape = [3]>(a)"]
)
def test_an_index_may_flip_only_between_near_equals(choice):
    def verdict(first, x, index):
        inputs = {"x": f32(x).reshape((1, 1, 3) if "Pool" in choice else 3)}
        module = qopt.load(model_of(f"a = {first}(x) {choice}", inputs, one=np.int64([1])))
        got = np.full_like(qopt.run(module, inputs)["y"], index)
        return judge_module(module, inputs, got)[0].verdict

    near = [1, 1 + 2**-23, 0]
    assert verdict("Identity", near, 0) == "wrong"
    assert verdict("Exp", near, 0) == "unjudged"
    assert verdict("Exp", [1, 1.001, 0], 0) == "wrong"


def test_a_dynamic_quantize_is_judged_on_the_peers_own_grid():
    x = f32([-127.5, 0.25, 3.75, 127.5])  # The scale is 1, and the zero point is a tie.
    nodes = "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"
    function = entry(qopt.load(model_of(nodes, {"x": x})))
    results = body_ops(function)[0].results

    def verdicts(codes, scale, zero_point):
        got = dict(
            zip(
                results,
                (np.uint8(codes), np.array(f32(scale)), np.array(np.uint8(zero_point))),
                strict=True,
            )
        )
        for layer in layers_between(function, results)[:3]:
            written, output = layer.source.trace({function.args[0]: x}), layer.source.output
            others = {value: array for value, array in got.items() if value is not output}
            yield judge_layer(layer, written, got[output], siblings=others)[0].verdict

    assert list(verdicts([0, 127, 131, 255], 1, 127)) == ["exact", "exact", "rounding"]
    assert list(verdicts([0, 128, 131, 255], 1, 127)) == ["wrong", "exact", "rounding"]
    assert list(verdicts([0, 126, 130, 254], 1, 126)) == ["exact", "exact", "wrong"]
    assert list(verdicts([64, 128, 130, 192], 2, 128)) == ["exact", "wrong", "exact"]


@pytest.mark.parametrize("layer", ["m = Gemm(a, v, b)", "p = MatMul(a, v) m = Add(p, b)"])
def test_a_float_bias_excuses_only_its_own_rounding_and_one_step(layer):
    def verdict(step, codes):
        inputs = {"x": np.uint8([[0], [1]])}
        nodes = f"a = DequantizeLinear(x, s) v = DequantizeLinear(w, s) {layer} "
        grids = {"s": f32(2), "t": f32(step), "w": np.int8([[3]]), "b": f32([21.4])}
        model = model_of(nodes + "y = QuantizeLinear(m, t)", inputs, **grids)
        return judge_module(qopt.load(model), inputs, np.uint8(codes)[:, None])[0].verdict

    # The accumulator's step is 4, so 21.4 and 33.4 become 20 and 32.
    assert verdict(2, [11, 17]) == "exact"
    assert verdict(2, [10, 16]) == "rounding"
    assert verdict(2, [12, 18]) == "wrong"
    assert verdict(0.25, [80, 128]) == "wrong"
    assert verdict(0.25, [85, 133]) == "wrong"
