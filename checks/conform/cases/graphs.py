"""Seeded random quantized ONNX graphs, with inputs.

To cover another op, add a function to `LAYERS` and a method to `reference.Reference`. A layer takes
a `Builder` and a `Quantized` tensor, and returns a `Quantized` tensor or the name of a float or
int32 one. It may give up with `require`. With a dynamic batch, it must leave axis 0 alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto

from .builder import BYTES, MOST_ELEMENTS, Builder, Quantized, require
from .reference import Array, Reference, Shape, convolve

Layer: TypeAlias = Callable[[Builder, Quantized], Quantized | str]
LAYERS: dict[str, Layer] = {}
MICROSOFT = "com.microsoft"


def layer(build: Layer) -> Layer:
    LAYERS[build.__name__] = build
    return build


# Parts that layers share.


def transpose(g: Builder, x: str, fill_type: Any) -> str:
    fixed = int(g.dynamic_batch)
    perm = [*range(fixed), *(fixed + g.rng.permutation(len(g.shape(x)) - fixed)).tolist()]
    attributes: dict[str, Any] = {"perm": perm} if fixed else g.some(perm=perm)
    return g.node("Transpose", x, **attributes)


def reshape(g: Builder, x: str, fill_type: Any) -> str:
    shape = g.shape(x)
    left, sizes = math.prod(shape[1:]), list[int]()
    for _ in range(g.number(0, 2)):
        sizes.append(g.pick(*(d for d in range(1, left + 1) if left % d == 0)))
        left //= sizes[-1]
    wanted = g.pick([0, *sizes, -1], [-1, *sizes, left], [0, *shape[1:2], -1])
    return g.node("Reshape", x, g.constant(wanted, np.int64))


def flatten(g: Builder, x: str, fill_type: Any) -> str:
    rank = len(g.shape(x))
    return g.node("Flatten", x, **({} if g.dynamic_batch else g.some(axis=g.number(-rank, rank))))


def pad(g: Builder, x: str, fill_type: Any) -> str:
    rank = len(g.shape(x))
    axes = sorted({g.axis(rank) % rank for _ in range(2)})
    mode = g.pick("constant", "constant", "constant", "reflect", "edge", "wrap")
    widths = np.zeros((2, rank), int)
    widths[:, axes] = g.rng.integers(-(mode == "constant"), 3, (2, len(axes)))
    fill = g.pick(0, g.values[x].max(), g.values[x].max() * 0.75)
    fill = g.constant(fill, fill_type) if g.unusual(0.4) else ""
    listed = g.constant([a - g.pick(0, rank) for a in axes], np.int64) if g.chance(0.3) else ""
    pads = g.constant((widths[:, axes] if listed else widths).ravel(), np.int64)
    return g.node("Pad", x, pads, fill, listed, mode=mode)


MOVES = (transpose, reshape, flatten, pad)


def moved(g: Builder, x: str) -> str:
    while g.chance(0.15):
        x = g.pick(*MOVES)(g, x, np.float32)
    return x


def real(g: Builder, x: Quantized) -> str:
    return moved(g, g.dequantize(x))


def clamp(g: Builder, x: str) -> str:
    if g.suits_tflite or g.chance(0.5):
        return g.node("Relu", x)
    size = g.snap(np.abs(g.values[x]).max() / 2)
    low, high = size * g.pick(-1, 0, 0, 0.25), size * g.pick(0.125, 0.75, 1)
    return g.node("Clip", x, *(g.constant(b) if g.chance(0.8) else "" for b in (low, high)))


def weight(g: Builder, shape: Sequence[int], axis: int | None) -> tuple[str, Quantized]:
    """A float weight, per-tensor or with its channels on `axis`, at times stored in another way."""
    if g.unusual(0.1):
        axis = g.number(0, len(shape) - 1)
    axis = g.pick(None, axis, axis) if len(shape) > 1 else None
    if g.suits_tflite:
        w = g.tensor(shape, axis=axis)
        w = w._replace(zero_point=g.constant(0 * g.values[w.zero_point], np.int8))
        return g.dequantize(w), w
    if g.chance(0.15):
        perm: list[int] = g.rng.permutation(len(shape)).tolist()
        stored = [shape[perm.index(i)] for i in range(len(perm))]
        w = g.tensor(stored, axis=None if axis is None else perm[axis])
        return g.node("Transpose", g.dequantize(w), perm=perm), w
    w = g.tensor(shape, axis=axis)
    if g.chance(0.1):  # As quantization-aware training leaves it.
        w = g.quantize(g.constant(Reference().DequantizeLinear(*values(g, w), axis or 0)), w)
    return g.dequantize(w), w


def values(g: Builder, x: Quantized) -> tuple[Array, Array, Array]:
    return g.values[x.codes], g.values[x.scale], g.values[x.zero_point]


def bias(g: Builder, shape: Sequence[int], x: Quantized, w: Quantized) -> str:
    """None, or a float bias: on the accumulator's grid, off it, or far beyond it."""
    product = g.values[x.scale].flat[0] * g.values[w.scale].reshape(-1)
    unit, codes = abs(product[0]), g.codes(shape, np.int16)
    others = () if g.suits_tflite else ("other", "float", "huge")
    match g.pick("none", "usual", "usual", *others):
        case "usual" if shape and len(product) in (1, shape[-1]):
            scale = g.constant(product if len(product) > 1 else product[0])
            return g.node("DequantizeLinear", g.constant(codes, np.int32), scale, axis=-1)
        case "other" if shape:
            dtype = g.pick(np.int8, np.uint8, np.int16)
            return g.dequantize(g.tensor(shape, dtype, g.pick(None, -1), unit * g.pick(0.25, 1, 8)))
        case "float":
            return g.constant(codes * g.snap(unit / 4))
        case "huge":
            return g.constant(codes * g.snap(unit * 2**31))
        case _:
            return ""


