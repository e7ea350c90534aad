"""ONNX files as they come: with functions, as text, and without shapes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import json_format, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import qopt
from qopt.dialects.locations import source_name
from qopt.dialects.program import body_ops, entry
from qopt.formats import read

X = np.float32([[-3, 0.5, 2], [7, -1, 300]])


def source(body, *functions, opset=21, x="float[N,S]"):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "f" : 1]>'
    return f"{header}\nmain ({x} x) => (float[] y) {{\n{body}\n}}\n" + "\n".join(functions)


def function(text, opset=21):
    return f'<domain: "f", opset_import: ["" : {opset}, "f" : 1]> {text}'


def run(text, x=X):
    return qopt.run(qopt.lower(read(text.encode(), "m.txt")), [x])["y"]


def refusal(text):
    with pytest.raises(qopt.Error) as caught:
        read(text.encode(), "m.txt")
    assert "\n" not in str(caught.value) and str(caught.value).startswith("m.txt")
    return str(caught.value)


LEAKY = function("Leaky <k: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @k>(x) }")
OUTER = function("Outer <a> (x) => (y) { t = f.Leaky<k: float = @a>(x) y = Add(t, x) }")
CAP = function("Cap (x, top) => (y) { y = Clip(x, , top) }")
BOTH = function("Both (x) => (x, n, n) { n = Neg(x) }")
OLD = function("Old (x) => (y) { y = Clip<max = 1.0>(x) }", opset=10)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = f.Leaky(x)", np.maximum(X, X / 2)),
        ("y = f.Outer<a = 0.25>(x)", np.maximum(X, X / 4) + X),
        ("y = f.Outer(x)", np.maximum(X, X / 2) + X),
        ("[c] t = f.Outer<a = 1.0>(x) [c] y = f.Outer<a = 1.0>(t)", 4 * X),
        ("y = f.Cap(x)", X),
        ("c = Constant<value_float = 1.0>() y = f.Cap(x, c)", np.minimum(X, 1)),
        ("a, b, c = f.Both(x) y = Sum(a, b, c)", -X),
        ("y = f.Old(x)", np.minimum(X, 1)),
    ],
)
def test_functions(body, expected):
    got = run(source(body, LEAKY, OUTER, CAP, BOTH, OLD))
    np.testing.assert_array_equal(got, expected, strict=True)


def test_ops_are_named_after_their_calls():
    module = read(source("[block] y = f.Outer(x)", LEAKY, OUTER).encode(), "m")
    assert [source_name(op) for op in body_ops(entry(module))] == ["block/t/y", "block/y"]


def chain(depth, body):
    calls = [f"F{i} (x) => (y) {{ {body.replace('@', f'f.F{i + 1}')} }}" for i in range(depth)]
    return [*calls, f"F{depth} (x) => (y) {{ y = Neg(x) }}"]


@pytest.mark.parametrize(
    "functions, cause",
    [
        (["F0 (x) => (y) { y = f.G(x) }", "G (x) => (y) { y = f.F0(x) }"], "'F0' calls itself"),
        (chain(60, "y = @(x)"), "nest more than 50"),
        (chain(40, "t = @(x) y = @(t)"), "expand to more than"),
        (["F0 (a) => (y) { y = Add(a, x) }"], "does not define 'x'"),
        (["F0 (x) => (y) { x = Neg(x) y = Neg(x) }"], "defines 'x' twice"),
        (["F0 () => (y) { y = Constant<value_float = 1.0>() }"], "more operands"),
        (["F0 (x) => (y) { y = Neg(x) }"] * 2, "defined twice"),
    ],
)
def test_bad_functions(functions, cause, monkeypatch):
    monkeypatch.setattr("qopt.formats.onnx.functions._MOST_NODES", 1000)
    assert cause in refusal(source("y = f.F0(x)", *map(function, functions)))


def test_no_attribute_of_a_call_is_ignored():
    assert "unknown attribute 'j'" in refusal(source("y = f.Leaky<j = 1.0>(x)", LEAKY))
    assert "outside a function" in refusal(source("y = LeakyRelu<alpha: float = @k>(x)"))


def test_problems_inside_and_outside_functions_come_together():
    text = source("t = f.F(x) y = Add(t, w)", function("F (x) => (y) { y = Flatten<axis=9>(x) }"))
    proto = onnx.parser.parse_model(text)
    proto.graph.sparse_initializer.add().values.name = "w"
    message = refusal(text_format.MessageToString(proto))
    assert "onnx.Flatten 't/y'" in message and "'w': unsupported element type" in message


RELU = source("y = Relu(x)")
FORMS = {
    "onnxtxt": "# Größe (((\n" + RELU,
    "textproto": text_format.MessageToString(onnx.parser.parse_model(RELU)),
    "json": json_format.MessageToJson(onnx.parser.parse_model(RELU)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["m.txt", "m.onnx"])
def test_text_is_known_by_its_content(tmp_path, form, encoding, name):
    (path := tmp_path / name).write_text(FORMS[form], encoding, newline="\r\n")
    np.testing.assert_array_equal(qopt.run(qopt.load(path), [X])["y"], np.maximum(X, 0))


@pytest.mark.parametrize(
    "text, cause",
    [
        (source("y = Relu(x"), "m.txt:4:1: Expected character )"),
        (source("", x="seq(" * 100_000), "nest more than 50"),
        (source("y = If<a = g () => () {" * 100_000), "nest more than 50"),
        (RELU + "#" * 2000 + "\0", "null character"),
        (RELU.partition("\n")[2], "no opset"),
        ("ir_version: 3\ngraf {}", "m.txt:2:1: "),
        ('{"model_type": "bert"}', "not an ONNX model"),
    ],
    ids=range(7),
)
def test_bad_text(text, cause):
    assert cause in refusal(text)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMS.values())), st.data())
def test_damaged_text_is_read_or_refused(text, data):
    at = data.draw(st.integers(0, len(text) - 1))
    damaged = text[:at] + data.draw(st.text('(){}<>[]",:=@#9-é\\', max_size=2)) + text[at + 1 :]
    try:
        assert entry(read(damaged.encode(), "m.txt"))
    except qopt.Error as error:
        assert str(error).startswith("m.txt") and "\n" not in str(error)


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21])
@pytest.mark.parametrize("shape", [(2, 3), (1, 8)])
def test_ranks_that_only_constants_reveal(opset, shape):
    unsqueeze = "Unsqueeze<axes = [0]>(n)" if opset < 13 else "Unsqueeze(n, axes)"
    body = f"""one = Constant<value = int64 {{1}}>() ones = Constant<value = int64[1] {{1}}>()
        axes = Sub(ones, ones) sizes = Shape(x) n = Gather(sizes, one) last = {unsqueeze}
        rest = Neg(ones) wanted = Concat<axis = 0>(rest, ones, last) cube = Reshape(x, wanted)
        again = Shape(cube) zeros = ConstantOfShape(again) turned = Transpose(zeros)
        y = Add(cube, turned)"""
    proto = onnx.parser.parse_model(source(body, opset=opset))
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)[:1]
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    proto.graph.output[0].ClearField("type")
    got = qopt.run(qopt.lower(qopt.load(proto)), [x])["y"]
    np.testing.assert_array_equal(got, expected, strict=True)
