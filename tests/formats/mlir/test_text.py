"""qopt's own text, and each way in which xDSL's stock parser or printer would get it wrong."""

import io
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from qopt.dialects.locations import location, position, source_name
from qopt.dialects.onnx.constant import ConstantOp
from qopt.dialects.program import Port, body_ops, build_function, entry, output_ports
from qopt.dialects.tensors import ELEMENT_TYPES, storage_dtype
from qopt.errors import Error
from qopt.formats import read
from qopt.formats.literals import element_bits
from qopt.formats.mlir.printer import print_module
from qopt.formats.mlir.reader import parse_text
from qopt.numerics.arrays import named_dtype

FORMS = [{}, {"generic": True}, {"generic": True, "properties_as_attributes": True}]
PROGRAM = """\
func.func @main(%x_1: tensor<?x1x4xf32>, %x: tensor<2x1x3xf32>) -> tensor<?x2x2xf32> {
  %low = onnx.Constant dense<-1.5> : tensor<f32>
  %y_0 = onnx.Conv(%x_1, %x) {strides = [2], pads = [1, 0]} : tensor<?x2x2xf32> loc("convé")
  %z = onnx.Clip(%y_0, none, %low) : tensor<?x2x2xf32>
  return %z : tensor<?x2x2xf32>
}
"""


def text_of(module, **options):
    stream = io.StringIO()
    print_module(module, stream, **options)
    return stream.getvalue()


def function(body, trailer=""):
    return f"func.func @main(%x: tensor<2xf32>) {{\n{body}\nreturn\n}}\n{trailer}"


def first_op(body, trailer=""):
    return body_ops(entry(parse_text(function(body, trailer), "m.mlir")))[0]


def constant(attribute, trailer=""):
    return first_op(f"%c = onnx.Constant {attribute}", trailer).value


def blobs(entries):
    return "{-# dialect_resources: { builtin: { " + entries + " } } #-}"


def refusal(text):
    with pytest.raises(Error) as caught:
        parse_text(text, "m.mlir")
    message = str(caught.value)
    assert message.startswith("m.mlir:") and "\n" not in message and len(message) < 800
    return message


@st.composite
def arrays(draw):
    dtype = named_dtype(draw(st.sampled_from(list(ELEMENT_TYPES))))
    shape = draw(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7))
    pool = draw(st.lists(st.integers(0, 2 ** element_bits(dtype) - 1), min_size=1, max_size=6))
    bits = np.resize(np.array(pool, f"u{dtype.itemsize}"), shape)
    return bits.view(dtype)


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None)
@given(arrays(), st.text(max_size=8), st.sampled_from(FORMS), st.booleans())
def test_any_constant_and_name_round_trips(values, name, form, debuginfo):
    op = ConstantOp.of([], value=values)
    op.location = location(name)
    module = ModuleOp([build_function("main", Block([op]), [], [Port(name, op.result)])])
    again = entry(parse_text(text_of(module, debuginfo=debuginfo, **form), "m.mlir"))
    found = body_ops(again)[0]
    assert (found.value.dtype, found.value.shape) == (values.dtype, values.shape)
    assert found.value.tobytes() == values.tobytes()
    assert source_name(found) == output_ports(again)[0].name == name


@pytest.mark.parametrize("form", FORMS)
def test_a_program_keeps_its_ops_and_names(form):
    module = parse_text(PROGRAM, "m.mlir")
    text = text_of(module, **form)
    again = parse_text(text, "m.mlir")
    assert again.is_structurally_equivalent(module)
    assert text_of(again, **form) == text
    assert "%y_0 = " in text and "%x_1: " in text
    assert source_name(body_ops(entry(again))[1]) == "convé"


def test_equal_name_hints_do_not_collide():
    module = parse_text(PROGRAM, "m.mlir")
    body_ops(entry(module))[0].result.name_hint = "x"
    assert parse_text(text_of(module), "m.mlir").is_structurally_equivalent(module)


def test_positions_count_from_the_first_line_and_survive_debuginfo():
    module = parse_text(PROGRAM, "m.mlir", first_line=11)
    again = parse_text(text_of(module, debuginfo=True), "other.mlir")
    assert [position(op) for op in body_ops(entry(again))] == [
        f"m.mlir:{n}:3" for n in (12, 13, 14)
    ]


