"""One quantized op with its data, rich in ties, and the qopt module that states it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

import qopt
from qopt.dialects import torch
from qopt.dialects.onnx.constant import ConstantOp
from qopt.dialects.program import Port, build_function, verify
from qopt.dialects.tensors import tensor_type
from qopt.numerics.quantization import Quantization


class Refused(Exception):
    """The back end would not run the case."""


class Tensor(NamedTuple):
    """Codes, or floats if there is no `scale`. A result has empty `values`, of its type."""

    values: np.ndarray
    scale: np.ndarray | None = None
    zero_point: int = 0

    @property
    def dtype(self):
        return self.values.dtype

    def quant(self, trailing=0):
        scale = self.scale.reshape(-1, *[1] * trailing) if self.scale.ndim else self.scale
        return Quantization(scale, np.array(self.zero_point, self.dtype))


@dataclass
class Case:
    """Images are NCHW and weights have their output channel first. `bias` counts in `sx * sw`."""

    op: str
    inputs: list[Tensor]
    y: Tensor
    w: Tensor | None = None
    bias: np.ndarray | None = None
    window: dict = field(default_factory=dict)
    clamp: tuple | None = None
    feeds_weights: bool = False
    qdq: bool = False
    """Whether ONNX states it as a float op between dequantizes and a quantize."""
    reshaped: bool = False
    """Whether its first operand then has a Reshape after its dequantize."""

    @property
    def x(self):
        return self.inputs[0]

    @property
    def arguments(self):
        weights = [self.stored_weights] if self.feeds_weights else []
        return [tensor.values for tensor in self.inputs] + weights

    @property
    def stored_weights(self):
        """As ONNX lays them out."""
        is_conv = self.op.lower().startswith("conv")
        return self.w.values if is_conv else np.ascontiguousarray(np.moveaxis(self.w.values, 0, -1))

    def module(self):
        body = Block(arg_types=[tensor_type(x.shape, x.dtype) for x in self.arguments])
        kind, constants, settings = self._op()
        body.add_ops(constants := [ConstantOp.of([], value=array) for array in constants])
        operands = [*body.args, *(constant.result for constant in constants)]
        result = tensor_type(self.y.values.shape, self.y.dtype)
        body.add_op(op := kind.of(operands, result, **settings, **self.window))
        ports = [Port(f"arg{index}", value) for index, value in enumerate(body.args)]
        module = ModuleOp([build_function("main", body, ports, [Port("y", op.result)])])
        verify(module)
        return module

    def _op(self):
        if self.op == "quantize":
            return torch.QuantizeOp, [], {"quant": self.y.quant()}
        if self.op == "dequantize":
            return torch.DequantizeOp, [], {"quant": self.x.quant()}
        settings = {"y_quant": self.y.quant()}
        if self.op in ("add", "mul"):
            settings |= {"a_quant": self.x.quant(), "b_quant": self.inputs[1].quant()}
            return (torch.AddOp if self.op == "add" else torch.MulOp), [], settings
        settings["x_quant"] = self.x.quant()
        if self.op == "pool":
            return torch.AveragePoolOp, [], settings
        is_conv = self.op == "conv"
        settings["w_quant"] = self.w.quant(3 * is_conv)
        if self.bias.dtype == np.int32:
            step = self.x.scale.astype(np.float64) * self.w.scale
            settings["bias_quant"] = Tensor(self.bias, np.asarray(step)).quant(2 * is_conv)
        if is_conv:
            return torch.ConvOp, [self.w.values, self.bias.reshape(-1, 1, 1)], settings
        return torch.MatMulOp, [self.w.values.T, self.bias], settings


class Maker:
    """Random cases. By seed, scales are powers of two (ties), decimals (near ties) or arbitrary."""

    def __init__(self, seed, dtype, float_bias=False):
        self.rng, self.style = np.random.default_rng(seed), seed % 3
        self.dtype, self.float_bias = dtype, float_bias
        self.middle = 128 if dtype == np.uint8 else 0

    def scale(self, near, shape=()):
        values = near * 2 ** self.rng.uniform(-1, 1, shape)
        if self.style == 0:
            values = 2 ** np.round(np.log2(values))
        elif self.style == 1:
            values = np.vectorize(lambda value: float(f"{value:.0e}"))(values)
        return np.asarray(values, np.float32)

    def grid(self, values, near):
        return Tensor(values, self.scale(near), self.middle + int(self.rng.integers(-20, 20)))

    def codes(self, shape, reach=128):
        codes = self.rng.integers(-reach, reach, shape) + self.middle
        return self.grid(codes.astype(self.dtype), 0.05)

    def result(self, shape, near):
        return self.grid(np.empty(shape, self.dtype), near)

    def quantize(self):
        y = self.result((4096,), 0.05)
        ties = (self.rng.integers(-300, 300, 4096) / 2 * y.scale).astype(np.float32)
        nudged = ties + np.spacing(ties) * self.rng.integers(-1, 2, 4096).astype(np.float32)
        return Case("quantize", [Tensor(nudged)], y)

    def dequantize(self):
        return Case("dequantize", [self.codes((1024,))], Tensor(np.empty(1024, np.float32)))

    def _weighted(self, op, x_shape, w_shape, y_shape, per_channel=True, loud=False, **window):
        """Small codes keep ties common. `loud` ones make pairs of products overflow int16."""
        x_reach, w_reach = (128, 127) if loud else (8, 3)
        x, channels = self.codes(x_shape, x_reach), w_shape[0]
        codes = self.rng.integers(-w_reach, w_reach + 1, w_shape).astype(np.int8)
        w = Tensor(codes, self.scale(0.02, (channels,) if per_channel else ()))
        spread = max(x_reach, 16) * w_reach * np.sqrt(codes[0].size) / 3
        y = self.result(y_shape, 0.05 * 0.02 * max(spread / 30, 4))
        bias = self.rng.integers(-100, 100, channels).astype(np.int32)
        if self.float_bias:
            bias = (bias / 2 * x.scale * w.scale).astype(np.float32)
        return Case(op, [x], y, w, bias, window)

    def conv(self, channels=(5, 12), group=1, kernel=3, stride=1, dilation=1, **weights):
        size, pad = 10 // stride + 1, kernel // 2 * dilation
        shapes = (2, channels[0], 11, 11), (channels[1], channels[0] // group, kernel, kernel)
        window = {"strides": (stride,) * 2, "dilations": (dilation,) * 2, "pads": (pad,) * 4}
        y_shape = (2, channels[1], size, size)
        return self._weighted("conv", *shapes, y_shape, group=group, **weights, **window)

    def matmul(self, **weights):
        return self._weighted("matmul", (96, 21), (35, 21), (96, 35), **weights)

    def add(self, shape=(1, 7, 25, 25), other=None, **layout):
        inputs = [self.codes(shape), self.codes(other or shape)]
        y = self.result(np.broadcast_shapes(shape, other or shape), 0.1)
        return Case("add", inputs, y, window=layout)

    def mul(self, shape=(1, 7, 25, 25)):
        inputs = [self.codes(shape, 24), self.codes(shape, 24)]
        return Case("mul", inputs, self.result(shape, 0.02))

    def pool(self, kernel=(), size=(9, 10), stride=1, pad=0, rescale=False, **flags):
        """Over the whole image if there is no `kernel`. 43 channels fill no vector evenly."""
        x = self.codes((2 if kernel else 48, 43, *size))
        steps = (np.array(size) + 2 * pad - (kernel or size)) / stride
        sizes = (np.ceil if flags.get("ceil_mode") else np.floor)(steps).astype(int) + 1
        y = self.result((*x.values.shape[:2], *sizes), 0.05)
        window = {"kernel_shape": kernel, "strides": (stride,) * 2, "pads": (pad,) * 4}
        y = y if rescale else x._replace(values=y.values)
        return Case("pool", [x], y, window=window | flags if kernel else {})


def run_lowered(case, target, module=None):
    """qopt's result, and its reasons why that may differ from the back end's."""
    lowered = qopt.lower(module or case.module(), target=target)
    marks = (op.attributes.get("qopt.unverified") for op in lowered.walk())
    (y,) = qopt.run(lowered, case.arguments).values()
    return y, [mark.data for mark in marks if mark]


def assert_reproduced(cases, results, target, build=Case.module):
    for case, expected in zip(cases, results, strict=True):
        y, doubts = run_lowered(case, target, build(case))
        np.testing.assert_array_equal(y, expected, strict=True)
        assert not doubts
