"""onnxruntime's CPU kernels, through QOperator models."""

import numpy as np
from onnx import helper, numpy_helper

_OPS = {
    "quantize": "QuantizeLinear",
    "dequantize": "DequantizeLinear",
    "conv": "QLinearConv",
    "matmul": "QGemm",
    "add": "QLinearAdd",
    "mul": "QLinearMul",
}


def _parameters(tensor):
    if tensor.scale is None:
        return []
    return [tensor.scale, np.full(tensor.scale.shape, tensor.zero_point, tensor.dtype)]


def _port(name, array):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)


def model(case):
    names = [f"arg{index}" for index in range(len(case.inputs))]
    operands = [v for n, x in zip(names, case.inputs, strict=True) for v in (n, *_parameters(x))]
    y, attributes = _parameters(case.y), dict(case.window)
    if case.op == "conv":
        operands += [case.w.values, *_parameters(case.w), *y, case.bias]
    elif case.op == "matmul":
        operands += [case.w.values.T, *_parameters(case.w), case.bias, *y]
    else:
        operands += y
    op = _OPS.get(case.op, "QLinearAveragePool" if case.window else "QLinearGlobalAveragePool")
    domain = "" if case.op in ("quantize", "dequantize", "conv") else "com.microsoft"
    constants = {f"c{i}": v for i, v in enumerate(operands) if not isinstance(v, str)}
    operands = [v if isinstance(v, str) else f"c{i}" for i, v in enumerate(operands)]
    graph = helper.make_graph(
        [helper.make_node(op, operands, ["y"], "layer", domain=domain, **attributes)],
        "main",
        [_port(name, x) for name, x in zip(names, case.arguments, strict=True)],
        [_port("y", case.y.values)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run_model(proto, arguments, exact_sums):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, arguments, strict=True)))[0]


def run(case, exact_sums=False):
    return run_model(model(case), case.arguments, exact_sums)
