"""Seeded `.tflite` files of one op: every op, type, granularity and option that the reader takes.

Many are files that no converter writes. A runtime that refuses one proves nothing by that.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from .tflite import SAME, VALID, File, lstm, schema

TYPES = {
    "f32": "float32", "f16": "float16", "f64": "float64", "bool": "bool", "i8": "int8",
    "u8": "uint8", "i16": "int16", "u16": "uint16", "i32": "int32", "u32": "uint32",
    "i64": "int64", "q4": "int4", "q8": "int8", "qu8": "uint8", "q16": "int16", "q32": "int32",
}  # fmt: skip
CODES = "q8 q8 qu8 q16"
REALS = f"f32 {CODES}"
NUMBERS = f"{REALS} {REALS} f32 i32 i32 i64 i16 i8 u8 u32 f16"
ANY = f"{NUMBERS} bool bool"
BUILDERS = {}


class Spec(NamedTuple):
    """A key of `TYPES`, and a grid as `File` takes it."""

    type: str
    grid: tuple | None = None

    @property
    def scale(self):
        return self.grid[0] if self.grid else 1.0


class Drawn(NamedTuple):
    kind: str
    data: bytes
    inputs: list
    results: int


def builds(kinds, weight=1):
    def register(builder):
        BUILDERS.update(dict.fromkeys(kinds.split(), (builder, weight)))
        return builder

    return register


def draw(seed, kind=None, type=None):
    """`type` is that of the op's first operand, or whichever its builder draws first."""
    d = Draw(seed, type)
    d.kind = kind or d.random.choices([*BUILDERS], [w for _, w in BUILDERS.values()])[0]
    data = BUILDERS[d.kind][0](d) or d.file.finish(*d.outputs)
    return Drawn(d.kind, data, d.inputs, len(d.outputs) or 1)


class Draw:
    def __init__(self, seed, type):
        self.random, self.numpy = random.Random(seed), np.random.default_rng(seed)
        self.file, self.inputs, self.outputs, self.kind = File(), [], [], ""
        self.int, self.forced = self.random.randint, type
        self.scales = self.pick("usual usual usual usual round round wide extreme")

    def pick(self, choices):
        return self.random.choice(choices.split() if isinstance(choices, str) else choices)

    def chance(self, share=0.5):
        return self.random.random() < share

    def shape(self, least=1, most=4):
        rank = self.int(least, most)
        sizes = [self.int(1, 4) for _ in range(rank)]
        if rank:
            sizes[self.pick([-1, -1, self.int(0, rank - 1)])] = self.pick([2, 5, 8, 17, 33, 67])
        return sizes

    def image(self):
        return [self.pick([1, 1, 2]), self.int(1, 9), self.int(1, 9), self.pick([1, 2, 3, 8, 19])]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def scale(self, around):
        octaves = {"wide": 7, "extreme": 20}.get(self.scales, 2)
        scale = around * 2 ** self.random.uniform(-octaves, octaves)
        if self.scales == "round":  # These give ties.
            scale = 2.0 ** round(math.log2(scale)) * self.pick([1, 1, 1, 1, 1.5, 1.25])
        return float(np.float32(scale))

    def spec(self, types, span=6.0):
        """Codes cover about `span`."""
        type, self.forced = self.forced or self.pick(types), None
        if not type.startswith("q"):
            return Spec(type)
        if type in ("q16", "q32"):
            return Spec(type, (self.scale(span / 2**15), self.int(-99, 99) * self.chance(0.1)))
        zero = self.pick([0, -128, 127, *(self.int(-128, 127) for _ in range(4)), self.int(-9, 9)])
        return Spec(type, (self.scale(span / 2**7), zero + 128 * (type == "qu8")))

    def other(self, spec, gain=1.0):
        """Of the same type, on a grid of its own."""
        return self.spec(spec.type, gain * spec.scale * 2 ** (15 if spec.type == "q16" else 7))

    def same(self, spec):
        """What a converter keeps equal, though a file need not."""
        if not spec.grid or self.chance(0.7):
            return spec
        scale, zero = self.other(spec).grid
        grids = [(scale, zero), (scale, spec.grid[1]), (spec.scale, zero)]
        return Spec(spec.type, self.pick(grids))

    def values(self, shape, spec, positive=False):
        dtype, rng = np.dtype(TYPES[spec.type].replace("int4", "int8")), self.numpy
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < self.pick([0.1, 0.5, 0.9]))
        if dtype.kind == "f":
            x = rng.standard_normal(shape) * self.pick([0.01, 1, 3, 3, 30])
            x = np.where(rng.random(shape) < self.pick([0, 0.3]), np.round(2 * x) / 2, x)
            return np.asarray(np.abs(x) + 2**-7 if positive else x, dtype)
        low, high = (-8, 7) if spec.type == "q4" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not spec.grid or dtype.itemsize > 2:
            peak = self.pick([5, 100, 30000, 30000, high])
            low, high = max(low, -peak), min(high, peak)
        if positive:
            low = min(high, spec.grid[1] + 1 if spec.grid else 1)
        x = rng.integers(low, high, shape, endpoint=True)
        ends = rng.choice([low, high, max(low, spec.grid[1] if spec.grid else 0)], shape)
        return np.asarray(np.where(rng.random(shape) < 0.1, ends, x), dtype)

    def input(self, shape, spec, values=None, constant=0.0):
        """`constant` is the chance that it is none."""
        values = self.values(shape, spec) if values is None else values
        if self.chance(constant):
            return self.file.constant(values, TYPES[spec.type], spec.grid)
        self.inputs.append(np.asarray(values, TYPES[spec.type]))
        return self.file.input(shape, TYPES[spec.type], spec.grid)

    def indices(self, values, wide=0.1, constant=1.0):
        spec = Spec("i64" if self.chance(wide) else "i32")
        return self.input(np.shape(values), spec, np.array(values), constant)

    def result(self, shape, spec):
        self.outputs.append(self.file.tensor(shape, TYPES[spec.type], spec.grid))

    def op(self, operands, shape, spec, table=None, **options):
        self.result([int(size) for size in shape], spec)
        self.file.op(self.kind, operands, self.outputs, table, **options)

    def activation(self):
        return {"fusedActivationFunction": self.pick([0, 0, 0, 1, 2, 3])}

    def flags(self, names):
        return {name: self.chance() for name in names.split()}

    def broadcast(self, shape):
        if self.chance():
            return shape
        return [self.pick([1, size, size]) for size in shape][self.int(0, len(shape)) :]

    def pair(self, a, b, values=None):
        """Two operands, and the shape of their result."""
        shape = self.shape(1, self.pick([4, 4, 5, 6]))
        shapes = self.broadcast(shape), self.broadcast(shape)
        first = self.input(shapes[0], a)
        second = self.input(shapes[1], b, values and values(shapes[1]), constant=0.3)
        return [first, second], np.broadcast_shapes(*shapes)


