"""torch-mlir's ONNX text, as its tools write it and as people paste it."""

import re
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import qopt
from qopt.dialects.locations import position
from qopt.dialects.program import body_ops, entry, functions, verify
from qopt.formats.mlir.reader import parse_text

T, Q = "!torch.vtensor<[?, 2],f32>", "!torch.vtensor<[?,2],si8>"
S, Z = "!torch.vtensor<[],f32>", "!torch.vtensor<[],si8>"
FUNCTION = f"""\
func.func @report(%arg0: {T}) -> {Q} {{
  %none = torch.constant.none
  %s = torch.vtensor.literal(dense<5.000000e-01> : tensor<f32>) : {S}
  %z = torch.operator "onnx.Constant"() {{torch.onnx.value = dense_resource<_z> : tensor<si8>}} \
: () -> {Z}
  %0 = torch.operator "onnx.Clip"(%arg0, %none, %s) : ({T}, !torch.none, {S}) -> {T}
  %1 = torch.operator "onnx.QuantizeLinear"(%0, %s, %z) {{torch.onnx.axis = 1 : si64}} \
: ({T}, {S}, {Z}) -> {Q}
  return %1 : {Q}
}}
"""
TRAILER = '{-#\n dialect_resources: { builtin: { _z: "0x08000000FD" } }\n#-}\n'
PASTED = FUNCTION + TRAILER
OPSET = "attributes {torch.onnx_meta.opset_version = 13 : si64} {\n"


def refusal(text):
    with pytest.raises(qopt.Error) as caught:
        parse_text(text, "m.mlir")
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        PASTED,
        PASTED.replace("{\n", OPSET, 1),
        f"module {{\n{FUNCTION}}}\n{TRAILER}",
        f"It fails on this:\n```mlir\n{PASTED}```\nwith\n```\nerror: no\n```\nThanks!",
        PASTED.replace("  ", "\xa0\xa0"),
        PASTED.replace(Q, "!torch.vtensor<*,unk>"),
        PASTED.replace(Q, "!torch.vtensor"),
        PASTED.replace(f"return %1 : {Q}", f"return %1 : {Q} loc(#loc7)"),
        FUNCTION.replace("@report", "@main") + PASTED,
    ],
    ids=range(9),
)
def test_pasted_text(text):
    outputs = qopt.run(parse_text(text, "m.mlir"), {"arg0": np.float32([[-2, 9]])})
    np.testing.assert_array_equal(outputs["result0"], np.int8([[-7, -2]]), strict=True)


def test_lines_keep_their_numbers_in_markdown():
    module = parse_text(f"Look:\n\n```\n{PASTED}```\n", "m.md")
    assert position(body_ops(entry(module))[0]) == "m.md:6:3"


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("<_z>", "<__elided__>", "elided"),
        (TRAILER, "", "resource '_z' has no data"),
        ("torch.onnx.axis", "torch.onnx.axes", "m.mlir:6:3: onnx.QuantizeLinear: unknown attrib"),
        (Q, "!torch.vtensor<[?,2],ui8>", "not !torch.vtensor<[?,2],ui8>"),
        (Q, "!torch.vtensor<[?,3],si8>", "not !torch.vtensor<[?,3],si8>"),
        (T, "!torch.vtensor<*,f32>", "known rank"),
        ("5.000000e-01", "0x7FC00000", "scale"),
    ],
)
def test_refusals(old, new, cause):
    assert cause in refusal(PASTED.replace(old, new))


def test_unsupported_ops_are_named_together():
    others = "%a = torch.prim.foo %arg0 : i1\n%b = torch.prim.bar %a : i1\n%none ="
    message = refusal(PASTED.replace("%none =", others))
    assert message == "m.mlir:2:8: unsupported ops torch.prim.foo, torch.prim.bar"


TOKENS = re.findall(r'"[^"]*"|[%!@]?[\w.]+|\s+|.', PASTED)
PLACES = st.sampled_from([i for i, token in enumerate(TOKENS) if token.strip()])


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None)
@given(PLACES, st.sampled_from(sorted({"", "-1", "9" * 30, *TOKENS})))
def test_damaged_text_is_read_or_refused(place, token):
    try:
        module = parse_text("".join([*TOKENS[:place], token, *TOKENS[place + 1 :]]), "m.mlir")
    except qopt.Error as error:
        assert re.fullmatch(r"m\.mlir:\d+:\d+: .{5,800}", str(error))
    else:
        verify(module)
        assert len(functions(module)) == 1


@pytest.fixture
def tool(peer_command):
    def run(name, *arguments):
        return subprocess.check_output([peer_command(name), *arguments], text=True)

    return run


@pytest.mark.parametrize("importer", ["torch-mlir-import-onnx", "iree-import-onnx"])
def test_what_the_importers_write(tmp_path, importer, tool):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19, "com.microsoft" : 1]>
        main (uint8[N,2,3] x) => (uint8[N,4,3] y)
        <float s = {0.25}, uint8 z = {100}, int8 wz = {0}, float[4] ws = {0.5, 0.25, 0.125, 1}>
        {
          c = QLinearConv<pads = [1, 0], group = 2>(x, s, z, w, ws, wz, s, z)
          y = com.microsoft.QLinearAdd(c, s, z, c, s, z, s, z)
        }""")
    weights = np.arange(-8, 8, dtype=np.int8).reshape(4, 1, 4)[..., :2]
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    x = np.random.default_rng(0).integers(85, 115, (3, 2, 3), np.uint8)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    (path := tmp_path / "m.mlir").write_text(tool(importer, tmp_path / "m.onnx"))
    texts = [path.read_text()]
    for flags in ([], ["--mlir-print-op-generic"]):
        texts.append(tool("torch-mlir-opt", path, "--mlir-print-debuginfo", *flags))
    for text in texts:
        outputs = qopt.run(parse_text(text, "m.mlir"), [x])
        np.testing.assert_array_equal(outputs["result0"], expected, strict=True)
