"""A fused op in half precision neither overflows nor rounds between its steps."""

import numpy as np
import pytest

import qopt
from support.fused import Input, Seeded, fused

r = Seeded()


def half(*shape, times=1, plus=0):
    return (r(*shape) * times + plus).astype(np.float16)


def run(op, operands, **options):
    model, inputs = fused(op, [Input(operands[0]), *operands[1:]], **options)
    return list(qopt.Interpreter(qopt.load(model), engine="numpy").run(inputs).values())


def standard(opset, **attributes):
    return {"domain": "", "opset": opset, **attributes}


LARGE, TOKENS = half(1, 2, 8, times=5000, plus=-40000), half(1, 3, 8, times=400)
IMAGE, IDS = half(1, 2, 3, 3, times=500), np.int32([[0, 1]])
LEAKY = {"activation": "LeakyRelu"}
CASES = {
    "SkipLayerNormalization": ([half(1, 2, 8, plus=1000), half(1, 2, 8, times=0.1), half(8)], {}),
    "SkipSimplifiedLayerNormalization": ([LARGE, LARGE, half(8)], {}),
    "EmbedLayerNormalization": ([IDS, None, LARGE[0], LARGE[0], None, half(8), half(8)], {}),
    "BiasGelu": ([LARGE, LARGE[0, 0]], {}),
    "FastGelu": ([LARGE, LARGE[0, 0]], {}),
    "QuickGelu": ([half(20, plus=-4)], {}),
    "FusedMatMul": ([TOKENS, TOKENS], {"transB": 1, "alpha": 0.001}),
    "FusedGemm": ([LARGE[0], abs(half(8, 2))], {**LEAKY, "activation_alpha": 0.01}),
    "FusedConv": ([-abs(IMAGE), abs(IMAGE)], {**LEAKY, "activation_params": [0.001]}),
    "Attention": ([TOKENS, half(8, 24), half(24)], {"num_heads": 2, "unidirectional": 1}),
    "MultiHeadAttention": ([TOKENS] * 3, {"num_heads": 2}),
    "Gemm": ([TOKENS, TOKENS[0]], standard(29, transB=1, alpha=0.001)),
    "MeanVarianceNormalization": ([IMAGE], standard(13)),
    "LpPool": ([IMAGE], standard(18, kernel_shape=[2, 2])),
}


@pytest.mark.parametrize("op", CASES)
def test_half_precision_is_float32_rounded_once(op):
    operands, options = CASES[op]
    wide = [x if x is None or x is IDS else x.astype(np.float32) for x in operands]
    (found,), (expected,) = run(op, operands, **options), run(op, wide, **options)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, expected.astype(np.float16), strict=True)


def test_a_skip_norms_statistics_stay_float32():
    x = np.float16([[[1, 3]]])
    results = run("SkipLayerNormalization", [x, x, np.float16([1, 1])], outputs="ymit")
    assert [y.dtype.itemsize for y in results] == [2, 4, 4, 2]
    assert [y.ravel().tolist() for y in results] == [[-1, 1], [4], [0.5], [2, 6]]


@pytest.mark.parametrize(
    ("op", "opset"),
    [("SimplifiedLayerNormalization", 17), ("LayerNormalization", 16), ("RMSNormalization", 23)],
)
def test_a_norm_has_the_type_of_its_scale(op, opset):
    (y,) = run(op, [np.float16([[-2, 2]]), np.float32([1e6, 0.1])], **standard(opset, epsilon=0.0))
    np.testing.assert_array_equal(y, np.float32([[-1e6, 0.1]]), strict=True)


def test_onnxruntimes_quantize_divides_in_float32():
    (y,) = run("QuantizeLinear", [np.float16([3002]), np.float16(0.375), np.int16(0)])
    assert y == 8005  # float16 has only multiples of 4 there.


def test_attention_over_more_keys_than_float16_can_count():
    ones = np.ones((1, 1, 2**16, 1), np.float16)
    assert run("Attention", [ones[:, :, :1], ones, ones], **standard(23)) == [1]
