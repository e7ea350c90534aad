"""Errors that are each within their bound are wrong if they lean, and right ones never are."""

import numpy as np
import pytest

import qopt
from qopt.analysis.judging.arithmetic import arithmetic_of
from qopt.analysis.judging.layer import judge_module
from qopt.analysis.judging.leaning_stages import unless_leaning
from qopt.analysis.judging.reference import Reference
from qopt.analysis.judging.verdicts import judge
from qopt.analysis.layers import tiles
from qopt.analysis.layers.cuts import layers_between
from qopt.dialects.program import entry, input_ports
from qopt.numerics.targets import Target
from support.models import model_of, run_onnxruntime

f16, f32 = np.float16, np.float32
PASSING = ("exact", "rounding")
ROWS, TERMS, CHANNELS = 96, 1024, 16


def judged(model, x, got):
    return judge_module(qopt.load(model), {"x": x}, got)[0]


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def regular(kind, shape=(ROWS, TERMS)):
    noise, random = normal(shape), np.random.default_rng(1)
    return {
        "noise": noise,
        "flat": np.full(shape, 1.3),
        "one row": np.broadcast_to(noise[0], shape),
        "two rows": noise[np.arange(shape[0]) % 2],
        "nearly one row": np.where(random.random(shape) < 0.01, noise, noise[0]),
        "specks": np.where(random.random(shape) < 0.01, noise, 0.7),
        "two values": np.sign(noise) * 0.9,
        "positive": np.abs(noise),
        "padded": noise * (np.arange(shape[0]) < 3)[:, None],
        "outlier": np.where(np.arange(shape[1]) == 5, 200, noise),
    }[kind]


KINDS = ["noise", "flat", "one row", "two rows", "nearly one row", "specks", "two values"]
KINDS += ["positive", "padded", "outlier"]
WEIGHT = (normal((TERMS, CHANNELS), 2) / 32).astype(f16)


def running_product(x, w):
    """Every product and every partial sum is rounded to the operands' type."""
    total = np.zeros((len(x), w.shape[1]), x.dtype)
    for column, row in zip(x.T, w, strict=True):
        total += column[:, None] * row
    return total


def half_product(kind="noise"):
    x = regular(kind).astype(f16)
    return model_of("y = MatMul(x, w)", {"x": x}, w=WEIGHT), x, f32(x) @ f32(WEIGHT)


@pytest.mark.parametrize("kind", KINDS)
def test_right_float16_sums_are_never_accused(kind):
    model, x, y = half_product(kind)
    assert judged(model, x, f16(y)).verdict in PASSING
    assert judged(model, x, f16(y * (1 + 2**-10))).verdict in PASSING  # Two scales, each rounded.
    assert judged(model, x, running_product(x, WEIGHT)).verdict != "wrong"


def test_a_float16_running_sum_gets_a_verdict():
    model, x, _ = half_product()
    y = running_product(x, WEIGHT)
    assert judged(model, x, y).verdict == "rounding"
    assert judged(model, x, y * f16(1.02)).verdict == "wrong"


@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        (lambda y: y * 1.02, "the results are 2.00% too large on average"),
        (lambda y: y * 0.985, "the results are 1.50% too small on average"),
        (lambda y: y + 0.02, "the results are 0.02 too high on average"),
        (
            lambda y: y * np.where(np.arange(CHANNELS) == 3, 1.04, 1),
            "the results at index 3 of axis 1 are 4.00% too large on average",
        ),
    ],
)
def test_a_lean_inside_the_bound_is_wrong(fault, sentence):
    model, x, y = half_product()
    found = judged(model, x, f16(fault(y)))
    assert found.verdict == "wrong"
    assert sentence in found.detail


def test_a_lean_is_seen_in_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MOST_ELEMENTS", 2**14)
    model, x, y = half_product()
    assert judged(model, x, f16(y * 1.0005)).verdict == "rounding"
    assert "2.00% too large" in judged(model, x, f16(y * 1.02)).detail


@pytest.mark.parametrize("kind", KINDS)
def test_four_bit_weights_in_float16(peer_module, kind):
    x, random = regular(kind, (4, TERMS)).astype(f16), np.random.default_rng(3)
    model = model_of(
        "y = com.microsoft.MatMulNBits<K = 1024, N = 64, block_size = 32>(x, codes, scales)",
        {"x": x},
        codes=random.integers(0, 256, (64, 32, 16), np.uint8),
        scales=f16(random.uniform(0.005, 0.01, 64 * 32)),
    )
    y = run_onnxruntime(peer_module("onnxruntime"), model, {"x": x})
    assert judged(model, x, y).verdict in PASSING
    assert judged(model, x, y * f16(1.02)).verdict not in PASSING
    assert kind != "noise" or judged(model, x, y * f16(1.03)).verdict == "wrong"


def wide_codes(x):
    """A product whose float32 sums may be more than a step off, and its real value in steps."""
    x, w, step = f32(x), f32(WEIGHT), f32(2**-12)
    model = model_of("m = MatMul(x, w) y = QuantizeLinear(m, s, z)", {"x": x}, w=w, s=step, z=ZERO)
    return model, x, np.float64(x) @ np.float64(w) / step


