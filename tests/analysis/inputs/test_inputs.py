"""Seeded inputs fit the model, and reach the places where faults hide."""

import numpy as np
import onnx
import pytest

import qopt
from qopt.analysis.inputs import sample_inputs, trial


def model(text, **constants):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {text}')
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return qopt.load(proto)


def ones(*shape):
    return np.ones(shape, np.float32)


def seeded(text, **constants):
    """The inputs, which are seen to run and to be the same each time."""
    module = model(text, **constants)
    inputs = sample_inputs(module)
    assert all(np.isfinite(y).all() for y in qopt.run(module, inputs).values())
    np.testing.assert_equal(sample_inputs(module), inputs)
    return inputs


@pytest.mark.parametrize(
    ("kind", "steps", "last"),
    [
        ("int64", "i = Identity(x)", 999),
        ("int32", "i = Cast<to = 7>(x)", 999),
        ("float", "i = Cast<to = 7>(x)", 999),
        ("uint8", "i = Cast<to = 7>(x)", 255),
        ("int64", "t = Transpose(x)  i = Add(t, two)", 997),
        ("int64", "i = Mul(two, x)", 499),
    ],
)
def test_indices_cover_their_table(kind, steps, last):
    text = f"({kind}[N,S] x) => (float[?,?,4] y) {{ {steps}  y = Gather(w, i) }}"
    x = seeded(text, w=ones(1000, 4), two=2)["x"]
    assert (x.min(), x.max()) == (0, last)
    assert np.histogram(x, 8, (0, last))[0].all()


def test_each_index_keeps_to_its_own_table():
    text = """(int64[1,9] ids, int64[1,9] types) => (float[1,9,4] y)
        { a = Gather(words, ids)  b = Gather(kinds, types)  y = Add(a, b) }"""
    inputs = seeded(text, words=ones(50, 4), kinds=ones(2, 4))
    assert inputs["ids"].max() == 49
    assert set(inputs["types"].flat) == {0, 1}


def test_indices_that_are_added_leave_room_for_each_other():
    text = "(int64[40] a, int64[40] b) => (float[40] y) { i = Add(a, b)  y = Gather(w, i) }"
    assert all(x.max() > 20 for x in seeded(text, w=ones(100)).values())


def test_coordinates_cover_a_table_of_dynamic_size():
    text = "(float[N,S] x, int64[40,2] i) => (float[40] y) { y = GatherND(x, i) }"
    assert seeded(text)["i"].max(0).tolist() >= [1, 16]


PENALTY = "f = Cast<to = 1>(m)  g = Sub(one, f)  p = Mul(g, low)  y = Add(x, p)"


@pytest.mark.parametrize(
    ("kind", "steps", "kept"),
    [
        *((kind, PENALTY, 1) for kind in ("int64", "int32", "bool", "float")),
        ("bool", "y = Where(m, x, low)", 1),
        ("bool", "y = Where(m, low, x)", 0),
    ],
)
def test_a_mask_keeps_a_prefix_of_each_row(kind, steps, kept):
    text = f"(float[4,S] x, {kind}[4,S] m) => (float[4,S] y) {{ {steps} }}"
    mask = seeded(text, one=np.float32(1), low=np.float32(-1e4))["m"]
    lengths = (mask == kept).sum(1)
    assert len(set(lengths)) == 4 and lengths.min() > 0
    np.testing.assert_array_equal(mask, (np.arange(mask.shape[1]) < lengths[:, None]) == kept)


@pytest.mark.parametrize("total", ['"past + 1"', "total_length", "T", "?"])
def test_a_mask_covers_the_cache_and_the_new_tokens(total):
    text = f"""(float[N,S,4] x, float[N,past,4] cache, float[N,{total}] mask) => (float[N,S,?] y)
        {{ k = Concat<axis = 1>(cache, x)  t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(x, t)
           m = Unsqueeze(mask, axes)  y = Mul(s, m) }}"""
    x, cache, mask = seeded(text, axes=[1]).values()
    assert mask.shape == (2, cache.shape[1] + x.shape[1])
    assert min(cache.shape[1], x.shape[1]) > 1


POOLED = "p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(x)  f = Flatten(p)  y = MatMul(f, w)"
POSITIONS = """n = Shape(x)  s = Gather(n, one)  r = Range(zero, s, one)  p = Gather(w, r)
    y = Add(x, p)"""


@pytest.mark.parametrize(
    ("text", "constants", "shapes"),
    [
        ("(float[N,8] x) => (float[N,8] y) { y = Relu(x) }", {}, [(2, 8)]),
        ("(float[N,5] x, float[C] b) => (float[N,5] y) { y = Add(x, b) }", {}, [(2, 5), (5,)]),
        (
            "(float[N,C,4,4] x, float[?] b) => (float[N,7,4,4] y) { y = Conv(x, w, b) }",
            {"w": ones(7, 3, 1, 1)},
            [(2, 3, 4, 4), (7,)],
        ),
        (
            f"(float[N,3,H,W] x) => (float[N,2] y) {{ {POOLED} }}",
            {"w": ones(3 * 13 * 13, 2)},
            [(2, 3, 52, 52)],
        ),
        ("(float[N,6] x) => (float[2,3] y) { y = Reshape(x, s) }", {"s": [2, 3]}, [(1, 6)]),
        (
            f"(float[N,S,4] x) => (float[N,S,4] y) {{ {POSITIONS} }}",
            {"w": ones(10, 4), "zero": 0, "one": 1},
            [(2, 10, 4)],
        ),
    ],
)
def test_dynamic_sizes_fit_the_model(text, constants, shapes):
    assert [x.shape for x in seeded(text, **constants).values()] == shapes


def test_lengths_sizes_scales_and_flags_are_usable():
    text = """(float[3,10] x, int64[3] n, int64[1] k, float t, bool flag) => (float[3,?] y)
        { c = Unsqueeze(n, axes)  m = Less(positions, c)  d = Div(x, t)  h = Where(m, d, x)
          f = Where(flag, h, x)  y, i = TopK(f, k) }"""
    inputs = seeded(text, axes=[1], positions=np.arange(10))
    assert len(set(inputs["n"])) == 3 and inputs["n"].min() > 0 and inputs["n"].max() == 10
    assert 1 < inputs["k"][0] <= 10 and inputs["t"] > 0 and inputs["flag"]


def test_without_sizes_that_fit_the_error_asks_for_inputs():
    text = "(float[S] x) => (float[5] y, float[7] z) { y = Reshape(x, a)  z = Reshape(x, b) }"
    with pytest.raises(qopt.Error, match="pass --input"):
        sample_inputs(model(text, a=[5], b=[7]))


def test_a_static_model_without_indices_is_not_run(monkeypatch):
    monkeypatch.delattr(trial.Trial, "__call__")
    assert sample_inputs(model("(float[3] x) => (float[3] y) { y = Relu(x) }"))["x"].shape == (3,)


def test_faults_in_late_rows_and_later_samples_are_found():
    text = "(int64[N,8] x) => (float[N,8] y) { y = Gather(w, x) }"
    cut = ones(100) * (np.arange(100) < 99)
    assert qopt.check(model(text, w=ones(100)), against=model(text, w=cut)).verdict == "wrong"
    text = "(float[N,8] x) => (float[N,8] y) { %s }"
    copied = model(text % "f = Gather(x, i)  n = Shape(x)  y = Expand(f, n)", i=[0])
    assert qopt.check(model(text % "y = Identity(x)"), against=copied).verdict == "wrong"
