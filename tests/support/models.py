"""Small ONNX models from node lists in ONNX's text syntax, and ways to run them."""

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

import qopt
from qopt.formats.onnx.writer import export_model
from qopt.passes.list_float_ops import float_ops


def model_of(nodes, inputs, dynamic=False, opset=21, **constants):
    """A model with the output `y`. With `dynamic`, the first axis of the input `x` is."""
    graph = onnx.parser.parse_graph(f"main () => () {{ {nodes} }}")
    for name, value in inputs.items():
        dims = ["batch", *value.shape[1:]] if dynamic and name == "x" else value.shape
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, dtype, dims))
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()
    )
    graph.output.add().name = "y"
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run_onnxruntime(onnxruntime, model, inputs):
    """Each node as it stands."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(["y"], inputs)[0]


def run_both_ways(model, inputs):
    """`y` as written and lowered, and the lowered module, once the checker has passed it."""
    source = qopt.load(model)
    report = qopt.check(source, inputs)
    assert report.verdict in ("exact", "rounding"), report.to_json()
    lowered = qopt.lower(source)
    return [qopt.run(module, inputs)["y"] for module in (source, lowered)], lowered


def reasons(module):
    """Why each kind of op stays float."""
    return {op.name: reason for op, reason in float_ops(module)}


def round_trip(module, inputs, expected=None):
    """The module as an ONNX model, which must be standard and give the same bits."""
    model = export_model(module)
    onnx.checker.check_model(model, full_check=True)
    expected, got = expected or qopt.run(module, inputs), qopt.run(qopt.load(model), inputs)
    assert list(got) == list(expected)
    for name, value in expected.items():
        assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape)
        assert got[name].tobytes() == value.tobytes()
    return model