def window(g: Builder, rank: int, *extras: str) -> dict[str, Any]:
    """Random attributes for a kernel of `rank` spatial axes."""
    require(rank > 0)
    attributes = g.some(strides=g.numbers(1, 3, rank), dilations=g.numbers(1, 2, rank))
    if g.chance(0.3):
        return attributes | {"auto_pad": g.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
    return attributes | g.some(pads=g.numbers(0, 2, 2 * rank), **dict.fromkeys(extras, 1))


def convolution(
    g: Builder, x: Quantized | str, transposed: bool = False
) -> tuple[Shape, int, dict[str, Any]]:
    """A weight's shape, the number of output channels, and attributes."""
    require(len(g.shape(x)) > 2)
    _, channels, *sizes = g.shape(x)
    group = g.pick(*(d for d in range(1, channels + 1) if channels % d == 0))
    each, kernel = g.number(1, 3), g.numbers(1, 3, len(sizes))
    attributes = window(g, len(sizes)) | g.some(kernel_shape=kernel) | {"group": group}
    channel_dims = (channels, each) if transposed else (group * each, channels // group)
    return (*channel_dims, *kernel), group * each, attributes


def pooling(g: Builder, x: Quantized | str, *extras: str) -> dict[str, Any]:
    rank = len(g.shape(x)) - 2
    attributes = window(g, rank, "ceil_mode", *extras) | {"kernel_shape": g.numbers(1, 3, rank)}
    require(
        (
            np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
            < attributes["kernel_shape"]
        ).all()
    )
    return attributes


def operator_operand(g: Builder, x: Quantized) -> tuple[str, str, str]:
    """What the QOperator forms take: bytes, per tensor."""
    require(x.axis is None and g.dtype(x) in BYTES)
    return x.operands


def requantizing(
    g: Builder,
    op: str,
    before: Sequence[str],
    after: Sequence[str] = (),
    dtype: Any = None,
    domain: str | None = None,
    **attributes: Any,
) -> Quantized:
    """A QOperator node whose result's parameters stand between `before` and `after`."""
    operands = [g.values[name] if name else None for name in (*before, *after)]
    operands[len(before) : len(before)] = np.ones(()), np.zeros((), np.int8)
    y = g.fitted(getattr(Reference(), op)(*operands, **attributes).steps, dtype or g.pick(*BYTES))
    codes = g.node(op, *before, y.scale, y.zero_point, *after, domain=domain, **attributes)
    return y._replace(codes=codes)


def partner(g: Builder, x: Quantized, dtype: Any = None) -> Quantized:
    """A second operand: an earlier activation, a new input, or a constant that broadcasts."""
    shape = g.shape(x)
    earlier = [y for y in g.activations if g.shape(y) == shape and dtype in (None, g.dtype(y))]
    if earlier and g.chance(0.6):
        return g.pick(*earlier)
    if g.chance(0.5):
        return g.activation(shape, dtype, None if dtype else g.channel_axis(shape))
    sizes = [1 if g.dynamic_batch else shape[0], *(g.pick(1, size) for size in shape[1:])]
    return g.tensor(sizes[g.number(0, len(shape) - 1) :], dtype)


def factor_shape(g: Builder, a: Quantized | str) -> Shape:
    """The shape of a matrix, a stack of them or a vector that `a` can be multiplied by."""
    shape = g.shape(a)
    require(len(shape) > g.dynamic_batch)
    stack = [g.pick(1, shape[-3])] if len(shape) > 2 + g.dynamic_batch and g.chance(0.3) else []
    return (*stack, shape[-1], g.number(1, 4)) if g.chance(0.9) else shape[-1:]


def general_product(g: Builder, a: Quantized | str) -> tuple[Shape, int, Shape, dict[str, Any]]:
    """The second factor's shape and column axis, the result's shape, and attributes."""
    require(len(g.shape(a)) == 2)
    attributes = g.some(transA=int(not g.dynamic_batch), transB=1, alpha=factor(g))
    rows, depth = reversed(g.shape(a)) if attributes.get("transA") else g.shape(a)
    columns = g.number(1, 4)
    shape, axis = ((columns, depth), 0) if "transB" in attributes else ((depth, columns), 1)
    result = g.pick((columns,), (1, columns), (1,), (1 if g.dynamic_batch else rows, columns))
    return shape, axis, result, attributes


def factor(g: Builder) -> float:
    return float(g.snap(g.pick(0.5, 1, 3))) * (-1 if g.unusual(0.2) else 1)


# QDQ layers.


@layer
def conv(g: Builder, x: Quantized) -> str:
    a = real(g, x)
    shape, channels, attributes = convolution(g, a)
    b, w = weight(g, shape, 0)
    return g.node("Conv", a, b, bias(g, (channels,), x, w), **attributes)


@layer
def conv_transpose(g: Builder, x: Quantized) -> str:
    a = real(g, x)
    shape, channels, attributes = convolution(g, a, transposed=True)
    strides = attributes.get("strides", [1] * len(shape[2:]))
    if "auto_pad" not in attributes:
        attributes |= g.some(output_padding=[g.number(0, stride - 1) for stride in strides])
    if "pads" not in attributes and attributes.get("auto_pad") != "VALID" and g.chance(0.3):
        sizes = convolve(g.values[a], np.zeros(shape), transposed=True, **attributes).shape[2:]
        attributes["output_shape"] = [size - g.number(0, 2) for size in sizes]
        # ONNX's own shape inference fails on an output smaller than the input.
        require((np.array(attributes["output_shape"]) >= g.shape(a)[2:]).all())
    b, w = weight(g, shape, 1)
    return g.node("ConvTranspose", a, b, bias(g, (channels,), x, w), **attributes)


@layer
def depthwise_per_channel(g: Builder, x: Quantized) -> str:
    """Each output reads one channel, so the input's parameters may vary by channel."""
    require(len(shape := g.shape(x)) > 2)
    if g.activations[1:]:
        x = g.quantize(g.dequantize(x), g.grid(shape, g.dtype(x), 1, abs(values(g, x)[1].flat[0])))
    else:
        x = g.activation(shape, axis=1)
    channels, rank = shape[1] * g.number(1, 2), len(shape) - 2
    b, w = weight(g, (channels, 1, *g.numbers(1, 3, rank)), 0)
    operands = g.dequantize(x), b, bias(g, (channels,), x, w)
    return g.node("Conv", *operands, group=shape[1], **window(g, rank))


@layer
def matmul(g: Builder, x: Quantized) -> str:
    a = real(g, x)
    b, w = weight(g, factor_shape(g, a), -1)
    y = g.node("MatMul", a, b)
    added = bias(g, g.shape(y)[-1:], x, w) if len(g.shape(y)) > 1 and g.unusual(0.4) else ""
    return g.node("Add", *g.pick((y, added), (added, y))) if added else y


@layer
def matmul_of_activations(g: Builder, x: Quantized) -> str:
    require(len(shape := g.shape(x)) > 1 + g.dynamic_batch)
    perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    other = partner(g, x)
    require(g.shape(other) == shape)
    return g.node("MatMul", g.dequantize(x), g.node("Transpose", g.dequantize(other), perm=perm))


@layer
def gemm(g: Builder, x: Quantized) -> str:
    a = g.dequantize(x)
    a = a if len(g.shape(a)) == 2 else flatten(g, a, None)
    shape, axis, result, attributes = general_product(g, a)
    b, w = weight(g, shape, axis)
    return g.node("Gemm", a, b, bias(g, result, x, w), **attributes, **g.some(beta=factor(g)))


@layer
def add(g: Builder, x: Quantized) -> str:
    operands = [g.dequantize(x), g.dequantize(partner(g, x))]
    return g.node("Add", *operands[:: g.pick(1, -1)])


@layer
def mul(g: Builder, x: Quantized) -> str:
    operands = [g.dequantize(x), g.dequantize(partner(g, x))]
    return g.node("Mul", *operands[:: g.pick(1, -1)])


@layer
def function(g: Builder, x: Quantized) -> Quantized:
    y = g.node("LeakyRelu", g.dequantize(x), alpha=0.25)
    return g.quantize(g.node("Abs", y) if g.chance(0.3) else y)


@layer
def resize(g: Builder, x: Quantized) -> Quantized | str:
    require(len(shape := g.shape(x)) > 2)
    scales = g.constant([1, 1, *(g.pick(0.5, 1, 2, 2) for _ in shape[2:])])
    mode = g.pick("nearest", "linear")
    y = g.node("Resize", g.dequantize(x), "", scales, mode=mode)
    return y if mode == "nearest" else g.quantize(y)


@layer
def index(g: Builder, x: Quantized) -> str:
    a, axis = g.dequantize(x), g.axis(len(shape := g.shape(x)))
    if g.chance(0.5):
        indices = g.rng.integers(-shape[axis], shape[axis], g.numbers(1, 3, g.number(0, 2)))
        return g.node("Gather", a, g.constant(indices, np.int64), axis=axis)
    if g.chance(0.3):
        sizes = [1, *(3 if size == 1 else 1 for size in shape[1:])]
        return g.node("Expand", a, g.constant(sizes, np.int64))
    bounds = g.number(0, 2), g.pick(-1, 9), axis, g.number(1, 2)
    return g.node("Slice", a, *(g.constant([bound], np.int64) for bound in bounds))


@layer
def activation(g: Builder, x: Quantized) -> str:
    return clamp(g, real(g, x))


@layer
def max_pool(g: Builder, x: Quantized) -> str:
    a = real(g, x)
    require(len(g.shape(a)) > 2)
    return g.node("MaxPool", a, **pooling(g, a)) if g.chance(0.8) else g.node("GlobalMaxPool", a)


@layer
def average_pool(g: Builder, x: Quantized) -> str:
    a = real(g, x)
    require(len(g.shape(a)) > 2)
    if g.chance(0.2):
        return g.node("GlobalAveragePool", a)
    return g.node("AveragePool", a, **pooling(g, a, "count_include_pad"))


@layer
def concat(g: Builder, x: Quantized) -> str:
    parts = [x, *(partner(g, x) for _ in range(g.number(0, 2)))]
    require(all(g.shape(part) == g.shape(x) for part in parts))
    require(not g.dynamic_batch or all(part.codes not in g.constants for part in parts))
    return g.node("Concat", *map(g.dequantize, parts), axis=g.axis(len(g.shape(x))))


@layer
def move(g: Builder, x: Quantized) -> str:
    return g.pick(*MOVES)(g, g.dequantize(x), np.float32)


@layer
def requantize(g: Builder, x: Quantized) -> str:
    return g.dequantize(x)


# Layers on codes.


@layer
def move_codes(g: Builder, x: Quantized) -> Quantized:
    require(x.axis is None)
    if g.dtype(x) in BYTES and len(g.shape(x)) > 2 and g.chance(0.3):
        return x._replace(codes=g.node("MaxPool", x.codes, **pooling(g, x)))
    return x._replace(codes=g.pick(*MOVES)(g, x.codes, g.dtype(x)))


@layer
def qlinear_conv(g: Builder, x: Quantized) -> Quantized:
    shape, channels, attributes = convolution(g, x)
    w = g.tensor(shape, g.pick(*BYTES), g.pick(None, 0))
    added = g.pick("", g.constant(g.codes(channels, g.pick(np.int16, np.int32)), np.int32))
    operands = *operator_operand(g, x), *w.operands
    return requantizing(g, "QLinearConv", operands, [added], **attributes)


@layer
def qlinear_matmul(g: Builder, x: Quantized) -> Quantized:
    shape = factor_shape(g, x)
    w = g.tensor(shape, g.pick(*BYTES), g.pick(None, -1) if len(shape) == 2 else None)
    return requantizing(g, "QLinearMatMul", (*by_rows(g, x), *w.operands))


def by_rows(g: Builder, x: Quantized) -> tuple[str, str, str]:
    rank = len(g.shape(x))
    return operator_operand(g, x._replace(axis=None) if rank == 2 and x.axis in (0, -2) else x)


@layer
def qgemm(g: Builder, x: Quantized) -> Quantized | str:
    shape, axis, result, attributes = general_product(g, x)
    w = g.tensor(shape, g.pick(*BYTES), g.pick(None, axis))
    added = g.pick("", g.constant(g.codes(result, np.int16), np.int32))
    operands = *operator_operand(g, x), *w.operands, added
    if g.chance(0.3):
        return g.node("QGemm", *operands, domain=MICROSOFT, **attributes)
    return requantizing(g, "QGemm", operands, (), g.dtype(x), MICROSOFT, **attributes)


def _qlinear_binary(g: Builder, x: Quantized, op: str) -> Quantized:
    a, b = [x, partner(g, x, g.dtype(x))][:: g.pick(1, -1)]
    operands = *operator_operand(g, a), *operator_operand(g, b)
    return requantizing(g, op, operands, (), g.dtype(x), MICROSOFT)


@layer
def qlinear_add(g: Builder, x: Quantized) -> Quantized:
    return _qlinear_binary(g, x, "QLinearAdd")


@layer
def qlinear_mul(g: Builder, x: Quantized) -> Quantized:
    return _qlinear_binary(g, x, "QLinearMul")


@layer
def qlinear_concat(g: Builder, x: Quantized) -> Quantized:
    other, axis = partner(g, x, g.dtype(x)), g.axis(len(g.shape(x)))
    require(g.shape(other) == g.shape(x) and other.codes not in g.constants)
    parts = *operator_operand(g, x), *operator_operand(g, other)
    return requantizing(g, "QLinearConcat", (), parts, g.dtype(x), MICROSOFT, axis=axis)


@layer
def qlinear_average_pool(g: Builder, x: Quantized) -> Quantized:
    attributes = pooling(g, x, "count_include_pad")
    attributes.pop("dilations", None)
    require(not {"ceil_mode", "count_include_pad"} <= attributes.keys())
    operands = operator_operand(g, x)
    return requantizing(g, "QLinearAveragePool", operands, (), g.dtype(x), MICROSOFT, **attributes)


@layer
def qlinear_global_average_pool(g: Builder, x: Quantized) -> Quantized:
    require(len(g.shape(x)) > 2)
    op, layout = "QLinearGlobalAveragePool", g.some(channels_last=1)
    return requantizing(g, op, operator_operand(g, x), (), g.dtype(x), MICROSOFT, **layout)


@layer
def conv_integer(g: Builder, x: Quantized) -> str:
    shape, _, attributes = convolution(g, x)
    w = g.tensor(shape, g.pick(*BYTES), g.pick(None, 0))
    zero_points = g.pick("", operator_operand(g, x)[2]), g.pick("", w.zero_point, w.zero_point)
    return g.node("ConvInteger", x.codes, w.codes, *zero_points, **attributes)


@layer
def matmul_integer(g: Builder, x: Quantized) -> str:
    shape = factor_shape(g, x)
    w = g.tensor(shape, g.pick(*BYTES), g.pick(None, -1) if len(shape) == 2 else None)
    zero_points = g.pick("", by_rows(g, x)[2]), g.pick("", w.zero_point, w.zero_point)
    return g.node("MatMulInteger", x.codes, w.codes, *zero_points)


# Whole graphs.


def residual(g: Builder, x: Quantized) -> str:
    """`x` plus a convolution of it that keeps the shape."""
    require(len(shape := g.shape(x)) > 2)
    b, w = weight(g, (shape[1], shape[1], *g.numbers(1, 3, len(shape) - 2)), 0)
    y = g.node("Conv", g.dequantize(x), b, bias(g, shape[1:2], x, w), auto_pad="SAME_UPPER")
    return g.node(
        "Add",
        g.dequantize(g.quantize(y)) if g.suits_tflite or g.chance(0.8) else y,
        g.dequantize(x),
    )


def first_activation(g: Builder) -> Quantized:
    rank = 2 if g.suits_tflite else g.pick(0, 1, 1, 2, 2, 2, 3, 3)
    shape = (g.batch, g.pick(1, 2, 3, 4, 6), *g.numbers(1, (0, 9, 6, 3)[rank], rank))
    require(math.prod(shape) <= MOST_ELEMENTS)
    return g.activation(shape, axis=g.channel_axis(shape))


def finish(g: Builder, x: Quantized, y: Quantized | str, may_stay_float: bool) -> Quantized | str:
    """Follow a layer's float result with a clamp, a move and a quantize, each at times."""
    if isinstance(y, Quantized) or g.values[y].dtype.kind != "f":
        return y
    y = clamp(g, y) if g.chance(0.3) else y
    y = y if g.suits_tflite else moved(g, y)
    if may_stay_float and g.chance(0.25):
        return y
    return g.quantize(y, x if x.axis is None and g.chance(0.15) else None)


def name_of(y: Quantized | str) -> str:
    return y.codes if isinstance(y, Quantized) else y


def random_graph(
    seed: int, is_strict: bool = False, suits_tflite: bool = False
) -> tuple[ModelProto, dict[str, Array]]:
    """A model of a few layers, with branches and several outputs, and its inputs by name.

    Exporters give per-tensor parameters the shape [1]. If it `is_strict`, they are scalars, which
    is all that some ops' specifications allow. If it `suits_tflite`, it keeps to int8, and mostly
    to the layers that such a file holds.
    """
    g = Builder(seed)
    g.scalar_shapes = ((),) if is_strict else g.scalar_shapes
    g.run_time, kinds = g.chance(0.1), [*LAYERS.values()]
    if suits_tflite:
        g.suits_tflite, g.plain, g.run_time, g.dynamic_batch = True, True, False, False
        kinds = [matmul, add, mul, max_pool, concat, requantize, activation, function]

    def start() -> Quantized:
        x = first_activation(g)
        if g.chance(0.5):
            return x
        g.inputs.pop(x.codes)
        halves = g.rng.choice((0, 0.5, g.rng.random()), g.shape(x))
        unit = np.abs(g.values[x.scale]).flat[0]
        reals = Reference().DequantizeLinear(*values(g, x), 1 if x.axis is None else x.axis)
        return g.quantize(g.input(reals + halves * unit, batched=True), x)

    def extend() -> None:
        x = g.activations[-1] if g.chance(0.8) else g.pick(*g.activations)
        y = g.pick(residual, residual, conv, conv, *kinds)(g, x)
        if isinstance(y, str) and not suits_tflite and g.chance(0.1):
            g.outputs.append(y)
        z = finish(g, x, y, may_stay_float=not suits_tflite)
        if isinstance(z, Quantized):
            g.activations.append(z)
            if isinstance(y, str) and g.chance(0.1):
                g.activations.append(g.quantize(y, g.pick(None, z) if z.axis is None else None))
        if not isinstance(z, Quantized) or g.chance(0.15):
            g.outputs.append(name_of(z))

    g.activations.append(g.attempt(start))
    for _ in range(g.number(1, 5)):
        g.attempt(extend)
    used = {name for node in g.nodes for name in node.input}
    for x in g.activations:
        if x.codes not in used and g.chance(0.95 if g.outputs else 1):
            g.outputs.append(g.dequantize(x) if g.chance(0.5) else x.codes)
    return g.model(), g.inputs
