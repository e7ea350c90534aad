"""Corners of ONNX's specification, with worked examples."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import qopt
from support.judging import verdict_on
from support.models import model_of, round_trip, run_onnxruntime

RANDOM = np.random.default_rng(0)


def run(nodes, opset, x, **constants):
    """`y`, which lowering and saving must keep."""
    module = qopt.load(model_of(nodes, {"x": x}, opset=opset, **constants))
    y = qopt.run(module, [x])["y"]
    np.testing.assert_array_equal(qopt.run(qopt.lower(module), [x])["y"], y)
    qopt.save(module, "saved.onnx")
    np.testing.assert_array_equal(qopt.run(qopt.load("saved.onnx"), [x])["y"], y)
    return y


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("attribute", "x", "scale", "code"),
    [
        # In float16, 100.51 is the tie 100.5.
        ("", np.float32([100.51]), np.float16(1), 100),
        ("<precision=1>", np.float32([100.51]), np.float16(1), 101),
        ("<precision=10>", np.float32([100.51]), np.float32(1), 100),
        # The quotient is 200.52, which is the tie 200.5 in float16.
        ("", np.float16([201.5]), np.float16(1.005), 200),
        ("<precision=1>", np.float16([201.5]), np.float16(1.005), 201),
        ("", np.int32([7]), np.float32(2), 4),
    ],
)
def test_quantize_divides_in_the_scales_type_or_in_its_precision(attribute, x, scale, code):
    assert run(f"y = QuantizeLinear{attribute}(x, s)", 23, x, s=scale) == [code]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_missing_bound_of_clip_is_the_last_finite_value(dtype):
    x, most = np.array([-np.inf, np.inf], dtype), np.finfo(dtype).max
    assert run("y = Clip(x, z)", 13, x, z=dtype(0)).tolist() == [0, most]
    assert run("y = Clip(x, , z)", 13, x, z=dtype(0)).tolist() == [-most, 0]


def test_pytorchs_clamp_keeps_an_infinity(peer_module):
    torch = peer_module("torch")
    net = type("Net", (torch.nn.Module,), {"forward": lambda _, x: x.clamp(min=0)})()
    (y,) = qopt.run(qopt.from_torch(net, (torch.ones(1),)), [np.float32([np.inf])]).values()
    assert y == [np.inf]


def test_a_cast_to_int4_truncates_and_a_peer_may_round():
    x = np.float32([1.6, -2.7, 3.2, 7.6, 4])
    model = model_of("q = Cast<to=22>(x)  y = Cast<to=1>(q)", {"x": x})
    assert qopt.run(qopt.load(model), [x])["y"].tolist() == [1, -2, 3, 7, 4]
    unjudged = "its error bound could hide a fault of 2%"
    assert verdict_on(model, {"x": x}, np.float32([2, -3, 3, -8, 4])) == unjudged
    assert verdict_on(model, {"x": x}, np.float32([1, -2, 4, 7, 4])) == "wrong"


@pytest.mark.parametrize("shape", [(4,), (2, 4, 4), (2, 3, 4, 4)])
def test_gemm_takes_any_rank_from_opset_29(shape):
    a, b, c = (RANDOM.integers(-9, 9, s).astype("f4") for s in (shape, (5, 4), (5,)))
    y = run("y = Gemm<alpha=2.0, beta=0.5, transA=1, transB=1>(x, b, c)", 29, a, b=b, c=c)
    np.testing.assert_array_equal(y, 2 * (a.mT if a.ndim > 1 else a) @ b.T + c / 2)


def test_group_normalization_18_has_parameters_by_group():
    x = np.float32([[[1], [3], [10], [30]]])
    nodes = "y = GroupNormalization<num_groups=2, epsilon=0.0>(x, s, b)"
    y = run(nodes, 18, x, s=np.float32([2, 3]), b=np.float32([10, 20]))
    assert y.ravel().tolist() == [8, 12, 17, 23]


def test_an_empty_auto_pad_is_not_set():
    y = run('y = Conv<pads=[1,1], auto_pad="">(x, x)', 21, np.float32([[[1, 2, 3]]]))
    assert y.ravel().tolist() == [8, 14, 8]


@pytest.mark.parametrize(("fmod", "dtype", "opset"), [(0, "f4", 28), (1, "f4", 13), (0, "i4", 13)])
def test_mod_is_saved_in_the_first_opset_that_allows_it(fmod, dtype, opset):
    x = np.array([-7], dtype)
    y = run(f"y = Mod<fmod={fmod}>(x, d)", 28, x, d=np.array([3], dtype))
    assert (y, onnx.load("saved.onnx").opset_import[0].version) == ([-1 if fmod else 2], opset)


@pytest.mark.parametrize("op", ["Log1p", "Expm1"])
def test_log1p_and_expm1_are_saved_in_older_ops_and_keep_their_bits(op, peer_module):
    sizes = np.geomspace(1e-30, 0.99, 500)
    x = np.float32([*sizes, *-sizes, 0, 3, 80, np.inf, -1, np.nan])
    model = model_of(f"y = {op}(x)", {"x": x}, opset=29)
    qopt.save(qopt.load(model), "saved.onnx")
    saved = onnx.load("saved.onnx")
    assert saved.opset_import[0].version == 13
    with np.errstate(all="ignore"):
        expected = getattr(np, op.lower())(x.astype(np.float64)).astype(np.float32)
    got = run_onnxruntime(peer_module("onnxruntime"), saved, {"x": x})
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(qopt.run(qopt.load(saved), [x])["y"], expected)


def test_saving_keeps_the_bits_of_an_attribute_with_more_digits_than_onnx_holds():
    def leaky(dtype):
        x = RANDOM.normal(size=200).astype(dtype)
        module = qopt.load(model_of("y = LeakyRelu<alpha=0.5>(x)", {"x": x}))
        qopt.save(module, "m.mlir")
        text = re.sub(r"alpha = [^}]*", "alpha = 0.3", Path("m.mlir").read_text())
        Path("m.mlir").write_text(text)
        return qopt.load("m.mlir"), x

    module, x = leaky(np.float32)
    assert round_trip(module, [x], {"y": np.where(x < 0, np.float32(0.3) * x, x)})
    module, x = leaky(np.float64)
    np.testing.assert_array_equal(qopt.run(module, [x])["y"], np.where(x < 0, 0.3 * x, x))
    with pytest.raises(qopt.Error, match=r"changes alpha = 0\.3 of onnx\.LeakyRelu"):
        qopt.save(module, "m.onnx")


def test_an_integer_gemm_keeps_all_its_bits():
    x, one = np.int64([[2**55 + 1]]), np.int64([[1]])
    assert run("y = Gemm(x, w, w)", 13, x, w=one).item() == 2**55 + 2


def test_mean_variance_normalization_does_not_cancel():
    x = np.float32([4095, 4097]).reshape(2, 1, 1, 1)
    assert run("y = MeanVarianceNormalization(x)", 13, x).ravel().tolist() == [-1, 1]


def test_a_vector_is_a_batch_with_one_channel():
    x, a, b = np.float32([2, 6]), np.float32([2]), np.float32([4])
    y = run("y = BatchNormalization<epsilon=0.0>(x, a, b, a, b)", 15, x, a=a, b=b)
    assert y.tolist() == [4, 8]


def test_squeeze_takes_an_empty_attribute_for_none():
    assert run("y = Squeeze<axes: ints = []>(x)", 11, np.ones((1, 2, 1), np.float32)).shape == (2,)


def test_the_first_opsets_may_say_which_operands_they_consume():
    assert run("y = Relu<consumed_inputs=[0]>(x)", 5, np.float32([-1, 2])).tolist() == [0, 2]


def test_a_scalar_split_without_keepdims_drops_the_axis():
    x = np.float32([[1, 2], [3, 4]])
    nodes = "s = SplitToSequence<keepdims=0>(x, n)  y = ConcatFromSequence<axis=0>(s)"
    assert run(nodes, 13, x, n=np.int64(1)).tolist() == [1, 2, 3, 4]
    assert run(nodes, 13, x, n=np.int64([1, 1])).tolist() == x.tolist()
    with pytest.raises(qopt.Error, match="must be a constant 1"):
        run(nodes, 13, x, n=np.int64(2))


def sparse_model(indices, is_initializer=True):
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [2, 3])
    model = model_of("y = Identity(w)", {})
    if is_initializer:
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    return model


@pytest.mark.parametrize("is_initializer", [True, False])
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors_are_filled_in(indices, is_initializer):
    module = qopt.load(sparse_model(np.int64(indices), is_initializer))
    assert qopt.run(module, {})["y"].tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 1], [0, 3]], [1], [[0], [1]]])
def test_sparse_indices_must_fit(indices):
    with pytest.raises(qopt.Error, match=r"initializer 'w': .*index"):
        qopt.load(sparse_model(np.int64(indices)))


def test_cubic_grid_sample_repeats_the_border_for_each_tap(peer_module):
    peer_module("onnxruntime")
    x, grid = np.float32([[[[0, 32, 0, 0]]]]), np.float32([[[[-1, 0]]]])
    # The point is at -0.5, and only its last tap, of weight -3/32, reads the 32.
    assert run('y = GridSample<mode="cubic", padding_mode="border">(x, g)', 20, x, g=grid) == -3
