"""Small seeded networks, quantized by onnxruntime's own tools."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, TOKENS, WORDS = 16, 8, 50


class Network:
    """A float model under construction. An operand is a value's name, or a constant."""

    def __init__(self, dtype=np.float32):
        self.dtype = np.dtype(dtype)
        self.rng, self.nodes, self.constants = np.random.default_rng(0), [], []

    def add(self, op, name, *operands, **attributes):
        inputs = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(operands)]
        for label, operand in zip(inputs, operands, strict=True):
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(np.asarray(operand), label))
        self.nodes.append(helper.make_node(op, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def normal(self, *shape, gain=1.0):
        return (gain * self.rng.standard_normal(shape)).astype(self.dtype)

    def model(self, inputs, shape):
        ports = [helper.make_tensor_value_info(*port) for port in inputs]
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], element, shape)
        graph = helper.make_graph(self.nodes, "main", ports, [result], self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def cnn():
    net = Network()

    def conv(name, x, channels):
        gains = net.rng.uniform(0.4, 2, (8, 1, 1, 1)).astype(np.float32)
        w = net.normal(8, channels, 3, 3, gain=(9 * channels) ** -0.5) * gains
        return net.add("Conv", name, x, w, net.normal(8, gain=0.5), pads=[1] * 4)

    x = net.add("Relu", "stem.relu", conv("stem", "x", 3))
    for block in ("block0", "block1"):
        y = net.add("Relu", f"{block}.relu", conv(f"{block}.conv1", x, 8))
        x = net.add("Add", f"{block}.residual", conv(f"{block}.conv2", y, 8), x)
    x = net.add("AveragePool", "pool", x, kernel_shape=[3, 3], strides=[3, 3])
    x = net.add("Flatten", "flatten", x)
    net.add("Gemm", "logits", x, net.normal(10, 32, gain=0.2), net.normal(10), transB=1)
    return net.model([("x", TensorProto.FLOAT, ["batch", 3, 6, 6])], ["batch", 10])


def transformer(blocks=2, dtype=np.float32):
    net = Network(dtype)

    def linear(name, x, rows=WIDTH, columns=WIDTH):
        y = net.add("MatMul", name, x, net.normal(rows, columns, gain=rows**-0.5))
        return net.add("Add", f"{name}.bias", y, net.normal(columns, gain=0.5))

    def heads(name, x, perm):
        y = net.add("Reshape", f"{name}.split", linear(name, x), [0, 0, 2, WIDTH // 2])
        return net.add("Transpose", f"{name}.heads", y, perm=perm)

    def attention(name, x):
        q, v = (heads(f"{name}.{part}", x, [0, 2, 1, 3]) for part in "qv")
        y = net.add("MatMul", f"{name}.scores", q, heads(f"{name}.k", x, [0, 2, 3, 1]))
        y = net.add("Mul", f"{name}.scaled", y, dtype((WIDTH // 2) ** -0.5))
        y = net.add("MatMul", f"{name}.mix", net.add("Softmax", f"{name}.softmax", y, axis=-1), v)
        y = net.add("Transpose", f"{name}.tokens", y, perm=[0, 2, 1, 3])
        return linear(f"{name}.project", net.add("Reshape", f"{name}.join", y, [0, 0, WIDTH]))

    def feed_forward(name, x):
        y = net.add("Gelu", f"{name}.gelu", linear(f"{name}.up", x, columns=2 * WIDTH))
        return linear(f"{name}.down", y, rows=2 * WIDTH)

    x = net.add("Gather", "words", net.normal(WORDS, WIDTH), "ids")
    x = net.add("Add", "positions", x, net.normal(TOKENS, WIDTH, gain=0.5))
    for block in range(blocks):
        for part in (attention, feed_forward):
            name = f"block{block}.{part.__name__}"
            x = net.add("Add", f"{name}.residual", part(name, x), x)
            gain, bias = 1 + net.normal(WIDTH, gain=0.2), net.normal(WIDTH, gain=0.2)
            x = net.add("LayerNormalization", f"{name}.norm", x, gain, bias)
    linear("logits", x, columns=4)
    return net.model([("ids", TensorProto.INT64, ["batch", TOKENS])], ["batch", TOKENS, 4])


def loop():
    """A recurrent cell of six steps. onnxruntime's quantizer leaves a body in float."""
    net, body = Network(), Network()

    def pair(into, name, x, scale):
        grid = np.float32(scale), np.uint8(128)
        codes = into.add("QuantizeLinear", f"{name}.quantize", x, *grid)
        return into.add("DequantizeLinear", f"{name}.dequantize", codes, *grid)

    def dense(into, name, x):
        codes = net.normal(WIDTH, WIDTH, gain=20).clip(-63, 63).astype(np.int8)
        w = into.add("DequantizeLinear", f"{name}.weights", codes, np.float32(0.0123))
        return pair(into, name, into.add("MatMul", name, x, w), 0.0213)

    start = dense(net, "embed", pair(net, "input", "x", 0.0171))
    y = dense(body, "cell", pair(body, "carried", "state", 0.0113))
    y = pair(body, "sum", body.add("Add", "cell.residual", y, start), 0.0307)
    y = pair(body, "squashed", body.add("Tanh", "cell.tanh", y), 0.0079)
    go_on = body.add("Identity", "go_on", "go")
    port, state = helper.make_tensor_value_info, (TensorProto.FLOAT, [4, WIDTH])
    flag, step = (TensorProto.BOOL, []), port("step", TensorProto.INT64, [])
    ports = [step, port("go", *flag), port("state", *state)], [port(go_on, *flag), port(y, *state)]
    cell = helper.make_graph(body.nodes, "cell", *ports, body.constants)
    last = net.add("Loop", "steps", np.int64(6), np.True_, start, body=cell)
    dense(net, "logits", pair(net, "last", last, 0.0079))
    return net.model([("x", *state)], [4, WIDTH])


@cache
def small_model(name, blocks=2):
    """`cnn`, `loop`, or a transformer: `static`, `dynamic`, `4bit` or `4bit-float16`.

    Do not change it.
    """
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    if name == "loop":
        return loop()
    if name.startswith("4bit"):
        dtype = np.float32 if name == "4bit" else np.float16
        quantizer = MatMulNBitsQuantizer(transformer(blocks, dtype), block_size=16)
        quantizer.process()
        return quantizer.model.model

    rng = np.random.default_rng(1)
    images = {"x": rng.uniform(-1, 1, (16, 3, 6, 6)).astype(np.float32)}
    batches = iter([images if name == "cnn" else {"ids": rng.integers(0, WORDS, (16, TOKENS))}])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if name == "dynamic":
            # With 8-bit weights, onnxruntime would be wrong on x86 without VNNI.
            quantization.quantize_dynamic(transformer(blocks), path, reduce_range=True)
        elif name == "static":
            quantization.quantize_static(transformer(blocks), path, Reader())
        else:
            # On a symmetric grid the quantizer keeps each Relu, so there is one to drop.
            options = {"ActivationSymmetric": True}
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                cnn(),
                path,
                Reader(),
                per_channel=True,
                activation_type=unsigned,
                extra_options=options,
            )
        return onnx.load(path)