def _fixed_or_other(d, x, scale, zero):
    """The one grid that most kernels want for this op's result, given for int8."""
    if not x.grid or d.chance(0.15):
        return d.spec(x.type, 1)
    if x.type == "q16":
        return Spec(x.type, (2.0**-15 if scale < 0.01 else 2.0**-11, 0))
    return Spec(x.type, (scale, zero + 128 * (x.type == "qu8")))


@builds("ABS CEIL COS ELU EXP FLOOR LOG NEG ROUND RSQRT SIGN SIN SQRT SQUARE ZEROS_LIKE")
@builds("HARD_SWISH RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 GELU LEAKY_RELU", 2)
def _unary(d):
    is_exact = d.kind in ("ABS", "NEG", "SIGN", "SQUARE", "ZEROS_LIKE", "RELU")
    x, shape = d.spec(NUMBERS if is_exact else f"{REALS} {REALS} f32 f16"), d.shape(0)
    values = d.values(shape, x, positive=d.kind in ("LOG", "RSQRT", "SQRT"))
    table, options = {
        "GELU": ("Gelu", d.flags("approximate")),
        "LEAKY_RELU": ("LeakyRelu", {"alpha": d.pick([0.01, 0.1, 0.2, 0.5, 0, 1, 1.7, -0.3])}),
    }.get(d.kind, (None, {}))
    d.op([d.input(shape, x, values)], shape, d.pick([x, d.other(x), d.other(x)]), table, **options)


@builds("LOGISTIC TANH LOG_SOFTMAX L2_NORMALIZATION", 2)
@builds("SOFTMAX", 3)
def _bounded(d):
    x, shape = d.spec(REALS), d.shape() if d.chance(0.9) else [2, d.pick([300, 1001])]
    grid = {"TANH": (2**-7, 0), "L2_NORMALIZATION": (2**-7, 0), "LOG_SOFTMAX": (2**-4, 127)}
    y = _fixed_or_other(d, x, *grid.get(d.kind, (2**-8, -128)))
    if d.kind == "SOFTMAX" and x.type == "q8" and d.chance(0.15):
        y = Spec("q16", (2**-16, -32768))
    table, options = {
        "SOFTMAX": ("Softmax", {"beta": d.pick([1, 1, 1, 0.5, 0.1, 2.3, 0, -1])}),
        "L2_NORMALIZATION": ("L2Norm", d.activation()),
    }.get(d.kind, (None, {}))
    d.op([d.input(shape, x)], shape, y, table, **options)