@pytest.mark.parametrize(
    "attribute, expected",
    [
        ("dense<0xFF800000> : tensor<2xf32>", np.float32([-np.inf] * 2)),
        ("dense<[0x4996B438, 1.5, 2]> : tensor<3xf32>", np.float32([1234567, 1.5, 2])),
        ("dense<0x7C00> : tensor<f16>", np.float16(np.inf)),
        ("dense<0x7F800001> : tensor<f32>", np.uint32(0x7F800001).view(np.float32)),
        ("dense<[0.0, -0.0]> : tensor<2xf32>", np.float32([0.0, -0.0])),
        ('dense<"0x0000803F"> : tensor<3xf32>', np.float32([1, 1, 1])),
        ("dense<[1, // one > none\n -2]> : tensor<2xi8>", np.int8([1, -2])),
        ("dense<18446744073709551615> : tensor<ui64>", np.uint64(2**64 - 1)),
        ('dense<"0x08F807"> : tensor<3xsi4>', np.int8([-8, -8, 7]).astype(ml_dtypes.int4)),
        ('dense<"0x01FF00"> : tensor<3xi1>', np.bool_([1, 1, 0])),
        ('dense<"0x0501"> : tensor<9xi1>', np.bool_([1, 0, 1, 0, 0, 0, 0, 0, 1])),
        ("dense<> : tensor<0x3xf32>", np.zeros((0, 3), np.float32)),
        ("dense<7> : tensor<5000x5000xsi8>", np.broadcast_to(np.int8(7), (5000, 5000))),
    ],
)
def test_literals(attribute, expected):
    op = first_op(f"%c = onnx.Constant {attribute}")
    # Equal bytes also mean that CSE merges a parsed constant with a computed one.
    assert (
        op.properties["value"].data.data == expected.astype(storage_dtype(expected.dtype)).tobytes()
    )
    assert (op.value.dtype, op.value.shape) == (expected.dtype, expected.shape)


def test_a_long_decimal_list():
    values = np.random.default_rng(0).standard_normal((200, 500)).astype(np.float32)
    assert np.array_equal(constant(f"dense<{values.tolist()}> : tensor<200x500xf32>"), values)


def test_a_dense_array_holds_bit_patterns():
    op = first_op("%y = onnx.Relu(%x) {my.note = array<f32: 0x7F800000, 2.0>} : tensor<2xf32>")
    assert op.attributes["my.note"].get_values() == (np.inf, 2.0)


@pytest.mark.parametrize(
    "attribute, cause",
    [
        ("dense<200> : tensor<i8>", "200 is out of range for int8"),
        ("dense<[-1]> : tensor<1xui8>", "-1 is out of range for uint8"),
        ("dense<8> : tensor<si4>", "8 is out of range for int4"),
        ('dense<"0x1700"> : tensor<2xsi4>', "out of range for int4"),
        ("dense<1.5> : tensor<si8>", "1.5 is not an integer"),
        ("dense<1.0e39> : tensor<f32>", "out of range for float32"),
        ("dense<0x7F800000> : tensor<f16>", "out of range"),
        ("dense<[1, 2]> : tensor<3xsi8>", "needs 3 elements, not 2"),
        ("dense<[[1], [2, 3, 4]]> : tensor<2x2xsi8>", "do not spell shape [2, 2]"),
        ("dense<[1 2]> : tensor<2xsi8>", "do not spell shape [2]"),
        ('dense<"0x01020304"> : tensor<2x3xsi8>', "needs 6 bytes, not 4"),
        ('dense<"0x01zz"> : tensor<2xsi8>', "hexadecimal"),
        ("dense<1> : tensor<?xsi8>", "dynamic"),
        ("dense<1> : tensor<99999x99999x99999xsi8>", "beyond the limit"),
        ("dense<1.0> : tensor<tf32>", "unsupported element type"),
        ("dense_resource<__elided__> : tensor<2xf32>", "elided"),
        ("dense_resource<w> : tensor<2xf32>", "resource 'w' has no data"),
        ("200 : i8", "200 is out of range for int8"),
        ("-0xFF800000 : f32", "not a number"),
    ],
)
def test_bad_literals(attribute, cause):
    message = refusal(function(f"%c = onnx.Constant {attribute}"))
    assert message.startswith("m.mlir:2:") and cause in message


def test_each_parse_has_its_own_resources():
    for digits, expected in (("0102", [1, 2]), ("03FF", [3, -1]), ("0506", [5, 6])):
        trailer = blobs(f'w: "0x08000000{digits}"')
        assert constant("dense_resource<w> : tensor<2xsi8>", trailer).tolist() == expected


