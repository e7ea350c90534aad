"""torch-mlir's torch-level text, as the real torch-mlir-opt writes it."""

import subprocess

import numpy as np
import pytest

import qopt
from qopt.formats import read
from support.paths import EXAMPLES

BIAS_SCALE = (EXAMPLES / "bias-scale.mlir").read_text()
TO_TORCH = ["--torch-onnx-to-torch-backend-pipeline"]
FUSE = ["--torch-fuse-quantized-ops", "--canonicalize"]


@pytest.fixture
def convert(peer_command):
    def run(text, *flags):
        command = [peer_command("torch-mlir-opt"), *flags]
        return subprocess.run(
            command, input=text, capture_output=True, text=True, check=True
        ).stdout

    return run


def parse(text):
    return read(text.encode(), "m.mlir")


def result(module, *inputs):
    (output,) = qopt.run(module, inputs).values()
    return output


@pytest.mark.parametrize("form", [[], ["--mlir-print-op-generic", "--mlir-print-debuginfo"]])
@pytest.mark.parametrize(("flags", "bias"), [([], 2.75), (FUSE, 3.0)])
def test_only_the_fused_text_has_the_bias_scale_fault(convert, flags, bias, form):
    module = parse(convert(BIAS_SCALE, *TO_TORCH, *flags, *form))
    x = np.zeros((1, 24, 8, 8), np.float32)
    for stage in (module, qopt.lower(module)):
        assert (result(stage, x)[0, 4] == bias).all()
    # Channel 0's bias, 6 * 0.25, lies on the accumulator's grid.
    x = np.random.default_rng(0).normal(0, 20, x.shape).astype(np.float32)
    np.testing.assert_array_equal(result(module, x)[0, 0], result(parse(BIAS_SCALE), x)[0, 0])


def onnx_text(op, x, y, constants, attributes=""):
    lines = [
        f'%c{i} = torch.operator "onnx.Constant"() {{torch.onnx.value = dense<{value}> : '
        f"tensor<{''.join(f'{n}x' for n in shape)}{element}>}} : () -> {vtensor(shape, element)}"
        for i, (value, shape, element) in enumerate(constants)
    ]
    names = "".join(f", %c{i}" for i in range(len(lines)))
    types = "".join(f", {vtensor(*constant[1:])}" for constant in constants)
    return f"""func.func @main(%x: {vtensor(*x)}) -> {vtensor(*y)}
        attributes {{torch.onnx_meta.opset_version = 17 : si64}} {{
      {" ".join(lines)}
      %y = torch.operator "onnx.{op}"(%x{names}) {attributes}
        : ({vtensor(*x)}{types}) -> {vtensor(*y)}
      return %y : {vtensor(*y)}
    }}"""


def vtensor(shape, element):
    return f"!torch.vtensor<{list(shape)},{element}>"


def qlinear(op, x, w, y, channels=(), bias=None, attributes=""):
    weights = np.random.default_rng(1).integers(-9, 9, w).tolist()
    constants = [(0.5, (), "f32"), (3, (), "ui8"), (weights, w, "si8")]
    constants += [(0.25, channels, "f32"), (1, channels, "si8"), (2.0, (), "f32"), (99, (), "ui8")]
    constants += [(bias, w[:1], "si32")] if bias else []
    return onnx_text(op, (x, "ui8"), (y, "ui8"), constants, attributes)


CONV = ("QLinearConv", (1, 2, 5, 5), (3, 2, 3, 3), (1, 3, 5, 5))
PADS = "{torch.onnx.pads = [1 : si64, 1 : si64, 1 : si64, 1 : si64]}"
STAGES = [["--convert-torch-onnx-to-torch"], TO_TORCH + FUSE]


@pytest.mark.parametrize("flags", STAGES)
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (qlinear(*CONV, bias=[16, -33, 5], attributes=PADS), CONV[1]),
        (qlinear("QLinearMatMul", (4, 5), (5, 3), (4, 3)), (4, 5)),
        (qlinear("QLinearMatMul", (2, 4, 5), (2, 5, 3), (2, 4, 3)), (2, 4, 5)),
    ],
    ids=["conv", "mm", "bmm"],
)
def test_int32_sums_agree_with_the_onnx_text(convert, flags, text, shape):
    module = parse(convert(text, *flags))
    x = np.random.default_rng(0).integers(0, 30, shape, np.uint8)
    assert {"qint.conv", "qint.matmul"} & {op.name for op in module.walk()}
    for stage in (module, qopt.lower(module)):
        np.testing.assert_array_equal(result(stage, x), result(parse(text), x), strict=True)


@pytest.mark.parametrize("flags", STAGES)
def test_the_per_channel_text_adds_its_bias_unscaled(convert, flags):
    text = qlinear(*CONV, channels=(3,), bias=[16, -32, 0], attributes=PADS)
    x = np.full(CONV[1], 3, np.uint8)
    assert result(parse(text), x)[0, :, 0, 0].tolist() == [100, 97, 99]
    assert result(parse(convert(text, *flags)), x)[0, :, 0, 0].tolist() == [107, 83, 99]


Q, F, I = vtensor([2, 2], "!torch.qint8"), vtensor([2, 2], "f32"), vtensor([2, 2], "si8")  # noqa: E741
PADDED = vtensor([2, 3], "f32")
COMMUTING = f"""func.func @main(%x: {I}) -> {PADDED} {{
  %s = torch.constant.float 5.000000e-01
  %fill = torch.constant.float 1.8
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %mode = torch.constant.str "constant"
  %q = torch.aten._make_per_tensor_quantized_tensor %x, %s, %1
    : {I}, !torch.float, !torch.int -> {Q}
  %d = torch.aten.dequantize.tensor %q : {Q} -> {F}
  %t = torch.aten.transpose.int %d, %0, %1 : {F}, !torch.int, !torch.int -> {F}
  %l = torch.prim.ListConstruct %0, %1 : (!torch.int, !torch.int) -> !torch.list<int>
  %p = torch.aten.pad %t, %l, %mode, %fill
    : {F}, !torch.list<int>, !torch.str, !torch.float -> {PADDED}
  %y = torch.aten.mm %d, %p : {F}, {PADDED} -> {PADDED}
  return %y : {PADDED}
}}"""


@pytest.mark.parametrize(("flags", "fill"), [([], 1.8), (FUSE, 1.5)])
def test_fusion_truncates_the_fill_of_a_pad(convert, flags, fill):
    x = np.array([[3, 1], [1, 5]], np.int8)
    expected = np.array([[1, 0, fill], [0, 4, 2 * fill]], np.float32)
    np.testing.assert_array_equal(result(parse(convert(COMMUTING, *flags)), x), expected)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("aten.transpose.int", "aten.foo", "m.mlir:10:3: unsupported op torch.aten.foo"),
        ("constant.int 1", "constant.int 300", "a zero point is not among the int8 codes"),
        ("mm %d, %p : " + F, "mm %q, %p : " + Q, "both operands must be quantized"),
        ("aten.transpose.int", "aten.int_repr", "this form is not supported"),
    ],
)
def test_refusals(old, new, cause):
    with pytest.raises(qopt.Error, match=cause):
        parse(COMMUTING.replace(old, new))