ZERO = np.int16(0)


def test_a_floor_is_wrong_where_the_bound_is_over_a_step():
    model, x, steps = wide_codes(normal((128, TERMS)))
    assert "steps too low on average" in judged(model, x, np.int16(np.floor(steps))).detail


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "outlier"])
def test_any_float32_sum_and_tie_rule_may_lead_to_codes(kind):
    model, x, _ = wide_codes(regular(kind))
    steps = running_product(x, f32(WEIGHT)) * 2.0**12
    for codes in (np.floor(steps + 0.5), np.trunc(steps + np.copysign(0.5, steps))):
        assert judged(model, x, np.int16(codes)).verdict in PASSING


def test_ties_may_all_go_one_way_in_float16():
    x = f16(np.random.default_rng(0).integers(-200, 200, (64, 64)) / 2)
    model = model_of("m = Add(x, x) y = QuantizeLinear(m, s, z)", {"x": x}, s=f16(2), z=np.int8(0))
    for codes in (np.floor(x + 0.5), np.trunc(x + np.copysign(0.5, x))):
        assert judged(model, x, np.int8(codes)).verdict == "rounding"


@pytest.mark.parametrize(("total", "is_wrong"), [(255, False), (300, True)])
def test_a_bound_applies_before_saturation(total, is_wrong):
    x = f16([[1000, total - 1000]])  # The bound is three steps.
    nodes = "m = MatMul(x, w) y = QuantizeLinear(m, s)"
    model = model_of(nodes, {"x": x}, w=f16([[1], [1]]), s=f16(1))
    assert (judged(model, x, np.uint8([[254]])).verdict == "wrong") == is_wrong


def test_a_relu_cuts_the_error():
    x = f16([[1000, -1100]])
    model = model_of("m = MatMul(x, w) y = Relu(m)", {"x": x}, w=f16([[1], [1]]))
    assert judged(model, x, f16([[0.5]])).verdict == "wrong"


def test_a_steady_running_sum_leans_and_is_right():
    x = np.full((1, 48000), 1.2975, f32)
    model = model_of("y = CumSum(x, axis)", {"x": x}, axis=np.int64(1))
    y = np.cumsum(x, 1, f32)
    assert judged(model, x, np.nextafter(y, 0)).verdict == "rounding"
    assert judged(model, x, y * f32(1.02)).verdict == "wrong"


def test_a_long_sum_of_distinct_terms_may_not_lean():
    x = f32(normal((128, 4000)))
    model = model_of("y = ReduceSum(x, axes)", {"x": x}, axes=np.int64([1]))
    y = np.cumsum(x, 1, f32)[:, -1:]
    assert judged(model, x, y).verdict in PASSING
    assert "0.05% too large on average" in judged(model, x, y * f32(1.0005)).detail


def litert_layers(dtype, depth, rows=64, width=32):
    """Multipliers of about a third, so that the first of two roundings is worth a quarter step."""
    from support.tflite import File

    file, random = File(), np.random.default_rng(4)
    y = file.input((rows, width), dtype, (1.0, 0))
    for _ in range(depth):
        weight = file.constant(np.int8(random.integers(-1, 2, (width, width))), quant=(0.3, 0))
        result = file.tensor((rows, width), dtype, (1.0, 0))
        y = file.op("FULLY_CONNECTED", [y, weight, None], result, "FullyConnected")
    return file.finish(y)


@pytest.mark.parametrize("resolver", ["BUILTIN_REF", "AUTO"])
@pytest.mark.parametrize(("dtype", "size"), [("int8", 12), ("int16", 2000)])
@pytest.mark.parametrize("depth", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_litert_is_never_accused(peer_module, resolver, dtype, size, depth):
    peer_module("ai_edge_litert")
    from qopt.analysis.litert_allowances import XNNPACK
    from support.tflite import load, run_litert

    data = litert_layers(dtype, depth)
    module = load(data)
    (name,) = (port.name for port in input_ports(entry(module)))
    for kind in KINDS:
        x = np.clip(regular(kind, (64, 32)) * size, -9 * size, 9 * size).astype(dtype)
        (y,) = run_litert(data, [x], resolver)
        found = judge_module(module, {name: x}, y, XNNPACK)[0]
        # Three layers as one window may be too chaotic for a verdict.
        assert found.verdict in PASSING or (depth, found.verdict) == (3, "unjudged"), kind


def test_a_lean_of_a_pass_is_wrong():
    model, x, y = half_product()
    function = entry(qopt.load(model))
    piece = layers_between(function, [])[0].source
    written = piece.trace({function.args[0]: x})
    arithmetic = arithmetic_of(piece, Target(name=""), piece)
    reference = Reference(piece, written, set())

    def verdicts(got):
        found = judge(got, reference, written[piece.output], arithmetic)
        leaning = unless_leaning(piece, written, got, arithmetic, (found, reference.expected))
        return found.verdict, leaning[0].verdict

    assert verdicts(running_product(x, WEIGHT)) == ("rounding", "rounding")
    assert verdicts(f16(y * 1.02)) == ("rounding", "wrong")