def test_quoted_keys_and_external_resources():
    trailer = """{-#
      external_resources: { mlir_reproducer: { pipeline: "any(cse)", verify_each: true } },
      dialect_resources: { builtin: { "a/b:0": "0x0400000007" } }
    #-}"""
    assert constant('dense_resource<"a/b:0"> : tensor<si8>', trailer) == 7


def test_a_blob_of_packed_nibbles():
    values = constant("dense_resource<w> : tensor<3xsi4>", blobs('w: "0x080000007801"'))
    assert values.astype(int).tolist() == [-8, 7, 1]


@pytest.mark.parametrize(
    "entries, cause",
    [
        ('w: "0x0800000001"', "needs 2 bytes, not 1"),
        ('w: "0x08000000010203"', "needs 2 bytes, not 3"),
        ('w: "0x0102"', "alignment"),
        ('w: "0x030000000102"', "alignment"),
        ('w: "0x08000000010G"', "hexadecimal"),
        ('w: "weights"', 'starts with "0x"'),
        ('w: "0x080000000102", w: "0x080000000304"', "defined twice"),
        ('w: "0x08000000' + "01" * 100_000, "never closed"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_blobs(entries, cause):
    body = "%c = onnx.Constant dense_resource<w> : tensor<2xsi8>"
    assert cause in refusal(function(body, blobs(entries)))


@pytest.mark.parametrize(
    "written, aliases",
    [
        ("#loc2", '#loc1 = loc("a.py":3:4)\n#loc2 = loc("relu"(#loc1))'),
        ('"relu"("a.py":3:4 to 5:6)', ""),
        ('"relu"("a.py":3:4 to :9)', ""),
        ('fused<"pass">["relu", "a.py":3:4]', ""),
        ('callsite("relu"("a.py":3:4) at "b.py":1:1)', ""),
    ],
)
def test_locations(written, aliases):
    op = first_op(f"%y = onnx.Relu(%x) : tensor<2xf32> loc({written})", aliases)
    assert (source_name(op), position(op)) == ("relu", "a.py:3:4")


def test_use_before_definition():
    type = "(tensor<2xf32>) -> tensor<2xf32>"
    text = function(f'%a = "onnx.Relu"(%b) : {type}\n%b = "onnx.Relu"(%a) : {type}')
    assert refusal(text) == "m.mlir:2:18: %b is not defined here"


@pytest.mark.parametrize(
    "text",
    [
        "module {" * 5000,
        "#a = " + "[" * 5000,
        "#a = " + "{a = " * 5000,
        "!t = " + "tuple<" * 5000,
        "#a = loc(" + "fused[" * 5000,
        "#a = [#a]",
        "#a0 = 1\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(60)),
    ],
    ids=lambda text: text[:12],
)
def test_nesting_is_limited(text):
    assert "beyond the limit" in refusal(text)


@pytest.mark.parametrize(
    "fault",
    [
        "%y = onnx.Relu(%x) : tensor<3xf32>",
        '%y = "onnx.Relu"(%x, %x) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>',
        "%y = onnx.Relu(%x) {alpha = 1.0} : tensor<2xf32>",
        "%y = onnx.Flatten(%x) {axis = dense<1> : tensor<9000xsi8>} : tensor<2x1xf32>",
    ],
)
def test_a_verifier_names_the_place_and_dumps_nothing(fault):
    weights = f'%w = onnx.Constant dense<"0x{"0102" * 50_000}"> : tensor<100000xsi8>'
    assert refusal(function(f"{weights}\n{fault}")).startswith("m.mlir:3:1: onnx.")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encodings(encoding, mark, newline):
    data = (mark + "// a comment\n" + PROGRAM).replace("\n", newline).encode(encoding)
    expected = parse_text(PROGRAM, "m.mlir", first_line=2)
    assert text_of(read(data, "m.mlir"), debuginfo=True) == text_of(expected, debuginfo=True)


@pytest.mark.parametrize("form", FORMS[:2])
def test_text_cut_anywhere_is_refused(form):
    text = text_of(parse_text(PROGRAM, "m.mlir"), **form).rstrip()
    for length in range(0, len(text), 3):
        refusal(text[:length])


def test_text_is_read_without_importing_onnx():
    script = (
        "import sys; from qopt.formats import read; read(sys.stdin.buffer.read(), 'm.mlir');"
        "sys.exit('onnx' in sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", script], input=PROGRAM.encode(), check=True)
