"""LiteRT's reference kernels and its XNNPACK delegate, through one-op flatbuffers."""

import numpy as np

from .cases import Refused, Tensor


def _channels_last(array):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if array.ndim == 4 else array


def _operator(schema, case):
    """The op's name, its options and its constant operands with their quantized dimension."""
    window = case.window
    if case.op in ("quantize", "dequantize", "add", "mul"):
        return case.op.upper(), getattr(schema, f"{case.op.title()}OptionsT")(), []
    if case.op != "matmul":
        stride = window.get("strides", (1,))[0]
        padding = schema.Padding.SAME if any(window.get("pads", ())) else schema.Padding.VALID
        sliding = {"padding": padding, "strideH": stride, "strideW": stride}
    if case.op == "pool":
        height, width = window.get("kernel_shape", case.x.values.shape[2:])
        options = schema.Pool2DOptionsT(**sliding, filterHeight=height, filterWidth=width)
        return "AVERAGE_POOL_2D", options, []
    bias = Tensor(case.bias, np.asarray(case.x.scale * case.w.scale)), 0
    if case.op == "matmul":
        return "FULLY_CONNECTED", schema.FullyConnectedOptionsT(), [(case.w, 0), bias]
    sliding["dilationHFactor"], sliding["dilationWFactor"] = window["dilations"]
    if case.w.values.shape[1] > 1:
        return "CONV_2D", schema.Conv2DOptionsT(**sliding), [(case.w, 0), bias]
    w = case.w._replace(values=case.w.values.swapaxes(0, 1))
    repeats = len(case.bias) // window["group"]
    options = schema.DepthwiseConv2DOptionsT(**sliding, depthMultiplier=repeats)
    return "DEPTHWISE_CONV_2D", options, [(w, 3), bias]


def _flatbuffer(case):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    tensors, buffers = [], [schema.BufferT()]

    def declare(tensor, dimension=None):
        values = _channels_last(tensor.values)
        element = getattr(schema.TensorType, values.dtype.name.upper())
        entry = schema.TensorT(shape=values.shape, type=element, name=f"t{len(tensors)}")
        if tensor.scale is not None:
            entry.quantization = schema.QuantizationParametersT(
                scale=tensor.scale.reshape(-1),
                zeroPoint=[tensor.zero_point] * tensor.scale.size,
                quantizedDimension=dimension or 0,
            )
        if dimension is not None:
            entry.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        tensors.append(entry)
        return len(tensors) - 1

    name, options, constants = _operator(schema, case)
    inputs, outputs = [declare(x) for x in case.inputs], [declare(case.y)]
    operator = schema.OperatorT(
        inputs=inputs + [declare(*constant) for constant in constants],
        outputs=outputs,
        builtinOptionsType=getattr(schema.BuiltinOptions, type(options).__name__[:-1]),
        builtinOptions=options,
    )
    code = getattr(schema.BuiltinOperator, name)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors, inputs, outputs, [operator])],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run(case, kernels):
    """`kernels` is `BUILTIN_REF`, or `AUTO` for XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    model, resolver = _flatbuffer(case), OpResolverType[kernels]
    try:
        runner = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
        runner.allocate_tensors()
        for port, values in zip(runner.get_input_details(), case.arguments, strict=True):
            runner.set_tensor(port["index"], _channels_last(values))
        runner.invoke()
    except RuntimeError as error:
        raise Refused(str(error)) from error
    y = runner.get_tensor(runner.get_output_details()[0]["index"])
    return np.moveaxis(y, -1, 1) if y.ndim == 4 else y
