"""One layer of each quantized op. Each function builds it, and gives the model's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....numerics.arrays import integer_range
from .builder import Quantized
from .case_builder import CaseBuilder
from .graphs import MICROSOFT

IMAGE = (1, 4, 5, 6)


def _filters(g: CaseBuilder, kernel: Sequence[int], outputs: int, group: int) -> Quantized:
    return g.weight((outputs, IMAGE[1] // group, *kernel), 0, 1)


def _image(g: CaseBuilder, kernel: Sequence[int]) -> Quantized:
    return g.source(*(*IMAGE, 3)[: 2 + len(kernel)])


# Between dequantizes and a quantize.


def conv(g: CaseBuilder, kernel: Sequence[int] = (3, 3), outputs: int = 4, **window: Any) -> str:
    x, w = _image(g, kernel), _filters(g, kernel, outputs, window.get("group", 1))
    operands = g.dequantize(x), g.dequantize(w), g.bias(outputs, x, w)
    return g.finish(g.node("Conv", *operands, kernel_shape=kernel, **window))


def conv_transpose(g: CaseBuilder, kernel: Sequence[int] = (3, 3), **window: Any) -> str:
    x, w = _image(g, kernel), g.weight((IMAGE[1], 4 // window.get("group", 1), *kernel), 1, 0)
    operands = g.dequantize(x), g.dequantize(w), g.bias(4, x, w)
    return g.finish(g.node("ConvTranspose", *operands, kernel_shape=kernel, **window))


def matmul(g: CaseBuilder, rows: Sequence[int] = (5,), depth: int = 8, columns: int = 8) -> str:
    x, w = g.real(*rows, depth), g.weight((depth, columns), 1, 0)
    return g.finish(g.node("MatMul", x, g.dequantize(w)))


def gemm(g: CaseBuilder, **options: Any) -> str:
    x = g.source(*((8, 5) if options.get("transA") else (5, 8)))
    w = g.weight((8, 8), *((0, 1) if options.get("transB") else (1, 0)))
    return g.finish(g.node("Gemm", g.dequantize(x), g.dequantize(w), g.bias(8, x, w), **options))


def binary(
    g: CaseBuilder, op: str, other: Sequence[int] = IMAGE, ratio: float = 1, **rest: Any
) -> str:
    a = g.real(*IMAGE)
    b = g.source(*other, like=g.spanning(7 * ratio * g.scheme.input_scale))
    return g.finish(g.node(op, a, g.dequantize(b), **rest))


def unary(g: CaseBuilder, op: str, *integers: Sequence[int], **attributes: Any) -> str:
    operands = [g.integers(*values) for values in integers]
    return g.finish(g.node(op, g.real(*IMAGE), *operands, **attributes))


def bounded(g: CaseBuilder, op: str, least: int, is_fitted: bool = False, **attributes: Any) -> str:
    """A function into [`least`, 1]. Its usual grid has a power of two for a scale."""
    y, (low, high) = g.node(op, g.real(*IMAGE), **attributes), integer_range(g.scheme.codes)
    is_centred = least < 0 or low < -128
    scale = (2 if is_centred else 1) / (high - low + 1) * g.scheme.result_scale
    grid = g.fixed_grid(scale, (low + high + 1) // 2 if is_centred else low)
    return g.finish(y, None if is_fitted else grid)


def on_one_grid(g: CaseBuilder, op: str, *integers: Sequence[int], **attributes: Any) -> str:
    """The result keeps the input's grid, unless the scheme scales it."""
    x, operands = g.source(*IMAGE), [g.integers(*values) for values in integers]
    y = g.node(op, g.dequantize(x), *operands, **attributes)
    return g.finish(y, x if g.scheme.result_scale == 1 else None)


def resize(g: CaseBuilder, mode: str, **attributes: Any) -> str:
    x, scales = g.source(*IMAGE), g.constant([1, 1, 2, 2])
    y = g.node("Resize", g.dequantize(x), "", scales, mode=mode, **attributes)
    return g.finish(y, x if g.scheme.result_scale == 1 else None)


def where(g: CaseBuilder) -> str:
    condition = g.constant(g.floats(*IMAGE) > 0, np.bool_)
    return g.finish(g.node("Where", condition, g.real(*IMAGE), g.real(*IMAGE)))


def layer_norm(g: CaseBuilder) -> str:
    gain, shift = (g.constant(g.floats(IMAGE[-1])) for _ in range(2))
    return g.finish(g.node("LayerNormalization", g.real(*IMAGE), gain, shift))


# The conversions themselves.


