"""Float activations with int8 weights, against LiteRT's reference kernels."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

import qopt
from qopt.dialects.program import all_ops
from qopt.errors import Error
from qopt.passes.list_float_ops import unverified_ops
from support.tflite import RELU, SAME, File, load, run_litert, run_qopt

WINDOW = {"padding": SAME, "strideH": 2, "strideW": 1, "fusedActivationFunction": RELU}
ASYMMETRIC = {"asymmetricQuantizeInputs": True}
CONV = ("CONV_2D", "Conv2D", (-1, 9, 7, 6), (8, 3, 3, 6), (-1, 5, 7, 8))
GROUPED = (*CONV[:3], (8, 3, 3, 3), CONV[4])
DEPTHWISE = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (-1, 9, 7, 4), (1, 3, 3, 8), (-1, 5, 7, 8))
DENSE = ("FULLY_CONNECTED", "FullyConnected", (-1, 45), (8, 45), (-1, 8))
BATCHED = ("BATCH_MATMUL", "BatchMatMul", (-1, 5, 45), (45, 8), (-1, 5, 8))
CASES = {
    "conv": (CONV, None, WINDOW),
    "conv per channel": (CONV, 0, WINDOW),
    "grouped conv": (GROUPED, 0, WINDOW),
    "depthwise": (DEPTHWISE, 3, WINDOW | {"depthMultiplier": 2}),
    "dense": (DENSE, None, {}),
    "dense per channel": (DENSE, 0, {}),
    "asymmetric dense": (DENSE, None, ASYMMETRIC),
    "asymmetric dense per channel": (DENSE, 0, ASYMMETRIC),
    "batched": (BATCHED, None, {}),
    "asymmetric batched": (BATCHED, None, ASYMMETRIC),
}


def product(form, axis, options, zero_point=0, shape=None):
    """A file, and samples of unlike ranges for it: one all zeros, one positive, one negative."""
    (kind, table, x_shape, w_shape, y_shape), rng, f = form, np.random.default_rng(0), File()
    grid = (0.013, zero_point) if axis is None else (rng.uniform(0.01, 0.02, 8), 0, axis)
    operands = [f.input(x_shape), f.constant(rng.integers(-127, 128, w_shape), "int8", grid)]
    if kind != "BATCH_MATMUL":
        operands.append(f.constant(rng.standard_normal(8, np.float32)))
    y = f.op(kind, operands, f.tensor(y_shape), table, **options)
    x = rng.standard_normal((12, *(shape or x_shape[1:])), np.float32)
    x[0], x[1], x[2], x[3] = 0, np.abs(x[1]), -np.abs(x[2]), 50 * x[3]
    ties = x[4].reshape(-1)  # With a scale of 1, on the symmetric grid or else the asymmetric one.
    ties[:] = rng.integers(-99, 99, ties.size) + 0.5
    ties[:2] = -100, 127 if axis is None and options != ASYMMETRIC else 155
    return f.finish(y), x


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_floats_of_litert_with_an_integer_product(case):
    data, x = product(*CASES[case])
    (expected,) = run_litert(data, [x])
    for target in (None, "tflite"):
        np.testing.assert_array_equal(run_qopt(data, [x], target)[0], expected)
    names = {op.name for op in all_ops(qopt.lower(load(data), "tflite"))}
    assert names & {"qint.conv", "qint.matmul"}


@pytest.mark.parametrize("case", ["conv", "depthwise", "asymmetric dense", "batched"])
def test_xnnpack_claims_no_bits_for_it(case):
    data, _ = product(*CASES[case])
    assert not unverified_ops(qopt.lower(load(data), "tflite"))
    reasons = {reason for _, reason in unverified_ops(qopt.lower(load(data), "xnnpack"))}
    assert reasons == {"xnnpack: it quantizes float activations on a grid of its own"}


@pytest.mark.parametrize("case", ["conv", "asymmetric dense"])
def test_it_checks(case):
    assert qopt.check(load(product(*CASES[case])[0]), target="tflite").verdict in (
        "exact",
        "rounding",
    )


def test_weights_with_a_zero_point_are_refused():
    with pytest.raises(Error, match="must be int8 with no zero point"):
        load(product(DENSE, None, {}, zero_point=3)[0])


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("case", ["conv", "depthwise", "dense", "asymmetric dense"])
def test_the_last_elements_and_the_zero_point_round_as_in_litert(case, is_open):
    """The float below a half is 1 to the vector code, and 0 to the scalar code behind it."""
    (kind, table, x_shape, w_shape, y_shape), axis, options = CASES[case]
    shape = x_shape[1:]
    if is_open and len(shape) == 3:
        x_shape, y_shape = (-1, -1, -1, shape[2]), (-1, -1, -1, 8)
    data, _ = product((kind, table, x_shape, w_shape, y_shape), axis, options, shape=shape)
    x = np.full((40, np.prod(shape)), np.nextafter(np.float32(0.5), np.float32(0)))
    x[0, :2] = -100, 127 if case in ("conv", "dense") else 155
    x[1:, 0] = np.random.default_rng(0).uniform(1, 9, 39)
    x[1:, 1] = -x[1:, 0]  # The zero point of such a range lies half way between two codes.
    inputs = [x.reshape(-1, *shape)]
    np.testing.assert_array_equal(run_qopt(data, inputs, "tflite"), run_litert(data, inputs))


def transposed():
    f, rng = File(), np.random.default_rng(0)
    grid = (rng.uniform(0.01, 0.02, 4), 0, 0)
    w = f.constant(rng.integers(-127, 128, (4, 3, 2, 8)), "int8", grid)
    bias = f.constant(np.float32([1, 2, 3, 4]))
    operands = [f.constant([2, 8, 5, 4]), w, f.input((2, 4, 5, 8)), bias]
    y = f.op("TRANSPOSE_CONV", operands, f.tensor((2, 8, 5, 4)), "TransposeConv", **WINDOW)
    return f.finish(y), [rng.standard_normal((2, 4, 5, 8), np.float32)]


def test_a_transposed_convolution_quantizes_its_input():
    data, inputs = transposed()
    np.testing.assert_allclose(run_qopt(data, inputs, "tflite"), run_litert(data, inputs), 0, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["litert-reference", "litert"])
def test_litert_is_not_blamed_for_a_transposed_convolution(peer):
    data, inputs = transposed()
    assert qopt.check(load(data), inputs, against=peer, quiet=True).verdict == "rounding"
