"""LiteRT's and tflite-micro's integer kernels, on files of one op."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.passes.list_float_ops import float_ops, unverified_ops
from qopt.passes.lowering.nonlinear import softmax
from qopt.passes.lowering.nonlinear.site import Site
from support.backends import families, single_ops

ABSENT = {
    "tflite": "hard_swish-int16 prelu-int16 concat-int8 concat-int16 batch_matmul-uint8 "
    "plain_matmul-uint8",
    "tflite-micro": "hard_swish-int16 prelu-int16 concat-int8 concat-int16 bilinear-int16 "
    "relu6-int8 relu6-int16",
}
CASES = [
    pytest.param(target, family, dtype, id=f"{target}-{name}")
    for target, dtypes in (("tflite", "int8 uint8 int16"), ("tflite-micro", "int8 int16"))
    for family in families.FAMILIES
    for dtype in dtypes.split()
    if (name := f"{family.__name__}-{dtype}") not in ABSENT[target].split()
]


@pytest.fixture
def load(tmp_path, peer_module):
    peer_module("ai_edge_litert")

    def loaded(case):
        (path := tmp_path / "op.tflite").write_bytes(single_ops.flatbuffer(case))
        return qopt.load(path)

    return loaded


def draw(family, dtype, seed=0):
    return family(np.random.default_rng(seed), np.dtype(dtype).type)


def assert_same_bits(module, case, target):
    lowered = qopt.lower(module, target)
    (got,) = qopt.run(lowered, case.inputs).values()
    np.testing.assert_array_equal(got, single_ops.run(case, target))
    assert not unverified_ops(lowered)
    return lowered


@pytest.mark.parametrize(("target", "family", "dtype"), CASES)
def test_same_bits_in_integers(target, family, dtype, load, peer_module):
    if target == "tflite-micro":
        peer_module("tflite_micro")
    case = draw(family, dtype)
    assert not float_ops(assert_same_bits(load(case), case, target))


@pytest.mark.parametrize("exponent", [30, 31, 33, 101])
def test_a_huge_multiplier_shifts_as_on_x86(exponent, load):
    case = draw(families.mul, "uint8")
    a, b = (x.scale for x in case.operands)
    case = case._replace(y=case.y._replace(scale=a * b * 1.3 * 2.0**-exponent))
    assert_same_bits(load(case), case, "tflite")


def test_uint8_resize_is_float_where_litert_rounds(load):
    case = draw(families.bilinear, "uint8", 1)
    reasons = {reason for _, reason in float_ops(assert_same_bits(load(case), case, "tflite"))}
    assert reasons == {"the target's kernel computes in float32"}


@pytest.mark.parametrize("family", [families.softmax, families.mean, families.sub])
def test_an_onnx_model_gets_the_same_bits(family, tmp_path, peer_module):
    peer_module("ai_edge_litert")
    case = draw(family, "int8", 3)
    onnx.save(single_ops.qdq_model(case), tmp_path / "op.onnx")
    assert_same_bits(qopt.load(tmp_path / "op.onnx"), case, "tflite")


@pytest.mark.parametrize(
    ("target", "family", "dtype"),
    [
        ("tflite", families.prelu, "int16"),
        ("tflite", families.concat, "int8"),
        ("tflite-micro", families.relu6, "int8"),
        ("xnnpack", families.softmax, "int8"),
        ("xnnpack", families.mean, "int8"),
        ("xnnpack", families.sub, "int8"),
    ],
)
def test_what_is_not_known_is_marked(target, family, dtype, load):
    assert unverified_ops(qopt.lower(load(draw(family, dtype)), target))


@pytest.mark.parametrize(
    ("family", "dtype", "verdict"),
    [
        (families.hard_swish, "int8", "rounding"),
        (families.leaky_relu, "int8", "rounding"),
        (families.depthwise, "int16", "rounding"),
        (families.tanh, "int16", "rounding"),
    ],
)
def test_verdicts(family, dtype, verdict, load):
    case = draw(family, dtype, 1)
    assert qopt.check(load(case), case.inputs, "tflite").verdict == verdict


@pytest.mark.parametrize("target", ["tflite", "tflite-micro"])
@pytest.mark.parametrize("family", [families.softmax, families.logistic, families.tanh])
def test_a_16_bit_table_is_rounding_until_it_is_damaged(family, target, load, monkeypatch):
    case, look_up = draw(family, "int16", 1), Site.look_up
    assert qopt.check(load(case), case.inputs, target).verdict == "rounding"

    def damaged(site, x, table):
        return look_up(site, x, table - table // 256)

    monkeypatch.setattr(Site, "look_up", damaged)
    assert qopt.check(load(case), case.inputs, target).verdict == "wrong"


def test_a_leaky_relu_that_is_slightly_off_is_wrong(load, monkeypatch):
    case, twice = draw(families.leaky_relu, "int8", 1), Site.twice
    monkeypatch.setattr(Site, "twice", lambda site, ratio: twice(site, ratio * 1.005))
    assert qopt.check(load(case), case.inputs, "tflite").verdict == "wrong"


def test_a_softmax_without_newton_steps_is_wrong(load, monkeypatch):
    case = draw(families.softmax, "int8")
    assert qopt.check(load(case), case.inputs, "tflite").verdict in ("exact", "rounding")
    monkeypatch.setattr(softmax.fixed, "NEWTON_STEPS", 0)
    assert qopt.check(load(case), case.inputs, "tflite").verdict == "wrong"