@builds("QUANTIZE", 5)
def _quantize(d):
    x, y, shape = d.spec(f"f32 f32 {CODES} q32"), d.spec(f"{CODES} {CODES} q32"), d.shape()
    if {x.type, y.type} == {"q8", "qu8"} and d.chance():
        y = Spec(y.type, (x.scale, x.grid[1] + (128 if y.type == "qu8" else -128)))
    if x.type == "f32" and d.chance(0.2):
        y = _per_axis(d, y, shape)
    values = d.values(shape, x)
    if x.type == "f32" and d.chance():  # At the ties, and beside them.
        values = np.float32(d.numpy.integers(-300, 300, shape) / 2 * np.ravel(y.scale)[0])
    d.op([d.input(shape, x, values)], shape, y)


def _per_axis(d, spec, shape, axis=None):
    axis = d.int(0, len(shape) - 1) if axis is None else axis
    scales = [d.scale(spec.scale) for _ in range(shape[axis])]
    return Spec(spec.type, (scales, spec.grid[1], axis))


@builds("DEQUANTIZE", 2)
def _dequantize(d):
    x, shape = d.spec(f"{CODES} f16 q4"), d.shape()
    x = Spec("q4", (x.scale, d.pick([0, 0, 3]))) if x.type == "q4" else x
    values = d.values(shape, x)
    x = _per_axis(d, x, shape) if x.grid and d.chance(0.3) else x
    d.op([d.input(shape, x, values, 1 if x.type == "q4" else 0.2)], shape, Spec("f32"))


@builds("CAST", 8)
def _cast(d):
    types = "f32 f32 f32 i32 i32 f16 f64 bool i8 u8 i16 u16 u32 i64 q8 qu8"
    x, shape = d.spec(types), d.shape()
    d.op([d.input(shape, x)], shape, d.spec(types))


@builds("ADD SUB MUL", 6)
@builds("DIV", 2)
def _arithmetic(d):
    a = d.spec(f"{NUMBERS} {CODES}")
    b, options = d.pick([a, d.other(a), d.other(a)]), d.activation()
    y = d.pick([a, *[d.other(a, 3 if d.kind == "MUL" else 1)] * 4])
    if d.kind in ("ADD", "SUB"):
        options |= d.flags("potScaleInt16")
    if d.kind == "MUL" and a.type == "q16" and d.chance(0.2):
        y = d.spec("q8 qu8")
    operands, shape = d.pair(a, b, (d.kind == "DIV" and _divisors(d, b)) or None)
    if a.type == "f32" and d.chance():
        _with_infinity(d, d.pick([3e38, -3e38] + [np.inf, -np.inf] * (d.kind != "MUL")))
    d.op(operands, shape, y, d.kind.title(), **options)


def _with_infinity(d, value=np.inf):
    """One element only, since runtimes differ on the NaN that two can give."""
    d.inputs[0].flat[0] = value


def _divisors(d, spec):
    """Neither 0 nor -1, which end the process."""
    zero = spec.grid[1] if spec.grid else 0
    spare = zero + (2 if zero < 100 else -2)
    return lambda shape: np.where(np.isin(x := d.values(shape, spec), [zero, -1]), spare, x)


@builds("FLOOR_DIV FLOOR_MOD SQUARED_DIFFERENCE MAXIMUM MINIMUM PRELU", 2)
@builds("POW BITWISE_XOR LOGICAL_AND LOGICAL_OR")
def _binary(d):
    types = {"BITWISE_XOR": "i8 u8 i16 u16 i32 u32", "POW": "f32 f32 i32 q8", "PRELU": REALS}
    a = d.spec("bool" if "LOGICAL" in d.kind else types.get(d.kind, NUMBERS))
    vary = d.other if d.kind in ("PRELU", "SQUARED_DIFFERENCE") else d.same
    b, y = d.spec(a.type, 1) if d.kind == "PRELU" else vary(a), vary(a)
    values = _divisors(d, b) if "FLOOR" in d.kind else None
    if d.kind == "POW":
        steps = 2 if a.type == "f32" else 1
        values = lambda shape: d.numpy.integers(0, 5, shape) / steps  # noqa: E731
    d.op(*d.pair(a, b, values), y)


@builds("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", 2)
def _comparison(d):
    a, shape = d.spec(ANY), d.shape()
    b = d.same(a)
    if d.chance():
        return d.op(*d.pair(a, b), Spec("bool"))
    x = d.values(shape, a)
    near = x + d.numpy.integers(-1, 2, shape).astype(x.dtype)
    d.op([d.input(shape, a, x), d.input(shape, b, near)], shape, Spec("bool"))


@builds("island", 3)
def _island(d):
    """What a converter writes for an op that it cannot quantize."""
    x, shape = d.spec("q8 q8 q8 qu8 q16"), d.shape()
    kind = d.pick("SQRT SQRT SQRT DIV DIV DIV ADD MUL SUB LOGISTIC RELU6 HARD_SWISH EXP RESHAPE")
    floats = []
    for size in [shape, d.broadcast(shape)][: 1 + (kind in ("DIV", "ADD", "MUL", "SUB"))]:
        spec = d.other(x)
        spec = Spec(spec.type, (spec.scale, min(spec.grid[1], 100)))
        codes = d.input(size, spec, d.values(size, spec, kind == "SQRT" or bool(floats)))
        floats.append(d.file.op("DEQUANTIZE", [codes], d.file.tensor(size)))
    y = d.file.op(kind, floats + [d.indices(shape, 0)] * (kind == "RESHAPE"), d.file.tensor(shape))
    d.result(shape, d.other(x))
    d.file.op("QUANTIZE", [y], d.outputs)


