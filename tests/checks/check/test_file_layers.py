"""A file's layers are run alone on directed inputs, and codes in a layer's place are its result."""

import numpy as np
import pytest

import qopt
from qopt.analysis.alignment import View
from support.models import model_of

pytestmark = pytest.mark.usefixtures("verdicts_only")

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-9, 10, (4, 16), np.int8)
CONSTANTS = {
    "w": RANDOM.integers(-127, 128, (16, 16), np.int8),
    "s": np.float32(0.5),
    "t": np.float32(0.004),
    "off": np.float32(0.0042),
    "z": np.int8(0),
    "top": np.int8(100),
    "over": np.int8(110),
    "mask": np.zeros(16, np.int8),
}


def product(result, operand, scale="t"):
    return f"{result} = QLinearMatMul({operand}, s, z, w, {scale}, z, s, z) "


def check(source, other):
    modules = [qopt.load(model_of(nodes, {"x": X}, **CONSTANTS)) for nodes in (source, other)]
    return qopt.check(modules[0], [X], against=modules[1], quiet=True)


def clamped(*bounds):
    """The second of three products ends in `bounds`, of which the sample reaches none."""
    middle = "b = DequantizeLinear(a, s) v = DequantizeLinear(w, t) m = MatMul(b, v) "
    middle += "c = QuantizeLinear(m, s, z) "
    middle += f"d = Clip(c, , {bounds[0]}) " if bounds else "d = Identity(c) "
    return product("a", "x") + middle + product("y", "d")


@pytest.mark.parametrize(("ours", "theirs"), [(["top"], []), (["top"], ["over"]), ([], ["top"])])
def test_a_clamp_that_the_sample_does_not_reach_is_still_compared(ours, theirs):
    report = check(clamped(*ours), clamped(*theirs))
    assert report.verdict == "wrong"
    assert "directed input" in str(report)


def test_a_clamp_that_the_sample_does_not_reach_raises_no_alarm():
    assert check(clamped("top"), clamped("top")).verdict == "exact"


@pytest.mark.parametrize("step", [1, -1])
def test_a_clamp_and_a_maximum_may_change_places(step):
    orders = ["b = Clip(a, , top) c = ReduceMax(b) ", "b = ReduceMax(a) c = Clip(b, , top) "]
    source, other = (product("a", "x") + nodes + "y = Neg(c)" for nodes in orders[::step])
    assert check(source, other).verdict == "exact"


def test_a_file_may_rely_on_the_range_of_an_earlier_layer():
    start = product("a", "x") + "r = Relu(a) m = Transpose(r) "
    report = check(start + "n = Relu(m) " + "y = Neg(n)", start + "y = Neg(m)")
    assert report.verdict == "exact"


def test_codes_in_a_layers_place_are_its_result_though_a_later_layer_hides_them():
    rest = "k = Mul(a, mask) y = Add(k, x)"
    floats = "b = DequantizeLinear(x, s) v = DequantizeLinear(w, {}) m = MatMul(b, v) "
    floats += "a = QuantizeLinear(m, s, z) "
    report = check(product("a", "x") + rest, floats.format("off") + rest).to_json()
    assert report["first_wrong"]["name"] == "a"


def test_an_unused_right_copy_does_not_excuse_a_layer():
    other = product("unused", "x") + product("a", "x", "off") + product("y", "a")
    layers = check(product("a", "x") + product("y", "a"), other).to_json()["layers"]
    assert [layer["verdict"] for layer in layers] == ["wrong", "exact"]


def test_a_product_that_takes_over_half_of_a_clamp_is_a_fusion():
    source = product("a", "x") + "y = Clip(a, z, top)"
    other = "b = DequantizeLinear(x, s) v = DequantizeLinear(w, t) m = MatMul(b, v) r = Relu(m) "
    other += "a = QuantizeLinear(r, s, z) y = Clip(a, , top)"
    report = check(source, other)
    assert report.verdict in ("exact", "rounding")
    assert [layer.merged for layer in report.layers] == [2]


def test_a_copy_of_an_operand_is_not_taken_for_a_result_that_is_all_ties():
    start = "d = DequantizeLinear(x, s) h = Constant<value_float=0.25>() e = Sub(d, h) "
    source = start + "q = QuantizeLinear(e, s, z) " + product("y", "q")
    down = "c = Identity(x) one = Constant<value=int8 {1}>() q = Sub(c, one) " + product("y", "q")
    modules = [qopt.load(model_of(nodes, {"x": X}, **CONSTANTS)) for nodes in (source, down)]
    report = qopt.check(modules[0], [X * 2], against=modules[1], quiet=True)
    assert [x.outcome.verdict for x in report.layers][1:] == ["exact"]


@pytest.mark.parametrize("view", [View(), View(True, "last", (1, 2, 3, 4))])
def test_a_view_can_be_undone(view):
    theirs = np.arange(24, dtype=np.uint8).reshape(3, 4, 2)
    np.testing.assert_array_equal(view.undo(view.apply(theirs, np.dtype(np.int8)), theirs), theirs)


def test_a_narrowed_accumulator_is_seen_on_seeded_inputs(peer_command, tmp_path):
    peer_command("iree-opt")
    a, b, y = "tensor<4x64xf16>", "tensor<64x4xf16>", "tensor<4x4xf16>"
    for name, sums in (("wide", "tensor<4x4xf32>"), ("narrow", y)):
        end = "return %s" if sums == y else f"%y = arith.truncf %s : {sums} to {y}\nreturn %y"
        (tmp_path / f"{name}.mlir").write_text(
            f"func.func @main(%a: {a}, %b: {b}) -> {y} {{\n"
            f"%z = arith.constant dense<0.0> : {sums}\n"
            f"%s = linalg.matmul ins(%a, %b : {a}, {b}) outs(%z : {sums}) -> {sums}\n"
            f"{end} : {y}\n}}"
        )
    source = qopt.load(tmp_path / "wide.mlir")
    assert qopt.check(source, against=tmp_path / "narrow.mlir", quiet=True).verdict == "wrong"
