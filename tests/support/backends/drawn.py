"""Random cases for a row of a back end's table: any of its types, with any of its options."""

import numpy as np

from .cases import Case, Maker, Tensor


class Drawer(Maker):
    """Even seeds take one option in turn, so that a few of them reach every option."""

    def __init__(self, row, seed, package):
        float_bias, self.has_operators = package == "torch", package == "onnxruntime"
        rng = np.random.default_rng([seed, *row.name.encode()])
        super().__init__(seed, np.dtype(row.codes[seed // 2 % len(row.codes)]).type, float_bias)
        self.rng, self.row = rng, row
        self.middle = int(np.iinfo(self.dtype).min + np.iinfo(self.dtype).max + 1) // 2
        self.options = {option for option in row.options if seed % 2 and self.chance(0.35)}
        if row.options:
            self.options.add(row.options[seed // 2 % len(row.options)])
        self.has = self.options.__contains__
        self.axes = 1 if self.has("1-D") else 3 if self.has("3-D") else 2

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, low, high, count=None):
        return tuple(self.rng.integers(low, high + 1, count or self.axes).tolist())

    def grid(self, values, near):
        tensor, info = super().grid(values, near), np.iinfo(self.dtype)
        if self.has("per-channel activations"):
            tensor = tensor._replace(scale=self.scale(near, values.shape[:1]))
        if info.bits == 16 and not self.has("16-bit zero point"):
            return tensor._replace(zero_point=0)
        return tensor._replace(zero_point=info.min) if self.chance(0.15) else tensor

    def case(self):
        case = _DRAW[self.row.name](self)
        if self.has("float result"):
            case.y = Tensor(np.empty(0, np.float32))
        is_free = case.op != "Softmax" and case.y.scale is not None and case.y is not case.x
        if is_free and self.chance(0.2):
            gain = np.float32(2.0 ** self.rng.integers(-30, 30))
            case.y = case.y._replace(scale=np.asarray(case.y.scale * gain))
        if self.has("clamp"):  # Its bounds are often ties.
            low, high = (
                np.array([-self.pick(0, 9, 30.4), self.pick(21, 80, 99.3)]) / 2 * case.y.scale
            )
            case.clamp = self.pick((0, np.inf), (0, np.inf), (0, high), (low, high))
        elif case.op in ("conv", "matmul", "add") and case.y.scale is not None and self.chance(0.2):
            case.y = case.y._replace(zero_point=np.iinfo(self.dtype).min)  # It cuts off no code.
            case.clamp = 0, self.pick(np.inf, 255, 254.8, 300) * case.y.scale
        case.qdq = self.chance() or not self.has_operators
        case.reshaped = self.has_operators and self.chance(0.2)
        return case

    def any_quantize(self):
        case = self.quantize() if not self.has("per-channel activations") else None
        if case is None:
            y = self.result((8, 512), 0.05)
            ties = self.rng.integers(-300, 300, (8, 512)) / 2 * y.scale[:, None]
            case = Case("quantize", [Tensor(ties.astype(np.float32))], y)
        case.window = {"reciprocal": True} if self.has("reciprocal") else {}
        return case

    def any_dequantize(self):
        return Case("dequantize", [self.codes((8, 128))], Tensor(np.empty((8, 128), np.float32)))

    def requantize(self):
        x = self.codes((2, 19, 5, 7))
        y = self.result(x.values.shape, 0.05) if self.has("new grid") else x
        return Case("requantize", [x], y, window={"channels_last": self.chance()})

    def weights(self, case):
        """Gives the case's plain weights and bias the row's options."""
        w, dtype = case.w, np.dtype(self.pick(*self.row.weights))
        middle = 128 * (dtype == np.uint8)
        zero = middle * self.has("weight zero point")
        if self.has("weight zero point") or self.has("per-channel zero points"):
            varies = self.has("per-channel zero points") and w.scale.ndim
            zero = middle + self.rng.integers(-3, 4, w.scale.shape if varies else ())
        values = (w.values.astype(int) + middle) if np.any(zero) else np.abs(w.values)
        case.w = Tensor((values if middle else w.values).astype(dtype), w.scale, zero)
        if self.has("float bias") and case.bias.dtype == np.int32:
            case.bias = (case.bias / 2 * case.x.scale * w.scale).astype(np.float32)
        if not self.has("float bias") and self.chance(0.2):
            case.bias = None
        case.feeds_weights = self.has("run-time weights")
        return case

    def _granularity(self):
        varies = self.has("per-channel weights") or self.has("per-channel zero points")
        return {"per_channel": varies, "loud": self.chance()}

    def any_conv(self):
        group = self.pick(3, 8, 16) if self.has("depthwise") else 2 if self.has("grouped") else 1
        depth = (
            1
            if self.has("depthwise")
            else self.pick(2, 3, 8, 17)
            if group > 1
            else self.pick(1, 3, 16)
        )
        outputs = group * (self.pick(1, 1, 2) if self.has("depthwise") else self.pick(1, 5, 16))
        kernel = self.pick(self.sizes(1, 4), (3,) * self.axes, (1,) * self.axes, (5,) * self.axes)
        dilations = self.sizes(2, 2) if self.has("dilated") else (1,) * self.axes
        half = tuple(size // 2 for size in kernel)
        pads = self.pick(half * 2, half * 2, (0, 0) * self.axes, self.sizes(0, 2, 2 * self.axes))
        window = {"strides": self.sizes(1, 2), "dilations": dilations, "pads": pads, "group": group}
        x, w = (2, group * depth, *self.sizes(9, 11)), (outputs, depth, *kernel)
        return self.weights(self._weighted("conv", x, w, (0,), **self._granularity(), **window))

    def any_matmul(self):
        depth, units = self.pick(1, 16, 21, 64), self.pick(1, 35, 35, 64)
        is_stack = self.has("batched") or (self.chance(0.25) and not self.has("alpha"))
        rows = (3, 40) if is_stack else self.pick((1,), (96,), (96,))
        case = self._weighted("matmul", (*rows, depth), (units, depth), (0,), **self._granularity())
        case = self.weights(case)
        if self.has("batched"):
            stack = np.stack([self.rng.permutation(case.w.values) for _ in range(3)], axis=1)
            case.w = case.w._replace(values=stack)
        if self.has("batched") or (len(rows) > 1 and not self.float_bias):
            case.bias = None
        if self.has("alpha") and not is_stack:
            case.window = {"alpha": self.pick(0.5, 0.3)}
        return case

    def binary(self):
        shapes = [self.pick((1, 7, 25, 25), (2, 70, 3, 6))] * 2
        if self.has("broadcast"):
            other = tuple(self.pick(size, 1) for size in shapes[0])
            shapes[self.pick(0, 1, 1)] = other[self.pick(0, 1, 3) :]
        reach = self.pick(24, 128)
        inputs = [self.codes(shape, reach) for shape in shapes]
        if self.has("float operand"):
            inputs[1] = Tensor(self.rng.standard_normal(shapes[1], np.float32))
        if self.row.name == "Div" and inputs[1].scale is not None:
            inputs[1].values[inputs[1].values == inputs[1].zero_point] ^= 1
        y = self.result(np.broadcast_shapes(*shapes), self.pick(0.02, 0.1))
        return Case(self.row.name, inputs, y)

    def any_pool(self):
        is_mean, is_global = self.row.name == "average_pool", self.has("global")
        x = self.codes((24 if is_global else 2, 43, *self.sizes(*(1, 7) if is_global else (7, 9))))
        kernel, y = self.sizes(2, 4), self.result((0,), 0.05) if self.has("new grid") else x
        is_padded = self.has("padded") or (
            self.has("count_include_pad") and not self.has("ceil_mode")
        )
        half = tuple(size // 2 * is_padded for size in kernel)
        window = {"kernel_shape": kernel, "strides": self.sizes(1, 3)}
        window["pads"] = self.pick(half * 2, half * 2, (0,) * self.axes + half)
        window |= {flag: True for flag in ("ceil_mode", "count_include_pad") if self.has(flag)}
        window |= {"dilations": self.sizes(2, 2)} if self.has("dilated") else {}
        return Case("pool" if is_mean else "MaxPool", [x], y, window={} if is_global else window)

    def resize(self):
        x = self.codes((2, 5, *self.sizes(1, 9)))
        return Case("Resize", [x], x, window={"factors": self.sizes(1, 4)})

    def softmax(self):
        x = self.codes((64, self.pick(2, 10, 100)))
        return Case("Softmax", [x], Tensor(x.values, np.array(2**-8, np.float32), -128))

    def unscaled(self):
        """The products of dynamic quantization."""
        name, self.float_bias = self.row.name, self.row.name[-7:] != "Integer"
        case = self.any_conv() if name == "ConvInteger" else self.any_matmul()
        if name == "DynamicQuantizeMatMul":
            case.inputs = [Tensor(self.rng.standard_normal(case.x.values.shape, np.float32))]
        case.op, case.y = name, Tensor(np.empty(0, np.float32 if self.float_bias else np.int32))
        return case

    def dynamic_quantize(self):
        x = self.rng.standard_normal(4096, np.float32) * self.scale(1) + self.pick(0, 9, -9)
        return Case("DynamicQuantizeLinear", [Tensor(x)], Tensor(np.empty(0, np.uint8)))


_DRAW = {
    "quantize": Drawer.any_quantize,
    "dequantize": Drawer.any_dequantize,
    "requantize": Drawer.requantize,
    "conv": Drawer.any_conv,
    "matmul": Drawer.any_matmul,
    "average_pool": Drawer.any_pool,
    "MaxPool": Drawer.any_pool,
    "Resize": Drawer.resize,
    "Softmax": Drawer.softmax,
    "DynamicQuantizeLinear": Drawer.dynamic_quantize,
    **dict.fromkeys(("add", "mul", "Add", "Sub", "Mul", "Div"), Drawer.binary),
    **dict.fromkeys(
        ("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
        Drawer.unscaled,
    ),
}