@builds("LOGICAL_NOT", 0.3)
def _not(d):
    d.op([d.input(shape := d.shape(), Spec("bool"))], shape, Spec("bool"))


@builds("ADD_N")
def _add_n(d):
    x, shape = d.spec("f32 i32 q8"), d.shape()
    d.op([d.input(shape, d.same(x)) for _ in range(d.int(2, 4))], shape, d.other(x, 2))


@builds("SELECT SELECT_V2")
def _select(d):
    x, shape = d.spec(ANY), d.shape()
    shapes = [d.pick([shape, shape[:1], []]), shape, shape]
    if d.kind == "SELECT_V2":
        shapes = [d.broadcast(shape) for _ in range(3)]
        shape = np.broadcast_shapes(*shapes)
    d.op([*map(d.input, shapes, (Spec("bool"), x, d.same(x)))], shape, d.same(x))


@builds("MEAN SUM", 4)
@builds("REDUCE_PROD REDUCE_MAX REDUCE_MIN", 1.5)
@builds("REDUCE_ANY REDUCE_ALL", 0.5)
def _reduce(d):
    x = d.spec("bool" if d.kind in ("REDUCE_ANY", "REDUCE_ALL") else NUMBERS)
    shape, keeps = d.shape(1, 5), d.chance()
    axes = [d.axis(len(shape)) for _ in range(d.pick([0, 1, 1, 1, 1, 2, 2, 3]))]
    if d.chance(0.3):
        shape, axes = d.image(), d.pick([[1, 2], [2, 1]])
    left = np.zeros(shape).sum(tuple({a % len(shape) for a in axes}), keepdims=keeps).shape
    y = d.same(x) if "_M" in d.kind else d.pick([x, d.other(x), d.other(x, 4)])
    values = d.values(shape, x)
    if d.kind == "REDUCE_PROD" and values.dtype.kind == "f":  # Overflow depends on the order.
        values = np.clip(values, -1.02, 1.02)
    d.op([d.input(shape, x, values), d.indices(axes, 0)], left, y, "Reducer", keepDims=keeps)


@builds("ARG_MAX ARG_MIN")
def _arg_extreme(d):
    shape, y = d.shape(), d.spec("i32 i64")
    axis, code = d.axis(len(shape)), getattr(schema.TensorType, TYPES[y.type].upper())
    operands = [d.input(shape, d.spec(ANY)), d.indices(d.pick([axis, [axis]]))]
    d.op(operands, np.delete(shape, axis), y, d.kind.title().replace("_", ""), outputType=code)


@builds("TOPK_V2")
def _top_k(d):
    x, shape = d.spec(NUMBERS), d.shape()
    kept = [*shape[:-1], d.int(1, shape[-1])]
    d.result(kept, d.same(x))
    d.op([d.input(shape, x), d.indices(kept[-1], 0)], kept, d.spec("i32 i32 i16"))


@builds("CUMSUM")
def _cumulative_sum(d):
    x, shape = d.spec("f32 f32 i32 i64 q8 q16"), d.shape()
    operands = [d.input(shape, x), d.indices(d.axis(len(shape)), 0)]
    d.op(operands, shape, d.other(x, 4), "Cumsum", **d.flags("exclusive reverse"))


def _window(d, image, kernel, dilations=(1, 1)):
    """The options, and the result's height and width."""
    strides = [d.pick([1, 1, 2, 3]) for _ in kernel]
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    is_same = d.chance() or image[1] < spans[0] or image[2] < spans[1]
    sizes = -(
        (np.array(image[1:3]) - (0 if is_same else np.array(spans) - 1)) // -np.array(strides)
    )
    options = {"padding": SAME if is_same else VALID, "strideH": strides[0], "strideW": strides[1]}
    return options | d.activation(), sizes


@builds("AVERAGE_POOL_2D MAX_POOL_2D", 3)
@builds("L2_POOL_2D", 0.5)
def _pool(d):
    x, image = d.spec(REALS), d.image()
    kernel = d.pick([image[1:3], [1, 1], *[[d.int(1, 4), d.int(1, 4)]] * 4])
    options, sizes = _window(d, image, kernel)
    options |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    d.op([d.input(image, x)], [image[0], *sizes, image[3]], d.same(x), "Pool2D", **options)
    if x.type == "f32" and d.chance(0.3):
        _with_infinity(d)