def _grid_along(g: CaseBuilder, shape: Sequence[int], axis: int | None, block: int) -> list[str]:
    """A scale and a zero point. The scales are powers of two, so that ties are exact."""
    size = [] if axis is None else [shape[axis]]
    if block and axis is not None:
        size = list(shape)
        size[axis] = -(-shape[axis] // block)
    low, high = integer_range(g.scheme.codes)
    zero_points = (low + high + 1) // 2 + g.rng.choice((-3, 1, 2) if size else (3,), size)
    scales = g.scheme.input_scale * 2.0 ** g.rng.integers(-4, 0, size)
    return [g.constant(scales), g.constant(zero_points, g.scheme.codes)]


def quantize(g: CaseBuilder, steps: Sequence[float] = (), **layout: Any) -> str:
    grid = _grid_along(g, (6, 6), layout.get("axis"), layout.get("block_size", 0))
    low, high = integer_range(g.scheme.codes)
    given = np.resize(steps, (6, 6)) if steps else g.floats(6, 6, size=0.6 * (high - low))
    y = g.node("QuantizeLinear", g.input(given * g.values[grid[0]].max()), *grid, **layout)
    return y if high - low >= 255 else g.node("DequantizeLinear", y, *grid, **layout)


def dequantize(g: CaseBuilder, **layout: Any) -> str:
    grid = _grid_along(g, (6, 6), layout.get("axis"), layout.get("block_size", 0))
    codes = g.rng.integers(*integer_range(g.scheme.codes), (6, 6), endpoint=True)
    return g.node("DequantizeLinear", g.input(codes, g.scheme.codes), *grid, **layout)


def dynamic_quantize(g: CaseBuilder, low: float = -3, high: float = 5) -> str:
    x = g.input(g.rng.uniform(low, high, (6, 6)) * g.scheme.input_scale)
    codes, *parameters = g.results(3, "DynamicQuantizeLinear", x)
    g.outputs += parameters
    return codes


# Ops on codes.


def _requantizing(
    g: CaseBuilder,
    op: str,
    before: Sequence[str],
    after: Sequence[str],
    real: str,
    **attributes: Any,
) -> str:
    """The result's grid stands between `before` and `after`, and suits the value `real`."""
    y = g.suiting(g.values[real])
    codes = g.node(op, *before, y.scale, y.zero_point, *after, **attributes)
    return g.ending(y._replace(codes=codes))


def _in_floats(g: CaseBuilder, op: str, *operands: Quantized, **attributes: Any) -> str:
    """The value of a float op, which does not stay in the graph."""
    count = len(g.nodes)
    y = g.node(op, *map(g.dequantize, operands), **attributes)
    del g.nodes[count:]
    return y


def qlinear_conv(
    g: CaseBuilder, kernel: Sequence[int] = (3, 3), outputs: int = 4, **window: Any
) -> str:
    x, w = _image(g, kernel), _filters(g, kernel, outputs, window.get("group", 1))
    real, window["kernel_shape"] = _in_floats(g, "Conv", x, w, **window), kernel
    operands = *x.operands, *w.operands
    return _requantizing(g, "QLinearConv", operands, [g.bias_codes(outputs)], real, **window)


def qlinear_matmul(
    g: CaseBuilder, rows: Sequence[int] = (5,), depth: int = 8, columns: int = 8
) -> str:
    x, w = g.source(*rows, depth), g.weight((depth, columns), 1, 0)
    operands = *x.operands, *w.operands
    return _requantizing(g, "QLinearMatMul", operands, (), _in_floats(g, "MatMul", x, w))


def qgemm(g: CaseBuilder, **options: Any) -> str:
    x, w = g.source(5, 8), g.weight((8, 8), *((0, 1) if options.get("transB") else (1, 0)))
    operands, real = (
        (*x.operands, *w.operands, g.bias_codes(8)),
        _in_floats(g, "Gemm", x, w, **options),
    )
    return _requantizing(g, "QGemm", operands, (), real, domain=MICROSOFT, **options)


def conv_integer(
    g: CaseBuilder, kernel: Sequence[int] = (3, 3), outputs: int = 4, **window: Any
) -> str:
    x, w = _image(g, kernel), _filters(g, kernel, outputs, window.get("group", 1))
    operands = x.codes, w.codes, x.zero_point, w.zero_point
    return g.node("ConvInteger", *operands, kernel_shape=kernel, **window)


def matmul_integer(
    g: CaseBuilder, rows: Sequence[int] = (5,), depth: int = 8, columns: int = 8
) -> str:
    x, w = g.source(*rows, depth), g.weight((depth, columns), 1, 0)
    return g.node("MatMulInteger", x.codes, w.codes, x.zero_point, w.zero_point)


def qlinear(g: CaseBuilder, op: str, count: int = 1, **attributes: Any) -> str:
    """onnxruntime's form of an op with `count` operands."""
    parts = [g.source(*IMAGE) for _ in range(count)]
    real, operands = _in_floats(g, op, *parts, **attributes), [n for x in parts for n in x.operands]
    before, after = ([], operands) if op == "Concat" else (operands, [])
    attributes |= {"opset": 13} if op == "Softmax" else {}
    return _requantizing(g, f"QLinear{op}", before, after, real, domain=MICROSOFT, **attributes)


def matmul_n_bits(
    g: CaseBuilder, bits: int = 4, depth: int = 64, has_zero_points: bool = False
) -> str:
    blocks, x = -(-depth // 32), g.input(g.floats(3, depth))
    packed = g.constant(g.rng.integers(0, 256, (8, blocks, 4 * bits)), np.uint8)
    operands = [x, packed, g.constant(g.rng.uniform(0.01, 0.1, (8, blocks)))]
    if has_zero_points:
        operands.append(g.constant(g.rng.integers(0, 256, (8, -(-blocks * bits // 8))), np.uint8))
    sizes = {"K": depth, "N": 8, "bits": bits, "block_size": 32}
    return g.node("MatMulNBits", *operands, domain=MICROSOFT, **sizes)
