"""Small programs for tests, and questions about them."""

import re

import onnx.parser
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from qopt.dialects.program import Port, build_function, verify
from qopt.dialects.tensors import tensor_type

_FLOAT_ARITHMETIC = re.compile(
    r"onnx\.(Q?Linear|Q|Global)*(Conv|MatMul|Gemm|Add|Relu|Clip|AveragePool)\w*"
    r"|torch\.(aten|quantized)\.\w+"
)


def unlowered(module):
    """The names of the arithmetic ops that are not in `qint`."""
    return [op.name for op in module.walk() if _FLOAT_ARITHMETIC.fullmatch(op.name)]


def parse_graph(text):
    """A model from a graph in ONNX's text syntax."""
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(header + text)


def single_op(kind, inputs, shape, dtype, **properties):
    """A module that applies one op to arguments like `inputs`, and calls its result `y`."""
    body = Block(arg_types=[tensor_type(x.shape, x.dtype) for x in inputs])
    body.add_op(op := kind.of(body.args, tensor_type(shape, dtype), **properties))
    ports = [Port(f"arg{index}", value) for index, value in enumerate(body.args)]
    module = ModuleOp([build_function("main", body, ports, [Port("y", op.result)])])
    verify(module)
    return module
