"""`qopt lint`. Where it claims a proof, the worst input is run to see whether it holds."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import qopt
from support.models import model_of

F, U8, I8 = np.float32, np.uint8, np.int8


@pytest.fixture
def lint(qopt_main):
    def lint(model, target="integer", id=None):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, model := "model.onnx")
        outcome = qopt_main("lint", model, "--target", target, "--json", "lint.json")
        assert outcome.status in (0, 1), outcome.err
        findings = json.loads(Path("lint.json").read_text())["findings"]
        assert outcome.status == any(x["severity"] == "error" for x in findings)
        lint.text = outcome.out
        return [x for x in findings if id in (None, x["id"])]

    return lint


def severities(findings):
    return [finding["severity"] for finding in findings]


def dense(w, sw=0.01, sy=1.0, bias=0.0, dtype=U8, layers=1):
    nodes = "".join(
        f"""a{i} = DequantizeLinear({f"q{i - 1}" if i else "x"}, sx, z)
            [layer{i}] s{i} = Gemm(a{i}, real_w, bias)
            q{i} = QuantizeLinear(s{i}, sy, z)"""
        "\n"
        for i in range(layers)
    )
    return model_of(
        f"real_w = DequantizeLinear(w, sw) {nodes} y = Identity(q{layers - 1})",
        {"x": np.zeros((1, len(w)), dtype)},
        w=w,
        sw=F(sw),
        sx=F(1),
        sy=F(sy),
        z=dtype(0),
        bias=F([bias]),
    )


def test_a_healthy_layer_has_proofs_and_no_findings(lint):
    assert lint(dense(np.full((4, 4), 3, I8)), "onnxruntime-avx2") == []
    assert "accumulator-overflow: proved impossible in 1 of 1 layer" in lint.text
    assert "pair-saturation: proved impossible in 1 of 1 layer" in lint.text


def test_the_founding_examples(lint, examples):
    (bias,) = lint(examples / "bias-scale.mlir")
    assert bias["id"] == "bias-scale-mismatch" and "2.75 becomes 3" in bias["message"]
    assert "1.1096" in lint(examples / "multiplier.mlir", id="multiplier-range")[0]["message"]
    for name in ("per-channel", "group-conv", "residual-cnn"):
        assert set(severities(lint(examples / f"{name}.mlir"))) <= {"info"}


@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
@pytest.mark.parametrize("terms", [65793, 65794])  # 2^31 / (255 * 128) is 65793.004.
def test_overflow_is_an_error_exactly_if_the_worst_input_wraps(lint, op, terms):
    shapes = [(1, terms), (terms, 1)] if op == "MatMulInteger" else [(1, terms, 1)] * 2
    x = np.full(shapes[0], 255, U8)
    model = model_of(f"y = {op}(x, w)", {"x": x}, w=np.full(shapes[1], -128, I8))
    wraps = qopt.run(qopt.load(model), [x])["y"].item() != -128 * 255 * terms
    assert wraps == (terms == 65794)
    assert severities(lint(model, id="accumulator-overflow")) == ["error"] * wraps


def test_weights_on_the_padding_prove_nothing(lint):
    x, w = np.zeros((1, 30000, 1), U8), np.full((1, 30000, 3), 127, I8)
    model = model_of("y = ConvInteger<pads = [1, 1]>(x, w)", {"x": x}, w=w)
    assert severities(lint(model)) == ["warning"]


def test_int16_products_overflow_32_bits(lint):
    (found,) = lint(dense(np.full((3, 1), 32767, np.int16), dtype=np.int16))
    assert (found["id"], found["name"]) == ("accumulator-overflow", "layer0")
    assert f"{-32768 * 32767 * 3}, which needs 33 bits" in found["message"]
    assert lint(dense(np.full((2, 1), 32767, np.int16), dtype=np.int16)) == []


@pytest.mark.parametrize("target", ["integer", "onnxruntime"])
def test_the_bias_counts_toward_overflow(lint, target):
    model = dense(np.full((4, 1), 100, I8), sw=1, sy=2**24, bias=2**31 - 2**16)
    assert severities(lint(model, target, "accumulator-overflow")) == ["warning"]
    assert f"a sum of {2**31 - 2**16 + 4 * 100 * 255}" in lint.text


def test_a_sum_of_open_length_says_how_long_it_may_be(lint):
    model = model_of("t = Transpose(x) y = MatMulInteger(t, x)", {"x": np.zeros((2, 2), U8)}, True)
    (found,) = lint(model)
    assert found["severity"] == "info" and f"any {2**31 // 255**2} products" in found["message"]


@pytest.mark.parametrize("column", [[64, 64, 0], [64, 65, 0], [127, -128, 127], [0, 127, 127]])
def test_pair_saturation_is_found_exactly_if_the_worst_input_shows_it(lint, column):
    w = I8(column)[:, None]
    x = U8(255 * (w.T > 0))
    model = model_of("y = MatMulInteger(x, w)", {"x": x}, w=w)
    got = qopt.run(qopt.lower(qopt.load(model), "onnxruntime-avx2"), [x])["y"]
    saturates = got.item() != (x.astype(int) @ w).item()
    assert saturates == (column == [64, 65, 0])
    for target, severity in (("onnxruntime-avx2", ["warning"]), ("integer", ["info"])):
        assert severities(lint(model, target, "pair-saturation")) == severity * saturates
    assert lint(model, "onnxruntime") == []


def test_every_refused_layer_is_listed(lint):
    model = dense(np.eye(2, dtype=I8), sw=300, dtype=I8, layers=5)
    found = lint(model, "xnnpack", "multiplier-range")
    assert [(x["name"], x["severity"]) for x in found] == [(f"layer{i}", "error") for i in range(5)]
    assert lint.text.count("refuses a multiplier of 300") == 5
    assert lint.text.count("choose another target") == 1


def test_a_flushed_multiplier_and_a_constant_output(lint):
    found = lint(dense(np.eye(2, dtype=I8), sw=1e-11, dtype=I8), "tosa")
    warnings = {x["id"] for x in found if x["severity"] != "info"}
    assert warnings == {"multiplier-range", "range-destroys-signal"}


@pytest.mark.parametrize(("target", "severity"), [("integer", "warning"), ("onnxruntime", "error")])
def test_a_bias_beyond_int32_is_an_error_where_it_is_clipped(lint, target, severity):
    model = dense(np.eye(2, dtype=I8), sw=1e-9, bias=100)
    assert severities(lint(model, target, "bias-overflow")) == [severity]


@pytest.mark.parametrize(
    ("scale", "severity"), [(0, "warning"), (1e-42, "warning"), (-1, "warning"), (np.inf, "error")]
)
def test_degenerate_scales(lint, scale, severity):
    found = lint(dense(np.eye(2, dtype=I8), sw=[1, scale]), id="degenerate-scale")
    assert severities(found) == [severity] and "channel 1" in found[0]["message"]


def test_unusable_input_is_refused(qopt_main, examples):
    for scale in (0, np.nan):
        onnx.save(dense(np.eye(2, dtype=I8), sy=scale), "model.onnx")
        assert qopt_main("lint", "model.onnx").is_refusal("cannot quantize with a scale")
    assert qopt_main("lint", examples / "multiplier.mlir", "--target", "z80").is_refusal("z80")


def attention(tmp_path, peer_module, huge, factor=1.0, **options):
    """A block that onnxruntime's min-max quantizer has been over."""
    quantization = peer_module("onnxruntime.quantization")
    random = np.random.default_rng(0)
    samples = [
        {"x": F(random.normal(size=(6, 8)) * factor), "keep": F(np.arange(6) < n)} for n in (3, 5)
    ]
    nodes = """[project] q = MatMul(x, w) k = Transpose(q) [score] scores = MatMul(q, k)
        drop = Sub(one, keep) [mask] bias = Mul(drop, huge) [masked] logits = Add(scores, bias)
        [softmax] p = Softmax(logits) [mix] y = MatMul(p, x)"""
    w = F(random.normal(size=(8, 8)) / 4 / factor)
    model = model_of(nodes, samples[0], w=w, one=F(1), huge=F(huge))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, (6, 8)))
    del model.opset_import[1]

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return samples.pop() if samples else None

    quantization.quantize_static(model, path := tmp_path / "block.onnx", Reader(), **options)
    return path


@pytest.mark.parametrize("huge", [-1e4, -1e9, np.finfo(F).min])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantized_mask_is_an_error(lint, tmp_path, peer_module, huge, form):
    form = peer_module("onnxruntime.quantization").QuantFormat[form]
    block = attention(tmp_path, peer_module, huge, quant_format=form)
    found = lint(block, id="range-destroys-signal")
    errors = {x["name"].removesuffix("_quant") for x in found if x["severity"] == "error"}
    assert errors == {"mask", "masked"}


@pytest.mark.parametrize(
    "options",
    [{"huge": -30, "factor": 1e12}, {"huge": -1e9, "nodes_to_exclude": ["masked", "softmax"]}],
)
def test_a_large_scale_alone_is_harmless(lint, tmp_path, peer_module, options):
    assert lint(attention(tmp_path, peer_module, **options), id="range-destroys-signal") == []
    assert "stays-float" in lint.text