@builds("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", 4)
def _resize(d):
    x, image = d.spec(REALS), d.image()
    sizes = [d.pick([d.int(1, 14), 2 * size]) for size in image[1:3]]
    if d.chance(0.4):
        axis, image[3] = d.int(0, 1), 1
        image[1 + axis], sizes[axis] = (d.pick([d.int(1, 700), 224, 480, 33, 513]) for _ in "ab")
    options = d.pick([{}, {"alignCorners": True}, {"halfPixelCenters": True}])
    operands = [d.input(image, x), d.indices(sizes, 0, 0.9)]
    table = d.kind.title().replace("_", "")
    d.op(operands, [image[0], *sizes, image[3]], d.same(x), table, **options)


def _product(d, image, shape, axis, depth):
    """The input, the weights and the bias, the result's type, and options."""
    x = d.spec("f32 f32 q8 q8 q8 qu8 q16 q16")
    types = {
        "f32": "f32 f32 q8 q8 q8 q4 qu8",
        "qu8": "qu8 " * 9 + "q8",
        "q16": "q8 " * 5 + "q4 q16",
    }
    w = Spec(d.pick(types.get(x.type, "q8 q8 q8 q4")))
    if w.type != "f32":
        zero = d.int(0, 255) if w.type == "qu8" else d.int(-7, 7) * d.chance(0.15)
        w = Spec(w.type, (d.scale({"q4": 2**-3, "q16": 2**-15}.get(w.type, 2**-7)), zero))
    values = d.values(shape, w)
    if w.type == "q8" and d.chance(0.8):
        values = np.maximum(values, -127)
    if w.grid and d.chance(0.1 if w.type == "qu8" else 0.5):
        w = _per_axis(d, w, shape, axis if d.chance(0.95) else None)
    operands = [d.input(image, x), d.input(shape, w, values, 1 if w.type == "q4" else 0.85), None]
    bias = d.pick({"f32": "f32", "q16": "i32 i64 i64"}.get(x.type, "i32"))
    if d.kind != "BATCH_MATMUL" and d.chance(0.8):
        grid = x.grid and (np.float32(x.scale) * np.float32(w.scale), 0)
        peak = d.pick([100, 10**4, 10**4, 10**6, 2**31 - 1]) << 8 * (bias == "i64")
        steps = d.numpy.integers(-peak, peak, shape[axis]) if grid else None
        operands[2] = d.input([shape[axis]], Spec(bias, grid), steps, 0.95)
    options = {}
    if x.grid and d.chance(0.3):
        options["quantizedBiasType"] = getattr(schema.TensorType, TYPES[bias].upper())
    y = d.other(x, math.sqrt(depth))
    if x.grid and d.kind in ("FULLY_CONNECTED", "BATCH_MATMUL") and d.chance(0.1):
        y = d.spec("q8 q16 q32 f32")
    return operands, y, options


@builds("CONV_2D DEPTHWISE_CONV_2D", 12)
def _convolution(d):
    image, kernel = d.image(), [d.int(1, 3), d.int(1, 3)]
    dilations = [d.pick([1, 1, 1, 2, 3]) for _ in kernel]
    options, sizes = _window(d, image, kernel, dilations)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if d.kind == "CONV_2D":
        groups, depth = d.pick([1, 1, 1, 2, 3]), image[3]
        image[3], units = depth * groups, groups * d.int(1, 6)
        operands, y, more = _product(d, image, [units, *kernel, depth], 0, depth * 4)
        return d.op(operands, [image[0], *sizes, units], y, "Conv2D", **options, **more)
    repeats = d.pick([1, 1, 2, 3])
    options["depthMultiplier"], units = d.pick([repeats] * 9 + [0]), image[3] * repeats
    operands, y, _ = _product(d, image, [1, *kernel, units], 3, 4)
    d.op(operands, [image[0], *sizes, units], y, "DepthwiseConv2D", **options)


@builds("TRANSPOSE_CONV", 9)
def _transposed_convolution(d):
    result, kernel, depth = d.image(), [d.int(1, 4), d.int(1, 4)], d.int(1, 9)
    options, sizes = _window(d, result, kernel)
    image, shape = [result[0], *map(int, sizes), depth], [result[3], *kernel, depth]
    (x, w, bias), y, more = _product(d, image, shape, 0, depth * 2)
    operands = [d.indices(result, 0, 0.9), w, x, *([] if bias is None else [bias])]
    d.op(operands, result, y, "TransposeConv", **options, **more)


