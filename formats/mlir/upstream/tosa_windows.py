"""TOSA 1.0's products, pools and resize."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Attribute

from ....dialects.tensors import dtype_of
from ....errors import Error
from ....numerics.arrays import is_float, is_narrow_float
from .builder import MlirBuilder, Value, sizes_of
from .floats import widened
from .foreign import Foreign, held_as, reads, width_of
from .linalg import window_accesses
from .loops import Field, Loops, counters
from .tosa import apply_scale, centred, extreme, lowest, reversed_along, saturated


def _as_type(b: MlirBuilder, sums: Value, type: Attribute) -> Value:
    width = width_of(type)
    return b.wrap(sums, width, held_as(type)) if width else b.cast(sums, held_as(type))


def _padded(b: MlirBuilder, x: Value, pads: Sequence[int], fill: float = 0) -> Value:
    return b.pad(x, [0, *pads[::2], 0], [0, *pads[1::2], 0], fill)


def _windows(
    b: MlirBuilder,
    x: Value,
    kernel: Sequence[int],
    layouts: tuple[str, str, str],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> tuple[Loops, Field, list[int], Field]:
    """The loops, the padded image, the result's loops, and the kernel's access without a value."""
    image, taps, result = layouts
    accesses = window_accesses(image, taps, result, strides, dilations)
    sizes = dict(zip(image, sizes_of(x), strict=True))
    for letter, size in zip(taps, kernel, strict=True):
        name = letter.upper() if letter in image[1:-1] else letter
        if sizes.setdefault(name, size) != size:
            raise Error(f"the weights have {size} channels, and the input has {sizes[name]}")
    for letter, stride, dilation in zip(image[1:-1], strides, dilations, strict=True):
        sizes[letter] = (sizes[letter] - 1 - (sizes[letter.upper()] - 1) * dilation) // stride + 1
    letters = dict.fromkeys([*result, *(c.upper() if c in image[1:-1] else c for c in taps)])
    loops = Loops(b, [sizes[letter] for letter in letters])
    return loops, Field(x, accesses[0]), list(range(len(result))), Field(x, accesses[1])


def _spread_out(b: MlirBuilder, x: Value, strides: Sequence[int]) -> Value:
    """With zeros between its pixels."""
    n, h, w, c = sizes_of(x)
    gaps = [0, 0, strides[0] - 1, 0, strides[1] - 1, 0]
    x = b.pad(b.reshape(x, (n, h, 1, w, 1, c)), [0] * 6, gaps)
    x = b.reshape(x, (n, h * strides[0], w * strides[1], c))
    return _padded(b, x, [0, -gaps[2], 0, -gaps[4]])


_LAYOUTS = {
    "tosa.conv2d": ("nhwc", "fhwc", "nhwf"),
    "tosa.transpose_conv2d": ("nhwc", "fhwc", "nhwf"),
    "tosa.conv3d": ("ndhwc", "fdhwc", "ndhwf"),
    "tosa.depthwise_conv2d": ("nhwc", "hwcm", "nhwcm"),
}


@reads("tosa", "conv2d conv3d depthwise_conv2d transpose_conv2d")
def _convolution(b: MlirBuilder, op: Foreign) -> Value:
    (x, w, bias, x_zero, w_zero), accumulator = op.operands, op.get("acc_type")
    x, w = (centred(b, *pair, held_as(accumulator)) for pair in ((x, x_zero), (w, w_zero)))
    if op.name == "tosa.transpose_conv2d":
        reach = np.repeat(sizes_of(w)[1:3], 2) - 1
        x = _padded(b, _spread_out(b, x, op.get("stride")), (reach + op.get("out_pad")).tolist())
        w, steps = reversed_along(b, reversed_along(b, w, 1), 2), ([1, 1], [1, 1])
    else:
        x, steps = _padded(b, x, op.get("pad")), (op.get("stride"), op.get("dilation"))
    loops, image, kept, kernel = _windows(b, x, sizes_of(w), _LAYOUTS[op.name], *steps)
    sums = loops.full(loops.contract(image, Field(w, kernel.access), kept), kept)
    sums = b.reshape(sums, (*sizes_of(sums)[: len(sizes_of(x)) - 1], -1))
    sums = b.cast(_as_type(b, sums, accumulator), op.dtype)  # The bias is added in this type.
    return _as_type(b, b("Add", sums, b.cast(bias, op.dtype)), op.type)


@reads("tosa", "matmul")
def _matmul(b: MlirBuilder, op: Foreign) -> Value:
    x, y, x_zero, y_zero = op.operands
    x, y = centred(b, x, x_zero, op.dtype), centred(b, y, y_zero, op.dtype)
    if not is_narrow_float(op.dtype):
        return _as_type(b, b("MatMul", x, y), op.type)
    loops = Loops(b, [*sizes_of(x), sizes_of(y)[2]])
    factors = Field(x, counters(0, 1, 2)), Field(y, counters(0, 2, 3))
    return loops.contract(*factors, [0, 1, 3]).value


def _pool(b: MlirBuilder, op: Foreign, op_type: str, x: Value, fill: float = 0) -> Value:
    x, layouts = _padded(b, x, op.get("pad"), fill), ("nhwc", "hw", "nhwc")
    loops, image, kept, _ = _windows(b, x, op.get("kernel"), layouts, op.get("stride"), [1, 1])
    return loops.reduce(op_type, image, kept).value


@reads("tosa", "max_pool2d")
def _max_pool(b: MlirBuilder, op: Foreign) -> Value:
    return extreme(b, op, lambda x: _pool(b, op, "ReduceMax", x, lowest(op.dtype)))


def _counts(op: Foreign, axis: int, outputs: int) -> np.ndarray:
    """How many of each window's rows, or columns, lie in the image."""
    starts = np.arange(outputs) * op.get("stride")[axis] - op.get("pad")[2 * axis]
    size = sizes_of(op.operands[0])[1 + axis]
    return np.minimum(starts + op.get("kernel")[axis], size) - np.maximum(starts, 0)


