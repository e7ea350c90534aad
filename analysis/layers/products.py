"""A layer whose real value is its exact integer sums times a gain, plus a bias.

Everything is read from the layer's own ops. No pass, and no multiplier of one, has a part in it.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.mapping import check_unchanged
from ...dialects.onnx import elementwise, layers, microsoft, quantized
from ...dialects.onnx.constant import ConstantOp, constant_value
from ...dialects.shared import Convolution
from ...dialects.tensors import FLOATS, dtype_of, rank_of
from ...dialects.traits import Product
from ...interpreter.kernels.fused import read
from ...numerics.accumulators import centred
from ...numerics.arrays import Array, along, is_integer, slabs, with_rank
from ...numerics.quantization import Quantization, grid
from .sums import Sums

LEAST_WEIGHTS = 256
"""A layer with fewer is as fast in float64."""
TILE = 2**16
"""Elements. So many stay in the cache between the steps of a formula."""
BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_SCALES = (2.0**-50, 2.0**20)
"""Within these, underflow and overflow play no part."""


class _OtherForm(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _OtherForm


@dataclass(frozen=True)
class _Form:
    """`quantize(clip(alpha * product(x, w) + bias, low, high))`. Parameters broadcast."""

    product: Op
    x: SSAValue
    x_quant: Quantization
    w: Array
    w_quant: Quantization
    quant: Quantization | None
    bias: Array
    has_float_bias: bool = False
    alpha: float = 1
    low: float = -math.inf
    high: float = math.inf


class Rounded(NamedTuple):
    layer: "ProductLayer"
    sums: Array
    codes: Array


class ProductLayer:
    """Vectors have an element for each output channel, and count steps of the result."""

    def __init__(self, form: _Form) -> None:
        op, quant, w, w_quant = form.product, form.quant, form.w, form.w_quant
        if quant is None or not (quant.is_per_tensor and form.x_quant.is_per_tensor):
            raise _OtherForm
        _require(quant.dtype in BYTES and dtype_of(form.x) in BYTES and rank_of(form.x) > 1)
        _require(is_integer(w.dtype) and w.itemsize == 1 and w.size >= LEAST_WEIGHTS)
        is_conv = isinstance(op, Convolution)
        _require(not op.window.transposed if isinstance(op, Convolution) else w.ndim == 2)
        if isinstance(op, layers.GeneralProduct):
            _require(not op.transA)
            if op.transB:
                w, w_quant = w.T, w_quant.map(lambda p: with_rank(p, 2).T)
        self.x, self.quant, self.has_float_bias = form.x, quant.map(np.squeeze), form.has_float_bias
        self.product, self.axis = op, 1 if is_conv else -1
        w_axis = 0 if is_conv else 1
        channels = w.shape[w_axis]
        self.terms = w.size // channels
        _require(self.terms * 255**2 < 2**31)

        def by_channel(values: Array, axis: int, rank: int) -> Array:
            _require(values.ndim <= rank and values.size in (1, channels))
            _require(with_rank(values, rank).shape[axis] == values.size)
            return np.broadcast_to(values.ravel(), channels)

        scales = form.x_quant.real_scale.ravel(), by_channel(w_quant.real_scale, w_axis, w.ndim)
        step = self.quant.real_scale
        _require(all(((x > _SCALES[0]) & (x < _SCALES[1])).all() for x in (*scales, step)))
        self.gain = scales[0] * scales[1] * form.alpha / step
        self.bias = by_channel(form.bias, self.axis, rank_of(form.x)) / step
        _require(np.isfinite([self.gain, self.bias]).all() and form.low <= form.high)
        self.clamp = form.low / step, form.high / step
        w_zero_point = by_channel(w_quant.zero_point, w_axis, w.ndim)
        self._x_zero_point, self._sums = form.x_quant.zero_point, Sums(op, form.x, w, w_zero_point)
        rows = np.moveaxis(w, w_axis, 0).reshape(channels, -1)
        pieces = slabs(0, rows, w_zero_point[:, None])
        self._reach = np.concatenate([np.abs(centred(*x)).sum(1, np.int64) for x in pieces])
        # Summed in float64, in any order, the real value would be within this of ours.
        self.margin = float(self.sizes().max()) * (self.terms + 16) * 2.0**-52

    def sizes(self, x: Array | None = None) -> Array:
        """The most that a result can be with every term made positive, for this `x` or any."""
        zero_point = int(self._x_zero_point.item())
        largest = 255 if x is None else max(int(x.max()) - zero_point, zero_point - int(x.min()))
        return self._reach * np.abs(self.gain) * largest + np.abs(self.bias)

    def rounded(self, x: Array) -> Rounded | None:
        """`None` if a value is so near a tie that float64's own roundings would decide it."""
        if not x.size:
            return None
        sums = self._sums(x, self._x_zero_point)
        rows = np.ascontiguousarray(np.moveaxis(sums, self.axis, -1))
        flat, codes = rows.reshape(-1), np.empty(rows.size, np.uint8)
        zero_point, channels = int(self.quant.zero_point), len(self.gain)
        limits = np.clip(self.clamp, *np.subtract(self.quant.code_range, zero_point))
        repeats = max(min(TILE, rows.size) // channels, 1)
        gain, bias = (np.tile(vector, repeats) for vector in (self.gain, self.bias))
        for start in range(0, flat.size, len(gain)):
            steps = flat[start : start + len(gain)].astype(np.float64)
            steps *= gain[: len(steps)]
            steps += bias[: len(steps)]
            nearest = np.rint(steps.clip(*limits, out=steps))
            steps -= nearest
            if max(steps.max(), -steps.min()) >= 0.5 - self.margin:
                return None
            codes[start : start + len(steps)] = nearest.astype(np.int32)
        codes += zero_point % 256
        codes = np.moveaxis(codes.view(self.quant.dtype).reshape(rows.shape), -1, self.axis)
        return Rounded(self, sums, codes)


def product_layer(
    ops: Sequence[Op], inputs: Container[SSAValue], output: SSAValue
) -> ProductLayer | None:
    """The layer that these ops make, if it has that form."""
    products = [op for op in ops if op.has_trait(Product)]
    if len(products) != 1:
        return None
    try:
        form = _fused(products[0]) if products[0].result is output else _unfused(output)
        computed = (op for op in ops if not isinstance(op, ConstantOp))
        floats = {dtype_of(op.result) for op in computed if FLOATS.accepts(dtype_of(op.result))}
        _require(form.product is products[0] and form.x in inputs)
        _require(floats <= {np.dtype(np.float32)})
        _require(all(x is form.x or x not in inputs for op in ops for x in op.operands))
        with np.errstate(all="ignore"):
            return ProductLayer(form)
    except _OtherForm:
        return None


def _constants(values: Sequence[SSAValue | None]) -> list[Any]:
    _require(all(isinstance(value.owner, ConstantOp) for value in values if value))
    arrays = list(map(constant_value, values))
    check_unchanged(array for array in arrays if array is not None)
    return arrays


def _grid_of(op: object, kinds: Any) -> tuple[SSAValue, Quantization]:
    """The first operand of a quantize or dequantize, and its constant grid."""
    if not isinstance(op, quantized.LinearMap | torch.LinearMap) or not isinstance(op, kinds):
        raise _OtherForm
    _require(not getattr(op, "block_size", 0))
    return op.operands[0], op.quantization(None, *_constants(op.inputs[1:]))


def _dequantized(value: SSAValue) -> tuple[SSAValue, Quantization]:
    return _grid_of(value.owner, (quantized.DequantizeLinearOp, torch.DequantizeOp))


def _real_bias(value: SSAValue | None) -> tuple[Array, bool]:
    """Also whether it is stored as floats."""
    if value is None:
        return np.zeros(()), False
    codes, quant = (value, None) if isinstance(value.owner, ConstantOp) else _dequantized(value)
    return read(_constants([codes])[0], quant), quant is None


def _unfused(output: SSAValue) -> _Form:
    value, quant = _grid_of(output.owner, (quantized.QuantizeLinearOp, torch.QuantizeOp))
    low, high, addend = -math.inf, math.inf, None
    if isinstance(op := value.owner, elementwise.ReluOp):
        value, low = op.operands[0], 0.0
    elif isinstance(op, elementwise.ClipOp):
        given = zip(_constants(op.inputs[1:]), (low, high), strict=True)
        value, (low, high) = op.x, (end if x is None else float(x.item()) for x, end in given)
    if isinstance(op := value.owner, elementwise.AddOp):
        is_first = isinstance(op.operands[0].owner, layers.MatMulOp)
        value, addend = op.operands if is_first else reversed(op.operands)
        _require(isinstance(value.owner, layers.MatMulOp))
    if not isinstance(op := value.owner, layers.ConvOp | layers.MatMulOp | layers.GemmOp):
        raise _OtherForm
    (x, x_quant), (w, w_quant) = map(_dequantized, op.operands[:2])
    bias, is_float = _real_bias(addend if isinstance(op, layers.MatMulOp) else op.inputs[2])
    form = _Form(op, x, x_quant, _constants([w])[0], w_quant, quant, bias, is_float, 1, low, high)
    if isinstance(op, layers.GemmOp):
        return replace(form, alpha=op.alpha, bias=bias * op.beta)
    return replace(form, bias=along(bias, 1, rank_of(x))) if isinstance(op, layers.ConvOp) else form


def _fused(op: Op) -> _Form:
    x, given = op.operands[0], _constants(op.inputs[1:])
    if isinstance(op, torch.Weighted):
        bias = np.zeros(()) if given[1] is None else read(given[1], op.bias_quant)
        is_float = bool(op.bias and not op.bias_quant)
        form = _Form(op, x, op.x_quant, given[0], op.w_quant, op.y_quant, bias, is_float)
        return replace(form, alpha=getattr(op, "alpha", 1), low=op.min, high=op.max)
    alpha, w_axis, codes = 1, 1, None
    if isinstance(op, quantized.QLinearConvOp):
        w_axis, (y_scale, y_zero, codes) = 0, given[5:]
    elif isinstance(op, microsoft.QGemmOp):
        alpha, w_axis, (codes, y_scale, y_zero) = op.alpha, int(not op.transB), given[5:]
    else:
        _require(isinstance(op, quantized.QLinearMatMulOp))
        y_scale, y_zero = given[5:]
    x_scale, x_zero, w, w_scale, w_zero = given[:5]
    if y_scale is None or not x_scale.size == x_zero.size == y_scale.size == 1:
        raise _OtherForm
    _require(w.ndim > 1 and max(w_scale.ndim, w_zero.ndim) < 2)
    bias = np.zeros(())
    if codes is not None:
        bias = codes * (x_scale.astype(np.float64).ravel() * w_scale.ravel()) * alpha
        bias = along(bias, 1, w.ndim) if isinstance(op, Convolution) else bias
    w_quant = Quantization(w_scale, w_zero).map(lambda p: along(p, w_axis, w.ndim))
    return _Form(
        op, x, grid(x_scale, x_zero), w, w_quant, grid(y_scale, y_zero), bias, False, alpha
    )
