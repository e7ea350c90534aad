"""A matched layer gives what its ops compute, in each form; anything else is refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qopt
from qopt.dialects import qint, tflite, torch
from qopt.dialects.interfaces import Product
from qopt.dialects.layer import NoLayer, match_layer
from qopt.dialects.onnx import layers, microsoft, quantized
from qopt.dialects.onnx.elementwise import AddOp, ClipOp, MulOp, NegOp, ReluOp
from qopt.dialects.onnx.movement import ReshapeOp
from qopt.dialects.program import entry, returned_values, varying_values
from qopt.numerics.quantization import Quantization
from support.described import Draws, build, computed, finished, product_sums, real_factor
from support.models import model_of

IMAGE = (1, 4, 2, 2)
FUNCTIONS = {
    **dict.fromkeys((AddOp, microsoft.QLinearAddOp, torch.AddOp), np.add),
    MulOp: np.multiply,
    layers.GlobalAveragePoolOp: lambda x: x.mean((2, 3), keepdims=True),
    ReshapeOp: np.ravel,
    **dict.fromkeys((quantized.DequantizeLinearOp, torch.DequantizeOp), np.positive),
}


def real(d, shape, axis=None):
    """Dequantized in either dialect."""
    sizes = () if axis is None else (shape[axis], *[1] * (len(shape) - 1 - axis))
    if d.pick(False, True):
        quant = d.quant(sizes)
        return build(torch.DequantizeOp, [d.codes(shape)], (shape, np.float32), quant=quant).result
    operands = [d.codes(shape), *d.parameters(sizes[:1])]
    return build(quantized.DequantizeLinearOp, operands, axis=axis).result


def bias(d):
    return d.pick(d.floats(3), real(d, (3,)), real(d, (3,), 0))


def matmul(d):
    return build(layers.MatMulOp, [d.pick(real(d, (2, 4)), d.floats((2, 4))), real(d, (4, 3), 1)])


def operator(d, *rest, **options):
    factors = [d.codes((2, 4)), *d.parameters(), d.codes((4, 3)), *d.parameters((3,))]
    return build(microsoft.QGemmOp, [*factors, *rest], **options)


def fused_add(d, **options):
    grids = {"a_quant": d.quant(), "b_quant": d.quant()}
    result = None if "y_quant" in options else ((5,), np.float32)
    return build(torch.AddOp, [d.codes(5), d.codes(5)], result, **grids, **options)


FLOAT_FORMS = {
    "conv": lambda d: build(
        layers.ConvOp, [real(d, IMAGE), real(d, (3, 4, 1, 2), 0), d.maybe(bias(d))]
    ),
    "transposed conv": lambda d: build(
        layers.ConvTransposeOp, [real(d, IMAGE), real(d, (4, 3, 1, 2), 1), d.maybe(bias(d))]
    ),
    "gemm": lambda d: build(
        layers.GemmOp, [real(d, (2, 4)), real(d, (3, 4), 0), bias(d)], transB=True, alpha=2, beta=4
    ),
    "matmul": matmul,
    "matmul, then a bias": lambda d: build(AddOp, [matmul(d).result, bias(d)]),
    "a bias, then matmul": lambda d: build(AddOp, [bias(d), matmul(d).result]),
    "add": lambda d: build(AddOp, [real(d, IMAGE), real(d, IMAGE, 1)]),
    "mul": lambda d: build(MulOp, [real(d, IMAGE), d.floats(())]),
    "pool": lambda d: build(layers.GlobalAveragePoolOp, [real(d, IMAGE)]),
    "move": lambda d: build(ReshapeOp, [real(d, IMAGE), np.array([-1])]),
    "requantize": lambda d: real(d, IMAGE).owner,
    "operator": lambda d: operator(d, d.codes(3, np.int32), alpha=0.5),
    "fused": fused_add,
}
CODE_FORMS = {
    "operator": lambda d: operator(d, d.codes(3, np.int32), *d.parameters(), alpha=0.5),
    "operator add": lambda d: build(
        microsoft.QLinearAddOp,
        [d.codes(5), *d.parameters(), d.codes(5), *d.parameters(), *d.parameters()],
    ),
    "fused": lambda d: fused_add(d, y_quant=d.quant(), min=0.0),
    "integer": lambda d: build(
        quantized.MatMulIntegerOp, [d.codes((2, 4)), d.codes((4, 3)), d.zeros()]
    ),
}


def assert_matches(output):
    layer = match_layer(output)
    if isinstance(layer.main, Product):
        value = product_sums(layer.main, *layer.operands)
    else:
        value = FUNCTIONS[type(layer.main)](*map(real_factor, layer.operands))
    expected = finished(value + layer.real_bias(), layer.clamp, layer.result)
    assert np.array_equal(expected, computed(output))


@pytest.mark.parametrize("form", FLOAT_FORMS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_a_float_op_with_or_without_a_clamp_and_a_quantize(form, seed):
    d = Draws(seed)
    value = FLOAT_FORMS[form](d).result
    clip = build(ClipOp, [value, d.maybe(np.array(-1, np.float32)), np.array(1.5, np.float32)])
    value = d.pick(value, build(ReluOp, [value]).result, clip.result)
    onnx = build(quantized.QuantizeLinearOp, [value, *d.parameters()])
    assert_matches(
        d.pick(value, onnx.result, build(torch.QuantizeOp, [value], quant=d.quant()).result)
    )


@pytest.mark.parametrize("form", CODE_FORMS)
def test_an_op_that_gives_integers(form):
    assert_matches(CODE_FORMS[form](Draws(0)).result)


def lstm_sum(d):
    grids = {"x_quant": d.quant(), "w_quant": Quantization(d.scales(), np.zeros((), np.int8))}
    operands = [d.codes((2, 4)), d.codes((4, 3)), None, d.codes((2, 3), np.int16)]
    return build(tflite.LstmProductOp, operands, y_quant=tflite.GATE_SUM, **grids)


REFUSED = [
    ("none of its operands", lambda d: build(layers.MatMulOp, [d.floats((2, 2))] * 2)),
    ("none of its operands", lambda d: build(ReluOp, [CODE_FORMS["operator"](d).result])),
    ("none of its operands", lambda d: build(AddOp, [matmul(d).result, matmul(d).result])),
    ("none of its operands", lambda d: build(AddOp, [FLOAT_FORMS["gemm"](d).result, d.floats(3)])),
    ("after a clamp", lambda d: build(ReluOp, [fused_add(d, max=1.0).result])),
    ("run time", lambda d: build(ClipOp, [real(d, IMAGE), build(NegOp, [d.floats(())]).result])),
    ("lowered", lambda d: build(qint.MatMulOp, [d.codes((2, 2))] * 2, ((2, 2), np.int32))),
    ("another product", lstm_sum),
    (
        "grid itself",
        lambda d: build(
            microsoft.DynamicQuantizeMatMulOp, [d.floats((2, 4)), d.codes((4, 3)), d.scales()]
        ),
    ),
]


@pytest.mark.parametrize(("reason", "make"), REFUSED)
def test_what_is_no_layer_is_refused_with_its_reason(reason, make):
    with pytest.raises(NoLayer, match=reason):
        match_layer(make(Draws(0)).result)


@pytest.mark.parametrize("group", [1, 2])
def test_the_accumulator_s_step_follows_the_result_s_channels(group):
    d = Draws(0)
    op = build(layers.ConvTransposeOp, [real(d, IMAGE), real(d, (4, 3, 1, 1), 1)], group=group)
    layer = match_layer(op.result)
    x, w = (factor.grid.stored("scale", computed).ravel() for factor in layer.operands)
    assert layer.accumulator_step().tolist() == [[[step]] for step in [*x * w] * group]


def test_scales_that_vary_within_a_sum_have_no_step():
    d = Draws(0)
    op = build(layers.MatMulOp, [real(d, (2, 3)), real(d, (3, 3), 0)])
    assert match_layer(op.result).accumulator_step() is None


def test_a_grid_that_is_computed_at_run_time():
    nodes = """q, s, z = DynamicQuantizeLinear(x) a = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, sw) y = MatMul(a, v)"""
    x, w = np.ones((2, 4), np.float32), np.ones((4, 3), np.int8)
    function = entry(qopt.load(model_of(nodes, {"x": x}, w=w, sw=np.float32(2))))
    layer = match_layer(*returned_values(function))
    is_varying = set(varying_values(function)).issuperset
    assert [is_varying(factor.grid.operands) for factor in layer.operands] == [True, False]
    assert layer.accumulator_step() is None
