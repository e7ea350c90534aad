"""What torch-mlir's pipelines make of whole networks, against onnxruntime and PyTorch."""

import subprocess

import numpy as np
import onnx
import pytest

import qopt
from qopt.formats.mlir.pass_logs import find_log, fingerprint
from qopt.formats.mlir.reader import parse_text
from support.effort import some

RNG = np.random.default_rng(0)
IMAGE = RNG.normal(0, 1, (1, 2, 5, 6)).astype(np.float32)
TO_TORCH = "--convert-torch-onnx-to-torch"
PIPELINE = "--torch-onnx-to-torch-backend-pipeline"
TO_LINALG = "--torch-backend-to-linalg-on-tensors-backend-pipeline"


@pytest.fixture
def compiled(peer_command):
    """A graph's expected results, and torch-mlir-opt's run on it."""
    runtime = pytest.importorskip("onnxruntime")
    importer = pytest.importorskip("torch_mlir.extras.onnx_importer")
    from torch_mlir import ir
    from torch_mlir.dialects import torch as dialect

    def run(graph, inputs, *flags):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> main {graph}')
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        feeds = {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)}
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        expected = runtime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
        dialect.register_dialect(context := ir.Context())
        info = importer.ModelInfo(model)
        module = info.create_module(context=context).operation
        importer.NodeImporter.define_function(info.main_graph, module).import_all()
        command = [peer_command("torch-mlir-opt"), "--mlir-disable-threading", *flags]
        done = subprocess.run(
            command, input=module.get_asm(), capture_output=True, text=True, check=True
        )
        return expected, done

    return run