@reads("tosa", "avg_pool2d")
def _average_pool(b: MlirBuilder, op: Foreign) -> Value:
    x, x_zero, y_zero = op.operands
    dtype = held_as(accumulator := op.get("acc_type"))
    sums = _as_type(b, _pool(b, op, "ReduceSum", centred(b, x, x_zero, dtype)), accumulator)
    counts = np.outer(*(_counts(op, axis, sizes_of(sums)[1 + axis]) for axis in (0, 1)))[..., None]
    if counts.min() < 1:
        raise Error("a window lies wholly in the padding")
    if is_float(dtype):
        sums = widened(b, sums)
        return b.cast(b("Div", sums, counts.astype(dtype_of(sums))), op.dtype)
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    multiplier, shift = b.constant(((2**30 + 1) << bits) // counts), b.constant(30 + bits)
    return saturated(b, apply_scale(b, sums, multiplier, shift), y_zero, op.dtype)


@reads("tosa", "resize")
def _resize(b: MlirBuilder, op: Foreign) -> Value:
    """One axis after the other. An integer result is scaled by both numerators."""
    x, scale, offset, border = op.operands
    x = widened(b, b.cast(x, op.dtype))
    mode = op.choice("mode", "NEAREST_NEIGHBOR BILINEAR")
    for axis in (2, 1):
        size, (numerator, denominator) = sizes_of(x)[axis], scale[2 * axis - 2 : 2 * axis]
        last = (size - 1) * numerator + border[axis - 1]
        whole, part = np.divmod(np.arange(offset[axis - 1], last + 1, denominator), numerator)
        before, after = np.clip([whole, whole + 1], 0, size - 1)
        if mode == "NEAREST_NEIGHBOR":
            x = b("Gather", x, np.where(2 * part >= numerator, after, before), axis=axis)
            continue
        shares = np.stack([numerator - part, part]).reshape(2, -1, *[1] * (3 - axis))
        shares = (shares / numerator if is_float(op.dtype) else shares).astype(dtype_of(x))
        ends = zip((before, after), shares, strict=True)
        x = b("Add", *(b("Mul", b("Gather", x, end, axis=axis), share) for end, share in ends))
    return b.cast(x, op.dtype)
