"""onnxruntime's CPU kernels, through QOperator and QDQ models."""

import numpy as np
from onnx import helper, numpy_helper

from .cases import Refused, Tensor

_STANDARD = {
    "quantize": "QuantizeLinear",
    "dequantize": "DequantizeLinear",
    "conv": "QLinearConv",
    "ConvInteger": "ConvInteger",
    "MatMulInteger": "MatMulInteger",
    "DynamicQuantizeLinear": "DynamicQuantizeLinear",
}
_MICROSOFT = {
    "matmul": "QGemm",
    "add": "QLinearAdd",
    "mul": "QLinearMul",
    "pool": "QLinearAveragePool",
    "MatMulIntegerToFloat": "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul": "DynamicQuantizeMatMul",
}
_FLOAT = {"conv": "Conv", "matmul": "MatMul", "add": "Add", "mul": "Mul", "pool": "AveragePool"}


def _parameters(tensor):
    if tensor.scale is None:
        return []
    return [tensor.scale, np.full(tensor.scale.shape, tensor.zero_point, tensor.dtype)]


class _Graph:
    def __init__(self, case):
        self.case, self.nodes, self.constants = case, [], []
        self.inputs = [f"arg{index}" for index in range(len(case.arguments))]
        self.window = {k: v for k, v in case.window.items() if k != "channels_last"}
        self.w = case.w and (self.inputs[-1] if case.feeds_weights else case.stored_weights)

    def name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        self.constants.append(numpy_helper.from_array(operand, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, *operands, **attributes):
        name, domain = f"n{len(self.nodes)}", "com.microsoft" * (op[0] == ".")
        results = [name, "scale", "zero"] if op == "DynamicQuantizeLinear" else [name]
        operands = [self.name(operand) for operand in operands]
        node = helper.make_node(
            op.lstrip("."), operands, results, name, domain=domain, **attributes
        )
        self.nodes.append(node)
        return name

    def operator(self):
        case, op = self.case, self.case.op
        x = [
            v for n, x in zip(self.inputs, case.inputs, strict=False) for v in (n, *_parameters(x))
        ]
        w, y = [self.w, *_parameters(case.w)] if case.w else [], _parameters(case.y)
        kind, window = _STANDARD.get(op) or "." + _MICROSOFT[op], self.window
        if op == "matmul" and (case.x.values.ndim > 2 or (case.bias is None and y and not window)):
            kind, operands = "QLinearMatMul", x + w + y
        elif op == "matmul":
            operands = [*x, *w, case.bias, *y]
        elif op.endswith("Integer"):
            operands = [x[0], w[0], x[2], w[2]]
        elif op == "MatMulIntegerToFloat":
            operands = [x[0], w[0], x[1], w[1], x[2], w[2], case.bias]
        else:
            operands = x + w + y + [case.bias] * bool(w)
        if op == "pool" and not window:
            kind = ".QLinearGlobalAveragePool"
        if op in ("quantize", "dequantize"):
            window = {"axis": 0}
        return self.node(kind, *operands, **window)

    def real(self, value, tensor, axis=0):
        if tensor.scale is None:
            return value
        return self.node("DequantizeLinear", value, *_parameters(tensor), axis=axis)

    def qdq(self, inner):
        """If `inner`, int8 codes come from a quantize and go to a dequantize, as in a network."""
        case, window, op = self.case, self.window, _FLOAT.get(self.case.op, self.case.op)
        operands = []
        for name, x in zip(self.inputs, [*case.inputs, case.w], strict=False):
            if inner and x.dtype == np.int8 and not x.scale.ndim:
                floats = self.node("Cast", name, to=1)
                floats = self.node("Sub", floats, np.array(x.zero_point, np.float32))
                name = self.node(
                    "QuantizeLinear", self.node("Mul", floats, x.scale), *_parameters(x)
                )
            is_reshaped = case.reshaped and not operands and x.dtype == np.uint8
            name = self.node("Reshape", name, np.array([-1])) if is_reshaped else name
            name = self.real(name, x, -(x is case.w and op == "MatMul"))
            shape = np.array(x.values.shape)
            operands.append(self.node("Reshape", name, shape) if is_reshaped else name)
        if case.w and not case.feeds_weights:
            operands.append(self.real(self.w, case.w, -(op == "MatMul")))
        if case.bias is not None:
            step = np.asarray(case.x.scale * case.w.scale) if case.bias.dtype == np.int32 else None
            operands.append(self.real(case.bias, Tensor(case.bias, step)))
        if op == "MatMul" and case.x.values.ndim == 2 and (window or case.bias is not None):
            op = "Gemm"
        if op == "Resize":
            operands += [None, np.array([1, 1, *window["factors"]], np.float32)]
            window = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        if op == "MatMul" and case.bias is not None:
            y = self.node("Add", self.node(op, *operands[:2]), operands[2])
        elif op == "requantize":
            y = operands[0]
        else:
            y = self.node("Global" * (op.endswith("Pool") and not window) + op, *operands, **window)
        if case.clamp == (0, np.inf):
            y = self.node("Relu", y)
        elif case.clamp:
            y = self.node("Clip", y, *(np.array(end, np.float32) for end in case.clamp))
        if case.y.scale is None:
            return y
        y = self.node("QuantizeLinear", y, *_parameters(case.y))
        if not inner or case.y.dtype != np.int8:
            return y
        y = self.node("Round", self.node("Div", self.real(y, case.y), case.y.scale))
        return self.node("Cast", self.node("Add", y, np.array(case.y.zero_point, np.float32)), to=3)


def _is_operator(case):
    """Whether the case is to be written as one quantized op, and can be."""
    if case.op not in _FLOAT:
        return case.op in _STANDARD | _MICROSOFT
    has_float_bias = case.bias is not None and case.bias.dtype != np.int32
    is_stacked = case.op == "matmul" and case.x.values.ndim > 2
    lacks_operator = is_stacked and (case.y.scale is None or case.window or case.bias is not None)
    return not (case.qdq or case.clamp or has_float_bias or lacks_operator)


def _port(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def model(case, inner=True):
    graph = _Graph(case)
    graph.operator() if _is_operator(case) else graph.qdq(inner)
    graph.nodes[-1].name, graph.nodes[-1].output[0] = "layer", "y"
    ports = [
        _port(name, x.dtype, x.shape) for name, x in zip(graph.inputs, case.arguments, strict=True)
    ]
    graph = helper.make_graph(
        graph.nodes, "main", ports, [_port("y", case.y.dtype)], graph.constants
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run_model(proto, arguments, exact_sums):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, arguments, strict=True)))[0]


def run(case, exact_sums=False):
    try:
        return run_model(model(case), case.arguments, exact_sums)
    except Exception as error:
        if type(error).__module__.startswith("onnxruntime"):  # Its errors share no class.
            raise Refused(str(error)) from error
        raise
