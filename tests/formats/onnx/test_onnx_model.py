"""Reading `.onnx` files, sound and unsound."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import qopt
from qopt.dialects.locations import location, source_name
from qopt.dialects.program import body_ops, entry, input_ports, output_ports
from qopt.dialects.tensors import tensor_type
from qopt.formats import load, read
from qopt.formats.building.importer import Importer
from qopt.formats.building.node import ELEMENT_NAMES, Node, Result
from qopt.formats.building.problems import Problems
from qopt.formats.onnx.inference import infer_results
from qopt.formats.onnx.rules import ONNX_RULES

X = np.float32([[-3, 0.5, 2], [7, -1, 300]])


def model(body, signature="(float[2,3] x) => (float[] y)", opset=21):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(f"{header} main {signature} {{ {body} }}")


def holding(tensor):
    proto = model("y = Identity(w)", "() => (float[] y)")
    tensor.name = "w"
    proto.graph.initializer.append(tensor)
    proto.graph.output[0].type.tensor_type.elem_type = tensor.data_type
    return proto


def refusal(source):
    with pytest.raises(qopt.Error) as caught:
        load(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "opset, body",
    [
        (10, "y = Clip<min = -2.0, max = 6.0>(x)"),
        (10, "y = Clip<max = 6.0>(x)"),
        (10, "y = Pad<pads = [0, 1, 2, 0], value = 1.5>(x)"),
        (10, 'y = Pad<pads = [0, 1, 0, 2], mode = "reflect">(x)'),
        (13, "c = Constant<value_floats = [1.0, 2.0, 0.1]>() y = Add(x, c)"),
        (13, "c = Constant<value_ints = [3, -1]>() y = Reshape(x, c)"),
        (19, "i = Cast<to = 6, saturate = 1>(x) y = Cast<to = 1>(i)"),
        (
            13,
            "s = Constant<value_float = 0.7>() q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
        ),
        (
            21,
            """s = Constant<value_float = 0.7>()
            q = QuantizeLinear<output_dtype = 3, block_size = 0>(x, s)
            y = com.microsoft.DequantizeLinear(q, s)""",
        ),
    ],
)
def test_each_opset_means_what_it_does_to_onnxruntime(opset, body):
    proto = model(body, opset=opset)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": X})
    np.testing.assert_array_equal(qopt.run(load(proto), [X])["y"], expected, strict=True)


def test_attributes_of_the_first_opsets():
    proto = model("r = Reshape<shape = [3, 2]>(x) y = Concat(r, r)", opset=3)
    np.testing.assert_array_equal(qopt.run(load(proto), [X])["y"], np.hstack([X.reshape(3, 2)] * 2))


def test_element_codes_are_those_of_onnx():
    for code, name in enumerate(ELEMENT_NAMES):
        if name not in ("undefined", "string"):
            assert helper.tensor_dtype_to_np_dtype(code).name == name


def test_unsorted_and_unnamed_nodes():
    ops = body_ops(entry(load(model("y = Add(a, b) b = Relu(a) [first] a = Relu(x)"))))
    assert [source_name(op) for op in ops] == ["first", "b", "y"]


def test_an_initializer_that_is_listed_as_an_input_is_a_constant():
    proto = model("y = Add(x, w)", "(float[2,3] x, float w = {2}) => (float[2,3] y)")
    np.testing.assert_array_equal(qopt.run(load(proto), [X])["y"], X + 2)


@pytest.mark.parametrize("batch, symbol", [("N", "N"), (0, ""), (-1, ""), (None, ""), ("?", "")])
def test_a_dynamic_batch_outweighs_stale_declarations(batch, symbol):
    proto = model("h = Relu(x) y = Relu(h)", "(float[1,3] x) => (float[1,3] y) <float[1,9] h>")
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, [batch, 3]))
    function = entry(load(proto))
    (port,) = input_ports(function)
    assert (port.dims or ("", "")) == (symbol, "")
    assert port.shape == output_ports(function)[0].shape == (None, 3)


def test_a_shape_given_at_run_time():
    module = load(model("y = Reshape(x, s)", "(float[2,3] x, int64[3] s) => (float[] y)"))
    assert qopt.run(module, [X, np.int64([3, 1, 2])])["y"].shape == (3, 1, 2)


def test_the_onnx_library_infers_for_ops_without_a_rule():
    importer = Importer(Problems(), ONNX_RULES)
    x = importer.add_argument(tensor_type((None, 1, 5), np.float16))
    axes = importer.add_constant(np.int64([1]), location())
    assert infer_results(Node("Squeeze", [x, axes], {}, location())) == [
        Result((None, 5), np.dtype(np.float16))
    ]
    assert infer_results(Node("ArgMax", [x], {"axis": 2}, location(), opset=11)) == [
        Result((None, 1, 1), np.dtype(np.int64))
    ]
    with pytest.raises(qopt.Error, match="axis"):
        infer_results(Node("ArgMax", [x], {"axis": 7}, location()))


def test_a_second_result_is_refused_only_if_it_is_used():
    body = "y, i = AveragePool<kernel_shape = [2]>(x)"
    assert len(body_ops(entry(load(model(body, "(float[1,1,4] x) => (float[] y)"))))) == 1
    assert "2 results" in refusal(model(body, "(float[1,1,4] x) => (float[] y, int64[] i)"))


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int64, np.float16, ml_dtypes.int4, ml_dtypes.uint4]
)
def test_tensor_encodings(dtype, raw):
    values = np.int8([-8, 7, 0, 1, -1]).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = numpy_helper.from_array(values) if raw else helper.make_tensor("", code, [5], values)
    found = body_ops(entry(load(holding(tensor))))[0].value
    assert found.dtype == values.dtype and found.tolist() == values.tolist()


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"dims": [3], "raw_data": b"12"}, "needs 3 bytes, not 2"),
        ({"dims": [3], "int32_data": [1, 2]}, "length of shape [3]"),
        ({"dims": [3]}, "length of shape [3]"),
        ({"dims": [1], "int32_data": [200]}, "out of range for int8"),
        ({"dims": [-1], "raw_data": b"12"}, "negative"),
        ({"dims": [2**40, 2**40]}, "beyond the limit"),
    ],
)
def test_bad_tensors(fields, cause):
    message = refusal(holding(TensorProto(data_type=TensorProto.INT8, **fields)))
    assert "initializer 'w'" in message and cause in message


@pytest.mark.parametrize(
    "body, cause",
    [
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Relu(x)", "'y' is defined twice"),
        ("y = Relu(nowhere)", "Relu 'y' reads 'nowhere', which is not defined"),
        ("z = Relu(x)", "output 'y' is not defined"),
        ("y = Cast<to = 6>(x)", "output 'y': it is declared as float32, but is int32"),
        ("y = Cast(x)", "'to' is missing"),
        ("y = Add<broadcast = 1, axis = 0>(x, x)", "unknown attribute 'axis'"),
        ("y = Flatten<axis = 1.5>(x)", "'axis' must be an integer"),
        ("y = Flatten<axis = 0, axis = 1>(x)", "given twice"),
        ("y = Transpose<perm = [0, 0]>(x)", "no permutation"),
        ("y = Add(x)", "operand 'b' is missing"),
        ("s = Constant<value_float = 0.0>() y = QuantizeLinear(x, s)", "scale"),
    ],
)
def test_bad_graphs(body, cause):
    assert cause in refusal(model(body))


@pytest.mark.parametrize(
    "type, cause",
    [("float[]", "no shape"), ("seq(float[2])", "only tensors"), ("float[99999,99999]", "limit")],
)
def test_bad_inputs(type, cause):
    assert cause in refusal(model("y = Relu(x)", f"({type} x) => (float[] y)"))


@pytest.mark.parametrize("opset", [0, 999])
def test_an_unknown_opset_is_refused(opset):
    assert f"opset {opset} is unknown" in refusal(model("y = Relu(x)", opset=opset))


def test_an_op_of_another_domain_is_not_taken_for_the_standard_one():
    module = qopt.load(model("y = my.domain.Relu(x)"))
    with pytest.raises(qopt.Error, match=r"run my\.domain\.Relu"):
        qopt.check(module)


def test_all_problems_come_in_one_message():
    body = """c = Relu<slope = 2>(x) d = Relu<slope = 2>(c)
              y = Pad<mode = "mirror">(d, d)"""
    assert refusal(model(body, "(float[2] x, string[1] s) => (float[] y)")) == (
        "<model>: input 's': unsupported element type string; "
        "onnx.Relu 'c' (and 1 more): unknown attribute 'slope'; "
        "onnx.Pad 'y': 'mode' must be one of "
        '"constant", "reflect", "edge", "wrap", not mirror'
    )


def test_external_data_as_onnx_writes_it(tmp_path):
    path = tmp_path / "m.onnx"
    proto = holding(numpy_helper.from_array(X))
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0, location="w.bin")
    np.testing.assert_array_equal(qopt.run(load(path), [])["y"], X)
    assert "must be given by its path" in refusal(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    "entries, cause",
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "absent.bin"}, "is missing"),
        ({"location": "w.bin", "offset": "1"}, "too short"),
        ({"location": "w.bin", "offset": "one"}, "w.bin"),
        ({"location": "w.bin", "length": "3"}, "3 bytes, not 4"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "outside.bin", folder / "w.bin"):
        path.write_bytes(b"1234")
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    tensor = TensorProto(data_type=TensorProto.INT8, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    (folder / "m.onnx").write_bytes(holding(tensor).SerializeToString())
    assert cause in refusal(folder / "m.onnx")


@pytest.mark.parametrize("name", ["m.onnx", "m.mlir"])
@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"ML\xefR\x0d", "bytecode"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "an ONNX model"),
    ],
)
def test_files_that_are_no_model(tmp_path, name, data, cause):
    (path := tmp_path / name).write_bytes(data)
    assert refusal(path).startswith(f"{path}: ") and cause in refusal(path)


def test_paths_that_are_no_file(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "directory" in refusal(tmp_path)
    assert "not int" in refusal(3)


def test_content_outweighs_the_suffix():
    assert len(body_ops(entry(read(model("y = Relu(x)").SerializeToString(), "m.mlir")))) == 1
    assert body_ops(entry(read(b"func.func @main() { return }", "m.onnx"))) == []


def test_a_model_cut_anywhere_is_refused():
    proto = holding(numpy_helper.from_array(X))
    del proto.opset_import[1]
    data = proto.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(qopt.Error, match=r"^m\.onnx: .*(empty|truncated)"):
            read(data[:length], "m.onnx")
