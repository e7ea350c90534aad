"""Products of float activations and 8-bit weights, which quantize each sample on its own grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.tensors import dtype_of, rank_of, shape_of
from ...errors import Error
from ...numerics.arrays import Array, along
from .layer import NCHW, Layer, Order, int64s


class _Samples(NamedTuple):
    codes: SSAValue
    scale: SSAValue
    zero_point: SSAValue | None


def is_dynamic_range(layer: Layer) -> bool:
    return layer.input(0).dtype == np.float32 and layer.input(1).dtype.kind in "iu"


def _f32(value: float) -> Array:
    return np.array(value, np.float32)


def _rounded(layer: Layer, x: SSAValue) -> SSAValue:
    """As LiteRT's vector code on x86: add a half away from zero, and truncate."""
    half = layer.emit("Mul", layer.emit("Sign", x), np.array(0.5, dtype_of(x)))
    return layer.cast(layer.emit("Add", x, half), np.int32)


def _codes(layer: Layer, whole: SSAValue, lowest: int) -> SSAValue:
    bounds = np.array(lowest, np.int32), np.array(127, np.int32)
    return layer.cast(layer.emit("Clip", whole, *bounds), np.int8)


def _symmetric(layer: Layer, x: SSAValue, axes: Array) -> _Samples:
    emit, steps = layer.emit, _f32(127)
    peak = emit("ReduceMax", emit("Abs", x), axes)
    peak = emit("Where", emit("Equal", peak, _f32(0)), steps, peak)
    codes = _codes(layer, _rounded(layer, emit("Mul", x, emit("Div", steps, peak))), -127)
    return _Samples(codes, emit("Div", peak, steps), None)


def _asymmetric(layer: Layer, x: SSAValue, axes: Array) -> _Samples:
    emit = layer.emit
    low = emit("Min", emit("ReduceMin", x, axes), _f32(0))
    span = emit("Sub", emit("Max", emit("ReduceMax", x, axes), _f32(0)), low)
    span = emit("Where", emit("Equal", span, _f32(0)), _f32(255), span)
    low, span = layer.cast(low, np.float64), layer.cast(span, np.float64)
    step = emit("Div", span, np.array(255.0))
    zero_point = _rounded(layer, emit("Sub", np.array(-128.0), emit("Div", low, step)))
    scale = layer.cast(step, np.float32)
    steps = _rounded(layer, emit("Mul", x, emit("Div", _f32(1), scale)))
    codes = _codes(layer, emit("Add", steps, zero_point), -128)
    return _Samples(codes, scale, zero_point)


def _weight_scale(layer: Layer, channel_axis: int) -> Array:
    weights = layer.input(1)
    if weights.dtype != np.int8 or not weights.grid or weights.grid.zero_point.any():
        raise Error("with a float input, integer weights must be int8 with no zero point")
    if weights.grid.scale.ndim and weights.grid.axis != channel_axis:
        raise Error("the weights' scales do not run along the output channels")
    return weights.grid.scale


def _sums(
    layer: Layer,
    x: _Samples,
    product: Callable[[SSAValue | Array], SSAValue],
    ones: Callable[[], SSAValue | Array],
) -> SSAValue:
    """In float32. A zero point for each sample is taken off through the product of `ones`."""
    total = product(x.codes)
    if x.zero_point:
        offset = layer.emit("Mul", x.zero_point, product(ones()))
        total = layer.emit("Sub", total, offset)
    return layer.cast(total, np.float32)


def conv(layer: Layer, weight_order: Order, **attributes: Any) -> SSAValue:
    """Before the activation. LiteRT's choice of kernel decides the grid and the order of steps."""
    emit, x, w = layer.emit, layer.codes(0, NCHW), layer.codes(1, weight_order)
    w_scale = along(_weight_scale(layer, weight_order[0]).ravel(), 1, 4)
    is_plain = layer.kind == "CONV_2D" and attributes["group"] == 1
    is_symmetric = is_plain and (w_scale == w_scale.flat[0]).all()
    samples = (_symmetric if is_symmetric else _asymmetric)(layer, x, int64s([1, 2, 3]))

    def ones() -> SSAValue:
        shape = shape_of(x)[1:]
        return emit(
            "Expand",
            np.ones((), np.int8),
            emit("Shape", x) if None in shape else int64s([1, *shape]),
        )

    total = _sums(layer, samples, lambda x: emit("ConvInteger", x, w, **attributes), ones)
    if is_symmetric or layer.kind != "CONV_2D":
        y = emit("Mul", total, emit("Mul", samples.scale, w_scale))
    else:
        y = emit("Mul", emit("Mul", total, w_scale), samples.scale)
    if not layer.has(2):
        return y
    return emit("Add", y, emit("Reshape", layer.codes(2), int64s([-1, 1, 1])))


def matmul(layer: Layer, x: SSAValue, weight_order: Order, is_asymmetric: bool) -> SSAValue:
    """Each row of `x` is a sample. In `weight_order`, each column is an output channel."""
    emit, w = layer.emit, layer.codes(1, weight_order)
    w_scale = _weight_scale(layer, weight_order[-1] if weight_order else rank_of(w) - 1)
    samples = (_asymmetric if is_asymmetric else _symmetric)(layer, x, int64s([-1]))

    def ones() -> Array:
        return np.ones((1, shape_of(w)[-2] or 0), np.int8)

    total = _sums(layer, samples, lambda x: emit("MatMulInteger", x, w), ones)
    y = emit("Mul", total, emit("Mul", samples.scale, w_scale))
    return emit("Add", y, layer.codes(2)) if layer.has(2) else y
