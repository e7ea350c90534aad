"""One quantized op at a time, as a .tflite file and as the same op in ONNX's QDQ form."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from .cases import Refused


class Codes(NamedTuple):
    values: np.ndarray
    scale: object
    zero_point: int = 0
    constant: bool = False
    axis: int = 0


class Single(NamedTuple):
    op: str
    options: tuple
    """The name of LiteRT's table of options, and its fields."""
    operands: list
    y: Codes
    nodes: list
    """Each is an ONNX op, its operands and its attributes. A number is one of `operands`,
    dequantized, and `None` the result of the node before."""

    @property
    def inputs(self):
        return [x.values for x in self.operands if not x.constant]


def flatbuffer(case):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    tensors, buffers = [], [schema.BufferT()]
    for x in (*case.operands, case.y):
        element = getattr(schema.TensorType, x.values.dtype.name.upper())
        tensors.append(schema.TensorT(shape=x.values.shape, type=element, name=f"t{len(tensors)}"))
        if x.scale is not None:
            scale = np.ravel(x.scale).astype(np.float32)
            tensors[-1].quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=[x.zero_point] * scale.size, quantizedDimension=x.axis
            )
        if x.constant:
            tensors[-1].buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(x.values.tobytes(), np.uint8)))
    count = len(case.operands)
    operator = schema.OperatorT(inputs=list(range(count)), outputs=[count])
    if case.options:
        name, fields = case.options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{name}Options")
        operator.builtinOptions = getattr(schema, f"{name}OptionsT")(**fields)
    code = getattr(schema.BuiltinOperator, case.op)
    inputs = [index for index, x in enumerate(case.operands) if not x.constant]
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
        ],
        subgraphs=[schema.SubGraphT(tensors, inputs, [count], [operator])],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run(case, target):
    if target == "tflite-micro":
        from tflite_micro import runtime

        try:
            micro = runtime.Interpreter.from_bytes(flatbuffer(case), arena_size=2**22)
            for index, values in enumerate(case.inputs):
                micro.set_input(values, index)
            micro.invoke()
        except RuntimeError as error:
            raise Refused(str(error)) from error
        return micro.get_output(0)
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType["AUTO" if target == "xnnpack" else "BUILTIN_REF"]
    try:
        runner = Interpreter(model_content=flatbuffer(case), experimental_op_resolver_type=resolver)
        runner.allocate_tensors()
        for port, values in zip(runner.get_input_details(), case.inputs, strict=True):
            runner.set_tensor(port["index"], values)
        runner.invoke()
    except RuntimeError as error:
        raise Refused(str(error)) from error
    return runner.get_tensor(runner.get_output_details()[0]["index"])


def _port(name, values):
    element = helper.np_dtype_to_tensor_dtype(values.dtype)
    return helper.make_tensor_value_info(name, element, values.shape)


def qdq_model(case):
    constants, nodes, ports = [], [], []

    def constant(values):
        constants.append(numpy_helper.from_array(np.asarray(values), f"c{len(constants)}"))
        return constants[-1].name

    def node(kind, *operands, **attributes):
        name = f"n{len(nodes)}"
        nodes.append(helper.make_node(kind, operands, [name], name, **attributes))
        return name

    def grid(x):
        scale = np.asarray(x.scale, np.float32)
        return constant(scale), constant(np.full(scale.shape, x.zero_point, x.values.dtype))

    def operand(item, last):
        if item is None or isinstance(item, str):
            return last if item is None else item
        if not isinstance(item, int):
            return constant(item)
        if not (x := case.operands[item]).constant:
            ports.append(_port(f"x{item}", x.values))
        codes = constant(x.values) if x.constant else f"x{item}"
        return node("DequantizeLinear", codes, *grid(x), axis=x.axis)

    last = None
    for kind, operands, attributes in case.nodes:
        last = node(kind, *[operand(item, last) for item in operands], **attributes)
    last = node("QuantizeLinear", last or operand(0, None), *grid(case.y))
    graph = helper.make_graph(nodes, "op", ports, [_port(last, case.y.values)], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
