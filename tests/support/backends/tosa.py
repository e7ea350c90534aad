"""TOSA's reference model. Layers are spelled in its integer ops."""

import json
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from . import single_ops
from .cases import Refused

COMMANDS = ("tosa-translate", "tosa_reference_model")
_TARGET = (
    'specification_version = "1.0", level = none, profiles = [pro_int, pro_fp], '
    "extensions = [doubleround]"
)


def _channels_last(array):
    """Matrices become images of one pixel, since TOSA's fully connected layer is a convolution."""
    return np.moveaxis(array.reshape(*array.shape, *[1] * (4 - array.ndim)), 1, -1)


def _sliding(case, kernel):
    """TOSA's windows are 2-D and must end at the padding's edge, so what none reads is cut off.

    Gives the input, the shape of the result and the attributes.
    """
    x, window, axes = _channels_last(case.x.values), case.window, case.x.values.ndim - 2
    strides, dilations = ((*window.get(key, ()), 1, 1)[:2] for key in ("strides", "dilations"))
    pads = np.zeros((2, 2), int)
    pads[:axes] = np.reshape(window.get("pads", (0, 0) * axes), (2, -1)).T
    reach = x.shape[1:3] + pads.sum(1) - (np.array(kernel) - 1) * dilations - 1
    sizes, spare = np.divmod(reach, strides)
    height, width = x.shape[1:3] - np.maximum(spare - pads[:, 1], 0)
    pads[:, 1] = np.maximum(pads[:, 1] - spare, 0)
    attributes = {"stride": strides, "pad": pads.ravel().tolist()}
    return x[:, :height, :width], (len(x), *(sizes + 1).tolist()), attributes, dilations


def _type(shape, dtype):
    dtype = np.dtype(dtype)
    return f"tensor<{'x'.join(map(str, shape))}x{dtype.kind}{8 * dtype.itemsize}>"