@builds("FULLY_CONNECTED", 14)
def _fully_connected(d):
    shape, units = d.shape(1, 4), d.pick([1, 2, 5, 8, 17])
    options = d.flags("keepNumDims asymmetricQuantizeInputs") | d.activation()
    depth = shape[-1] if options["keepNumDims"] or d.chance() else math.prod(shape[-2:])
    rows = shape[:-1] if options["keepNumDims"] else [math.prod(shape) // depth]
    operands, y, more = _product(d, shape, [units, depth], 0, depth)
    d.op(operands, [*rows, units], y, "FullyConnected", **options, **more)


@builds("BATCH_MATMUL", 7)
def _batch_matmul(d):
    options, batch = d.flags("adjX adjY asymmetricQuantizeInputs"), [d.int(1, 3), d.int(1, 3)]
    batches, (m, k, n) = [d.broadcast(batch) for _ in "ab"], (d.pick([1, 3, 8, 17]) for _ in "mkn")
    a = batches[0] + ([k, m] if options["adjX"] else [m, k])
    b = batches[1] + ([n, k] if options["adjY"] else [k, n])
    if d.chance():
        operands, y, _ = _product(d, a, b, len(b) - 1 - options["adjY"], k)
    else:
        x = d.spec(REALS)
        operands, y = [d.input(a, x), d.input(b, d.other(x))], d.other(x, 3 * math.sqrt(k))
    d.op(operands[:2], [*np.broadcast_shapes(*batches), m, n], y, "BatchMatMul", **options)


def _move(d, shape, operands, result, table=None, **options):
    x = d.spec(ANY)
    d.op([d.input(shape, x), *operands], result, d.same(x), table, **options)


@builds("RESHAPE")
def _reshape(d):
    shape = d.shape()
    new = d.pick([shape[::-1], [math.prod(shape)], [1, *shape]])
    given = d.pick([new, [-1, *new[1:]]])
    if d.chance(0.3):
        return _move(d, shape, [], new, "Reshape", newShape=given)
    _move(d, shape, [d.indices(given, 0, 0.8)], new)


@builds("SQUEEZE")
def _squeeze(d):
    shape = [d.pick([1, size]) for size in d.shape()]
    axes = [a - len(shape) * d.chance() for a, n in enumerate(shape) if n == 1 and d.chance()]
    left = np.zeros(shape).squeeze(tuple(axes) or None).shape
    _move(d, shape, [], left, "Squeeze", squeezeDims=axes)


@builds("EXPAND_DIMS")
def _expand_dims(d):
    axis = d.axis(len(shape := d.shape(0)) + 1)
    _move(d, shape, [d.indices(axis)], np.expand_dims(np.zeros(shape), axis).shape)


@builds("TRANSPOSE")
def _transpose(d):
    rank = len(shape := d.shape(1, 5))
    order = [axis - rank * d.chance(0.05) for axis in d.random.sample(range(rank), rank)]
    _move(d, shape, [d.indices(order, 0)], [shape[axis] for axis in order])


@builds("PAD PADV2 MIRROR_PAD", 2)
def _pad(d):
    x, shape, mode = d.spec(ANY), d.shape(1, 5), d.int(0, 1)
    most = [min(2, size - 1 + mode) if d.kind == "MIRROR_PAD" else 2 for size in shape]
    widths = [[d.int(0, limit), d.int(0, limit)] for limit in most]
    operands = [d.input(shape, x), d.indices(widths)]
    if d.kind == "PADV2":
        operands.append(d.input(d.pick([[], [1]]), d.same(x), constant=0.7))
    table, options = ("MirrorPad", {"mode": mode}) if d.kind == "MIRROR_PAD" else (None, {})
    d.op(operands, np.add(shape, np.sum(widths, 1)), d.same(x), table, **options)


@builds("CONCATENATION", 3)
def _concatenation(d):
    x, shape = d.spec(ANY), d.shape(1, 5)
    axis, lengths, operands = d.axis(len(shape)), [d.int(1, 4) for _ in range(d.int(1, 4))], []
    for shape[axis] in lengths:
        operands.append(d.input([*shape], d.same(x), constant=0.2 * bool(operands)))
    shape[axis] = sum(lengths)
    d.op(operands, shape, d.same(x), "Concatenation", axis=axis)


@builds("PACK")
def _pack(d):
    x, shape, count = d.spec(ANY), d.shape(0, 3), d.int(1, 3)
    axis, operands = d.axis(len(shape) + 1), [d.input(shape, d.same(x)) for _ in range(count)]
    packed = np.stack([np.zeros(shape)] * count, axis).shape
    d.op(operands, packed, d.same(x), "Pack", axis=axis, valuesCount=count)


@builds("SPLIT SPLIT_V UNPACK")
def _split(d):
    x, shape, count = d.spec(ANY), d.shape(), d.int(1, 3)
    axis, lengths = d.axis(len(shape)), [d.int(1, 3) for _ in range(count)]
    lengths = {"SPLIT": lengths[:1] * count, "UNPACK": [1] * count}.get(d.kind, lengths)
    shape[axis] = sum(lengths)
    whole = d.input([*shape], x)
    for shape[axis] in lengths:
        d.result(np.delete(shape, axis).tolist() if d.kind == "UNPACK" else [*shape], d.same(x))
    if d.kind == "UNPACK":
        d.file.op(d.kind, [whole], d.outputs, "Unpack", axis=axis, num=count)
    elif d.kind == "SPLIT":
        d.file.op(d.kind, [d.indices(axis, 0), whole], d.outputs, "Split", numSplits=count)
    else:
        lengths[0] = d.pick([lengths[0], -1])
        operands = [whole, d.indices(lengths), d.indices(axis, 0)]
        d.file.op(d.kind, operands, d.outputs, "SplitV", numSplits=count)


@builds("SLICE")
def _slice(d):
    shape, wide = d.shape(1, 5), d.chance(0.2)
    starts = [d.int(0, size - 1) for size in shape]
    rests = np.subtract(shape, starts).tolist()
    counts = [d.pick([-1, d.int(1, rest)]) for rest in rests]
    left = [rest if count < 0 else count for rest, count in zip(rests, counts, strict=True)]
    _move(d, shape, [d.indices(starts, wide), d.indices(counts, wide)], left)


@builds("STRIDED_SLICE", 4)
def _strided_slice(d):
    shape, rows, index, offset = d.shape(), [], [], d.chance(0.15)
    masks = dict.fromkeys(("begin", "end", "shrinkAxis", "newAxis", "ellipsis"), 0)
    sizes = shape[: d.pick([4, 4, 4, 4, 1])]
    while sizes:
        bit, size = 1 << len(rows), sizes[0]
        start, end, step = d.int(-size, size - 1), d.int(-size - 2, size + 2), d.pick([1, 1, 2, -1])
        role = d.pick("slice " * 12 + "shrinkAxis shrinkAxis newAxis ellipsis")
        if role == "newAxis" and len(shape) < 4 and not masks[role]:
            index.append(None)
        elif role == "ellipsis" and not masks[role] and len(sizes) == len(shape):
            index.append(...)
            sizes = sizes[d.int(1, len(sizes)) :]
        elif role == "shrinkAxis":
            index.append(start)
            end, step, sizes = 1 if offset else start + 1, 1, sizes[1:]
        else:
            start = start % size if offset else start
            is_open = [not offset and d.chance(0.2), d.chance(0.2)]
            stop = None if is_open[1] else end + start * offset
            cut = slice(None if is_open[0] else start, stop, step)
            if not range(size)[cut] or (offset and end < 0):
                continue
            masks["begin"] |= bit * is_open[0]
            masks["end"] |= bit * is_open[1]
            index.append(cut)
            role, sizes = None, sizes[1:]
        if role:
            masks[role] |= bit
        rows.append((start, end, step))
    if masks["ellipsis"] and sum(x is not None for x in index) == 1:
        index = [x for x in index if x is None or x is ...]
    options = {f"{name}Mask": mask for name, mask in masks.items()} | {"offset": offset}
    operands = [d.indices(column, 0) for column in zip(*rows, strict=True)]
    _move(d, shape, operands, np.zeros(shape)[tuple(index)].shape, "StridedSlice", **options)


@builds("REVERSE_V2")
def _reverse(d):
    first = d.int(0, len(shape := d.shape()) - 1)
    axes = [axis - len(shape) * d.chance(0.1) for axis in range(first, len(shape))]
    _move(d, shape, [d.indices(axes[: d.int(1, 2)], 0)], shape)


@builds("GATHER", 2)
def _gather(d):
    axis = d.int(0, len(shape := d.shape()) - 1)
    batches, more = d.pick([0, 0, axis, d.int(0, axis)]), [d.int(1, 3), 2][: d.int(0, 2)]
    indices = d.numpy.integers(0, shape[axis], shape[:batches] + more)
    options = {"axis": axis - len(shape) * d.chance(), "batchDims": batches}
    result = [*shape[:axis], *more, *shape[axis + 1 :]]
    _move(d, shape, [d.indices(indices, 0.2, 0.5)], result, "Gather", **options)


@builds("GATHER_ND")
def _gather_nd(d):
    depth, rows = d.int(1, len(shape := d.shape())), [d.int(1, 3), 2][: d.int(0, 2)]
    indices = d.numpy.integers(0, shape[:depth], [*rows, depth])
    _move(d, shape, [d.indices(indices, 0.2, 0.5)], rows + shape[depth:])


@builds("EMBEDDING_LOOKUP", 2)
def _embedding_lookup(d):
    table, shape, count = d.spec("f32 i32 q8 q8 q8 qu8 q4 q16"), d.shape(2, 3), d.int(1, 5)
    if table.type == "q4" or (table.type == "q8" and d.chance()):
        table = Spec(table.type, (table.scale, 0))
    values = d.values(shape, table)
    y = Spec("f32") if table.type == "q4" or (table.grid and d.chance(0.6)) else d.same(table)
    if table.grid and y.type == "f32" and d.chance(0.4):
        table = _per_axis(d, table, shape, d.pick([0, 0, 0, None]))
    rows = d.indices(d.numpy.integers(0, shape[0], count), 0, 0)
    d.op([rows, d.input(shape, table, values, 1)], [count, *shape[1:]], y)


@builds("TILE")
def _tile(d):
    shape = d.shape()
    repeats = [d.int(1, 2) for _ in shape]
    _move(d, shape, [d.indices(repeats)], np.multiply(shape, repeats))


@builds("BROADCAST_TO")
def _broadcast_to(d):
    _move(d, d.broadcast(shape := d.shape()), [d.indices(shape)], shape)


@builds("FILL")
def _fill(d):
    x, shape = d.spec(ANY), d.shape()
    d.op([d.indices(shape), d.input([], x)], shape, d.same(x))


@builds("SHAPE RANK", 0.7)
def _measure(d):
    x = d.input(shape := d.shape(), d.spec(ANY))
    if d.kind == "RANK":
        return d.op([x], [], Spec("i32"))
    y = d.spec("i32 i32 i64")
    d.op([x], [len(shape)], y, "Shape", outType=getattr(schema.TensorType, TYPES[y.type].upper()))


@builds("RANGE")
def _range(d):
    x, count, start = d.spec("f32 i32 i64"), d.int(1, 200), d.int(-50, 50)
    step = d.pick([1, -3, 7, *[0.1, -0.37, 0.25] * (x.type == "f32")])
    end = start + (count - 0.5) * step if x.type == "f32" else start + count * step
    d.op([d.input([], x, np.array(value), 1) for value in (start, end, step)], [count], x)


@builds("ONE_HOT")
def _one_hot(d):
    x, shape, depth = d.spec(ANY), d.shape(0, 3), d.int(1, 5)
    axis = d.int(-1, len(shape))
    indices = d.indices(d.numpy.integers(-1, depth + 1, shape), 0.2, 0)
    operands = [indices, d.indices(depth, 0), d.input([], x), d.input([], x, constant=0.5)]
    d.op(operands, np.insert(shape, axis % (len(shape) + 1), depth), x, "OneHot", axis=axis)


@builds("SPACE_TO_DEPTH DEPTH_TO_SPACE")
def _depth(d):
    (n, h, w, c), block = (d.int(1, 3) for _ in "nhwc"), d.int(1, 3)
    shapes = [n, h * block, w * block, c], [n, h, w, c * block**2]
    before, after = shapes if d.kind == "SPACE_TO_DEPTH" else shapes[::-1]
    _move(d, before, [], after, d.kind.title().replace("_", ""), blockSize=block)


@builds("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND")
def _batch(d):
    blocks, n, c = [d.int(1, 3) for _ in range(d.int(1, 2))], d.int(1, 2), d.int(1, 3)
    sizes, margins = [d.int(3, 4) for _ in blocks], [[d.int(0, 1), d.int(0, 1)] for _ in blocks]
    space = [n, *(np.multiply(sizes, blocks) - np.sum(margins, 1)).tolist(), c]
    shapes = space, [n * math.prod(blocks), *sizes, c]
    before, after = shapes if d.kind == "SPACE_TO_BATCH_ND" else shapes[::-1]
    _move(d, before, [d.indices(blocks, 0), d.indices(margins, 0)], after)


@builds("UNIDIRECTIONAL_SEQUENCE_LSTM", 2)
def _lstm(d):
    options = d.flags("timeMajor") | {"cellClip": d.pick([0, 0, 10, 0.6])}
    if is_float := not d.spec("f32 q8").grid:
        options["fusedActivationFunction"] = d.pick([4, 4, 4, 0, 1, 2, 3])
    shape, gain = [d.int(1, 4), d.int(1, 4), d.int(1, 19)], d.pick([0.3, 1, 1, 4])
    data, x = lstm(shape, d.int(1, 19), d.int(9, 15), gain, is_float, **options)
    d.inputs.append(x)
    return data


@builds("TFLite_Detection_PostProcess")
def _detection(d):
    type, count, classes = d.spec("f32 qu8").type, d.int(5, 40), d.int(1, 4)
    grids = [(0.03, 117), (1 / 256, 0), (0.0039, 0)]
    shapes = [1, count, 4], [1, count, classes + d.int(0, 1)], [count, 4]
    operands = []
    for shape, grid, constant in zip(shapes, grids, (0, 0, 1), strict=True):
        codes = d.numpy.uniform(40, 200, shape)
        spec, values = Spec(type, grid), codes
        if type == "f32":
            spec, values = Spec(type), (codes - grid[1]) * grid[0]
        operands.append(d.input(shape, spec, values, constant))
    most, each = d.int(1, 3), d.pick([1, 1, 2])
    options = {"max_detections": most, "max_classes_per_detection": each, "num_classes": classes}
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": d.pick([0.4, 0.6])}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    options |= {"use_regular_nms": d.chance(), "detections_per_class": d.int(1, 5)}
    for shape in ([1, most * each, 4], [1, most * each], [1, most * each], [1]):
        d.result(shape, Spec("f32"))
    d.file.op(d.kind, operands, d.outputs, custom=bytes(flexbuffers.Dumps(options)))