def assert_gives(text, inputs, expected):
    module = parse_text(text, "m.mlir", shapes=[x.shape for x in inputs])
    for got, wanted in zip(qopt.run(module, inputs).values(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


def on_image(result, body, constants=""):
    return f"(float[1,2,5,6] x) => (float{result} y) {constants} {{ {body} }}", [IMAGE]


def resize(mode, coordinates, nearest="floor", by='"", sizes'):
    return on_image(
        "[1,2,7,15]",
        f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}", '
        f'nearest_mode="{nearest}">(x, "", {by})',
        "<int64[4] sizes = {1,2,7,15}, float[4] scales = {1,1,1.5,2.5}>",
    )


CODES = np.array([[-128, 5, 127], [3, -7, 0]], np.int8)
GRAPHS = {
    "flatten": on_image("[2,30]", "y = Flatten<axis=2>(x)"),
    "dilated pool": on_image(
        "[1,2,3,2]", "y = AveragePool<kernel_shape=[2,2], strides=[1,2], dilations=[2,3]>(x)"
    ),
    "uneven pads": on_image("[1,2,4,7]", "y = AveragePool<kernel_shape=[3,3], pads=[0,1,1,2]>(x)"),
    "nearest": resize("nearest", "asymmetric"),
    "nearest by scales": resize("nearest", "half_pixel", "round_prefer_floor", by="scales"),
    "linear": resize("linear", "half_pixel"),
    "linear by scales": resize("linear", "asymmetric", by="scales"),
    "corners": resize("linear", "align_corners", by="scales"),
    "cubic": resize("cubic", "pytorch_half_pixel"),
    "layer norm": (
        """(float[1,2,5,6] x) => (float[1,2,5,6] y, float[1,2,5,1] m, float[1,2,5,1] r)
        <float[6] w = {1,2,3,4,5,6}, float[6] b = {0,1,0,-1,2,3}>
        { y, m, r = LayerNormalization<epsilon=0.1>(x, w, b) }""",
        [IMAGE],
    ),
    "instance norm": on_image(
        "[1,2,5,6]", "y = InstanceNormalization(x, w, w)", "<float[2] w = {2,-1}>"
    ),
    "prelu": on_image("[1,2,5,6]", "y = PRelu(x, w)", "<float[2,1,1] w = {0.5,-2}>"),
    "split": on_image("[1,2,5,4]", "a, y = Split<axis=3>(x, n)", "<int64[2] n = {2,4}>"),
    "integer division": (
        "(int64[4] a, int64[4] b) => (int64[4] y) { y = Div(a, b) }",
        [np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])],
    ),
    "scales as arguments": (
        """(int8[2,3] x, float[3] s, int8[3] z, float t, int8 u) => (int8[2,3] y) {
          r = DequantizeLinear(x, s, z)
          y = QuantizeLinear(r, t, u) }""",
        [CODES, np.float32([0.5, 0.3, 2]), CODES[1], np.array(0.7, "f4"), np.array(-3, "i1")],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_converted_ops_keep_their_values(compiled, name):
    graph, inputs = GRAPHS[name]
    expected, done = compiled(graph, inputs, TO_TORCH)
    assert "onnx." not in done.stdout.replace("torch.onnx_meta", "")
    assert_gives(done.stdout, inputs, expected)


DYNAMIC = """(float[b,s,4] x) => (float[s,b,3] y)
<int8[4,3] w = {1,-2,3,40,5,-60,7,8,9,-10,11,12}, int8 wz = {1}, int64[1] first = {0},
 int64[1] second = {1}, int64[1] three = {3}> {
  q, scale, zero = DynamicQuantizeLinear(x)
  sums = MatMulInteger(q, w, zero, wz)
  real = Cast<to=1>(sums)
  scaled = Mul(real, scale)
  sizes = Shape(x)
  batch = Slice(sizes, first, second)
  length = Gather(sizes, second)
  shape = Concat<axis=0>(length, batch, three)
  y = Reshape(scaled, shape)
}"""


def test_every_dump_of_a_dynamic_quantization_with_dynamic_sizes(compiled, tmp_path):
    inputs = [RNG.normal(1, 2, (2, 3, 4)).astype(np.float32)]
    printing = ["--mlir-print-ir-after-all", "--mlir-print-ir-after-change"]
    expected, done = compiled(DYNAMIC, inputs, PIPELINE, TO_LINALG, *printing)
    (log := tmp_path / "passes.log").write_text(done.stderr)
    dumps = [dump for dump in find_log(str(log)).dumps if not dump.other]
    texts = {fingerprint(text := dump.text()): text for dump in dumps}
    for op in ("torch.shape.calculate", "prim.NumToTensor", "torch_c.to_f64", "linalg.generic"):
        assert any(op in text for text in texts.values())
    for text in some(texts.values(), 3):
        assert_gives(text, inputs, expected)


X, Q = "!torch.vtensor<[2,3],f32>", "!torch.vtensor<[2,3],!torch.qint8>"
SCALARS = f"""func.func @main(%x: {X}, %s: !torch.float, %z: !torch.int) -> ({X}, !torch.int) {{
  %int8 = torch.constant.int 12
  %two = torch.constant.int 2
  %half = torch.aten.floordiv.int %z, %two : !torch.int, !torch.int -> !torch.int
  %square = torch.aten.mul.float %s, %s : !torch.float, !torch.float -> !torch.float
  %q = torch.aten.quantize_per_tensor %x, %square, %half, %int8
    : {X}, !torch.float, !torch.int, !torch.int -> {Q}
  %d = torch.aten.dequantize.self %q : {Q} -> {X}
  %y = torch.aten.add.Scalar %d, %s, %z : {X}, !torch.float, !torch.int -> {X}
  return %y, %half : {X}, !torch.int
}}"""


def test_numbers_can_be_arguments():
    torch = pytest.importorskip("torch")
    x = IMAGE[0, 0, :2, :3] * 20
    rounded = torch.fake_quantize_per_tensor_affine(torch.tensor(x), 0.3 * 0.3, -4, -128, 127)
    expected = [torch.add(rounded, 0.3, alpha=-7).numpy(), np.array(-4)]
    assert_gives(SCALARS, [x, np.array(0.3), np.array(-7)], expected)


def test_an_axis_cannot_be_an_argument():
    text = SCALARS.replace(
        "add.Scalar %d, %s, %z : " + X + ", !torch.float",
        "transpose.int %d, %z, %z : " + X + ", !torch.int",
    )
    with pytest.raises(qopt.Error, match="a number that depends on the inputs' values"):
        parse_text(text, "m.mlir")