class _Graph:
    def __init__(self, rounding):
        self.lines, self.types, self.inputs, self.rounding = [], {}, {}, rounding

    def op(self, name, operands, shape, dtype, *spelled, **lists):
        result = f"%v{len(self.types)}"
        self.types[result] = _type(shape, dtype)
        attributes = [*spelled, *(f"{k} = array<i64: {str(v)[1:-1]}>" for k, v in lists.items())]
        self.lines.append(
            f'{result} = "tosa.{name}"({", ".join(operands)}) {{{", ".join(attributes)}}}'
            f" : ({', '.join(self.types[v] for v in operands)}) -> {self.types[result]}"
        )
        return result

    def constant(self, values, dtype):
        array = np.array(values, dtype, ndmin=1)
        literal = f'values = dense<"0x{array.tobytes().hex()}"> : {_type(array.shape, dtype)}'
        return self.op("const", [], array.shape, dtype, literal)

    def rescale(self, x, shape, multiplier, x_zero, y_zero):
        """The zero points' types are those of the operand and the result."""
        fraction, exponent = np.frexp(multiplier)
        parameters = (np.floor(fraction * 2**31 + 0.5), np.int32), (31 - exponent, np.int8)
        parameters += (x_zero, x_zero.dtype), (y_zero, y_zero.dtype)
        return self.op(
            "rescale",
            [x, *(self.constant(*parameter) for parameter in parameters)],
            shape,
            y_zero.dtype,
            f"scale32 = true, rounding_mode = #tosa.rounding_mode<{self.rounding}>",
            f"per_channel = {str(np.size(multiplier) > 1).lower()}",
            "input_unsigned = false, output_unsigned = false",
        )

    def convert(self, case, x, shape):
        """TOSA has no op for this: it is a cast and a float multiplication."""

        def times(value, factor):
            operands = [value, self.constant([[[[factor]]]], "f4"), self.constant(0, "i1")]
            return self.op("mul", operands, shape, "f4")

        if case.op == "quantize":
            steps = self.op("cast", [times(x, 1 / case.y.scale)], shape, "i4")
            return self.rescale(steps, shape, 1.0, np.int32(0), np.int8(case.y.zero_point))
        steps = self.rescale(x, shape, 1.0, np.int8(case.x.zero_point), np.int32(0))
        return times(self.op("cast", [steps], shape, "f4"), case.x.scale)

    def input(self, values):
        self.inputs[name := f"%x{len(self.inputs)}"] = values
        self.types[name] = _type(values.shape, values.dtype)
        return name

    def zeros(self, *tensors):
        return [self.constant(tensor.zero_point, "i1") for tensor in tensors]

    def pool(self, case):
        kernel = (*case.window.get("kernel_shape", case.x.values.shape[2:]), 1)[:2]
        x, sizes, sliding, _ = _sliding(case, kernel)
        shape, operands = (*sizes, x.shape[-1]), [self.input(x)]
        if case.op == "MaxPool":
            return self.op("max_pool2d", operands, shape, "i1", kernel=kernel, **sliding), shape
        # Arm's converter pools the raw codes, as LiteRT does.
        zero = case.x._replace(zero_point=0) if self.rounding == "DOUBLE_ROUND" else case.x
        operands += self.zeros(zero, zero)
        sliding["kernel"] = kernel
        return self.op("avg_pool2d", operands, shape, "i1", "acc_type = i32", **sliding), shape

    def conv(self, case):
        w, group = _channels_last(case.w.values), case.window.get("group", 1)
        x, sizes, sliding, sliding["dilation"] = _sliding(case, w.shape[1:3])
        # TOSA has no groups: the weight is block diagonal.
        blocks = np.repeat(np.eye(group), len(w) // group, 0).repeat(w.shape[-1], 1)
        w = np.where(blocks[:, None, None], np.tile(w, group), case.w.zero_point)
        bias = self.constant(0 if case.bias is None else case.bias, "i4")
        operands = [self.input(x), self.constant(w, "i1"), bias, *self.zeros(case.x, case.w)]
        shape = (*sizes, len(w))
        return self.op("conv2d", operands, shape, "i4", "acc_type = i32", **sliding), shape

    def matmul(self, case):
        x, w = case.x.values, case.stored_weights
        w = np.broadcast_to(w, (len(x), *w.shape[-2:]))
        operands = [self.input(x), self.input(w), *self.zeros(case.x, case.w)]
        shape = (*x.shape[:2], w.shape[-1])
        return self.op("matmul", operands, shape, "i4"), shape

    def elementwise(self, case, step):
        """Each operand in int32, in units of `step` unless that is `None`."""
        terms, shapes = [], []
        for x in case.inputs:
            padded = x.values.reshape(*[1] * (case.y.values.ndim - x.values.ndim), *x.values.shape)
            shapes.append((values := _channels_last(padded)).shape)
            gain = np.float64(x.scale) / step if step else 1.0
            zeros = np.int8(x.zero_point), np.int32(0)
            term = self.input(values)
            if case.op == "add" and self.rounding == "DOUBLE_ROUND":  # LiteRT shifts first.
                term = self.rescale(term, shapes[-1], 2.0**20, *zeros)
                gain, zeros = gain / 2**20, (np.int32(0), np.int32(0))
            terms.append(self.rescale(term, shapes[-1], gain, *zeros))
        shape, shift = np.broadcast_shapes(*shapes), [self.constant(0, "i1")] * (case.op == "mul")
        return terms[0] if len(terms) == 1 else self.op(case.op, terms + shift, shape, "i4"), shape

    def layer(self, case):
        """The result, and its shape."""
        if case.op in ("quantize", "dequantize"):
            x = _channels_last(case.x.values)
            return self.convert(case, self.input(x), x.shape), x.shape
        if case.op in ("pool", "MaxPool"):
            return self.pool(case)
        scales = [np.float64(x.scale) for x in (*case.inputs, case.w) if x]
        step = 2 * max(scales) / 2**20 if case.op == "add" else math.prod(scales)
        if not case.w:
            total, shape = self.elementwise(case, step if case.op == "add" else None)
        else:
            total, shape = self.matmul(case) if _is_stacked(case) else self.conv(case)
        multiplier, zero = step / np.float64(case.y.scale), np.int8(case.y.zero_point)
        return self.rescale(total, shape, multiplier, np.int32(0), zero), shape

    def clamped(self, case):
        y, shape = self.layer(case)
        if not case.clamp:
            return y
        # TOSA's bounds are codes. Arm's converter rounds them as LiteRT does.
        is_double, ends = self.rounding == "DOUBLE_ROUND", np.float32(case.clamp)
        steps = ends / case.y.scale if is_double else ends / np.float64(case.y.scale)
        steps = (
            np.trunc(steps + np.copysign(0.5, steps, dtype="f8")) if is_double else np.rint(steps)
        )
        low, high = np.clip(steps + case.y.zero_point, -128, 127).astype(int)
        return self.op("clamp", [y], shape, "i1", f"min_val = {low} : i8, max_val = {high} : i8")


def _is_stacked(case):
    return case.op == "matmul" and case.x.values.ndim == 3


def _restored(y, case):
    if _is_stacked(case):
        return y
    y = np.moveaxis(y, -1, 1)
    return y.reshape(y.shape[: max(x.values.ndim for x in case.inputs)])


def _litert_softmax(case):
    x, y = (single_ops.Codes(*tensor) for tensor in (case.x, case.y))
    single = single_ops.Single("SOFTMAX", ("Softmax", {"beta": 1.0}), [x], y, None)
    return single_ops.run(single, "tflite")


def run_all(cases, rounding="SINGLE_ROUND"):
    """In one graph, since starting the tools takes longer than running them."""
    if cases[0].op == "Softmax":  # TOSA has none, and Arm's converter spells out LiteRT's kernel.
        return [_litert_softmax(case) for case in cases]
    graph = _Graph(rounding)
    results, inputs = [graph.clamped(case) for case in cases], graph.inputs
    ports = ", ".join(f"{name}: {graph.types[name]}" for name in inputs)
    types = ", ".join(graph.types[name] for name in results)
    text = [
        f"module attributes {{tosa.target_env = #tosa.target_env<{_TARGET}>}} {{",
        f"func.func @main({ports}) -> ({types}) {{",
        *graph.lines,
        f"return {', '.join(results)} : {types} }} }}",
    ]
    description = {
        "tosa_file": "graph.tosa",
        "ifm_name": [f"TosaInput_{index}" for index in range(len(inputs))],
        "ifm_file": [f"x{index}.npy" for index in range(len(inputs))],
        "ofm_name": [f"TosaOutput_{index}" for index in range(len(results))],
        "ofm_file": [f"y{index}.npy" for index in range(len(results))],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "graph.mlir").write_text("\n".join(text))
        (folder / "test.json").write_text(json.dumps(description))
        for file, x in zip(description["ifm_file"], inputs.values(), strict=True):
            np.save(folder / file, np.ascontiguousarray(x))
        flags = ["--serialize", "graph.mlir", "-o", "graph.tosa"], ["--test_desc", "./test.json"]
        for command, arguments in zip(COMMANDS, flags, strict=True):
            done = subprocess.run([command, *arguments], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise Refused(done.stderr)
        outputs = [np.load(folder / file) for file in description["ofm_file"]]
    return [_restored(y, case) for y, case in zip(outputs, cases, strict=True)]
