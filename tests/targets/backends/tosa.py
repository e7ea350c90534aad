"""TOSA's reference model. Layers are spelled in its integer ops, with single rounding."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

COMMANDS = ("tosa-translate", "tosa_reference_model")
_TARGET = (
    'specification_version = "1.0", level = none, profiles = [pro_int, pro_fp], extensions = []'
)


def _channels_last(array):
    """Matrices become images of one pixel, since TOSA's fully connected layer is a convolution."""
    return np.moveaxis(array.reshape(*array.shape, *[1] * (4 - array.ndim)), 1, -1)


def _type(shape, dtype):
    dtype = np.dtype(dtype)
    return f"tensor<{'x'.join(map(str, shape))}x{dtype.kind}{8 * dtype.itemsize}>"


class _Graph:
    def __init__(self):
        self.lines, self.types = [], {}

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
            "scale32 = true, rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>",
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

    def layer(self, case, arguments):
        shape, window = _channels_last(case.y.values).shape, case.window
        if case.op.endswith("quantize"):
            return self.convert(case, *arguments, shape)
        scales = [np.float64(x.scale) for x in case.inputs]
        zeros = [np.int8(x.zero_point) for x in case.inputs]
        sliding = {"stride": window.get("strides", (1, 1)), "pad": window.get("pads", (0,) * 4)}
        if case.op == "pool":
            operands = [*arguments, *(self.constant(t.zero_point, "i1") for t in (case.x, case.y))]
            sliding["kernel"] = window.get("kernel_shape", case.x.values.shape[2:])
            return self.op("avg_pool2d", operands, shape, np.int8, "acc_type = i32", **sliding)
        if case.w:
            w = _channels_last(case.w.values)
            group = window.get("group", 1)  # TOSA has no groups: the weight is block diagonal.
            blocks = np.repeat(np.eye(group), len(w) // group, 0).repeat(w.shape[-1], 1)
            w = np.tile(w, group) * blocks[:, None, None]
            constants = (w, "i1"), (case.bias, "i4"), (zeros[0], "i1"), (0, "i1")
            operands = [*arguments, *(self.constant(*constant) for constant in constants)]
            sliding["dilation"] = window.get("dilations", (1, 1))
            total = self.op("conv2d", operands, shape, np.int32, "acc_type = i32", **sliding)
            step = scales[0] * case.w.scale.astype(np.float64)
        else:
            is_add = case.op == "add"
            step = 2 * max(scales) / 2**20 if is_add else scales[0] * scales[1]
            operands = [
                self.rescale(x, shape, scale / step if is_add else 1.0, zero, np.int32(0))
                for x, scale, zero in zip(arguments, scales, zeros, strict=True)
            ]
            shift = [] if is_add else [self.constant(0, np.int8)]
            total = self.op(case.op, operands + shift, shape, np.int32)
        multiplier = step / np.float64(case.y.scale)
        return self.rescale(total, shape, multiplier, np.int32(0), np.int8(case.y.zero_point))


def run_all(cases):
    """In one graph, since starting the tools takes longer than running them."""
    graph, inputs, results = _Graph(), {}, []
    for case in cases:
        arrays = {f"%x{len(inputs) + i}": _channels_last(x) for i, x in enumerate(case.arguments)}
        inputs |= arrays
        graph.types |= {name: _type(x.shape, x.dtype) for name, x in arrays.items()}
        results.append(graph.layer(case, list(arrays)))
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
            subprocess.run([command, *arguments], cwd=folder, check=True)
        outputs = [np.moveaxis(np.load(folder / file), -1, 1) for file in description["ofm_file"]]
    return [y.reshape(case.y.values.shape) for y, case in zip(outputs, cases, strict=True)]
