"""Reading products, pools and means as a sum of codes and what is then done to it."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...analysis.judging.linear_rules import ROUNDINGS_PER_OP
from ...analysis.layers.split import Slice
from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.onnx import layers, microsoft, quantized, reductions
from ...dialects.onnx.elementwise import CastOp, ClipOp
from ...dialects.shared import Convolution, Pooling
from ...dialects.tensors import CODES, dtype_of, shape_of
from ...interpreter import sliding
from ...numerics.arrays import Array, along, collapse, integer_range, is_integer, with_rank
from ...numerics.quantization import Quantization, grid
from ...numerics.windows import output_major
from .formulas import Accumulate, Apply, Constant, Free, Node, Spread, Unprovable
from .sums import Factor, Geometry, Mean, RunningMean, Scaled, Sum, Total, pooled
from .tracing import Inputs, Tracer, applied, constant, in_groups

_FLOAT, _WIDE = np.dtype(np.float64), np.dtype(np.int64)
_FLOAT_PRODUCTS = (layers.FloatConvolution, layers.MatMulOp, layers.GemmOp)
_OPERATORS = (quantized.QLinearConvOp, quantized.QLinearMatMulOp, microsoft.QGemmOp)
_INTEGER_PRODUCTS = (qint.Accumulating, quantized.ConvIntegerOp, quantized.MatMulIntegerOp)
_POOLS = (
    layers.AveragePoolOp,
    layers.GlobalAveragePoolOp,
    torch.AveragePoolOp,
    microsoft.QLinearPool,
    qint.Mean,
    reductions.ReduceMeanOp,
    reductions.ReduceSumOp,
)
_DEQUANTIZE, _FUSED = 2, 2 * ROUNDINGS_PER_OP
"""The roundings that the checker's rules allow these ops."""
_ALL = slice(None)
_MOST_POOLED = 2**26


class _Windows(NamedTuple):
    """The arrays have the shape of the pool's result."""

    sum: Sum
    centre: Array
    divisor: Array
    scale: Array


class SumTracer(Tracer):
    def __init__(self, piece: Slice, inputs: Inputs) -> None:
        super().__init__(piece, inputs)
        self._product, self._windows = cache(self._read_product), cache(self._read_pool)

    def traced(self, op: Op, value: SSAValue, elements: Array) -> Node:
        if isinstance(op, (*_FLOAT_PRODUCTS, *_OPERATORS, *_INTEGER_PRODUCTS, torch.Weighted)):
            return self._product_node(op, elements)
        if isinstance(op, _POOLS):
            return self._pool_node(op, elements)
        return super().traced(op, value, elements)

    def _factor(self, value: SSAValue, quant: Quantization | None = None) -> Factor:
        """Codes on the grid `quant`, or floats that were dequantized inside the layer."""
        shape, dtypes = self.shape(value), set[Any]()
        parts: dict[str, list[tuple[Array, Array]]] = {}
        for elements, node in in_groups(math.prod(shape), lambda at: self.node(value, at)):
            found = {"ids": -1, "codes": 0, "zero_point": 0, "scale": np.nan}
            if isinstance(node, Apply) and node.kind is torch.DequantizeOp:
                found |= {x: node.spreads[f"quant.{x}"].at(_ALL) for x in ("scale", "zero_point")}
                node = node.operands[0]
            elif isinstance(node, Apply) and node.kind is CastOp and node.dtype == np.int32:
                node = node.operands[0]
            if isinstance(node, Free | Constant) and CODES.accepts(node.dtype):
                found |= {"ids": node.ids} if isinstance(node, Free) else {"codes": node.at(_ALL)}
                dtypes.add(node.dtype)
            elif not isinstance(node, Constant) or node.at(_ALL).any():
                raise Unprovable("it sums values that are more than moved codes")
            for name, array in found.items():
                parts.setdefault(name, []).append((elements, np.asarray(array)))
        if len(dtypes) != 1:
            raise Unprovable("its terms are not codes of one type")
        arrays = {name: _assembled(shape, part) for name, part in parts.items()}
        if quant:
            arrays |= {"scale": collapse(quant.scale), "zero_point": quant.zero_point}
        arrays["scale"] = _without_gaps(arrays["scale"])
        return Factor(shape, integer_range(*dtypes), zero_ids=np.array(-1), **arrays)

    def _integer_factor(self, value: SSAValue, zero: SSAValue | None, place: Any) -> Factor:
        factor = self._factor(value)
        if zero is None:
            return factor
        found = self._factor(zero)
        codes, ids = (place(found.full(x)) for x in (found.codes, found.ids))
        return replace(factor, zero_point=codes, zero_ids=ids)

    def _factors(self, op: Op) -> tuple[Factor, Factor]:
        inputs: list[Any] = op.inputs
        rank, is_conv = len(self.shape(op.operands[0])), isinstance(op, Convolution)
        places: list[Any] = [quantized.per_row, quantized.per_column]
        if is_conv:
            places = [partial(along, axis=axis, rank=rank) for axis in (1, 0)]
        if isinstance(op, _FLOAT_PRODUCTS):
            return self._factor(inputs[0]), self._factor(inputs[1])
        if isinstance(op, _OPERATORS):
            if isinstance(op, microsoft.QGemmOp):
                places[1] = partial(along, axis=0 if op.transB else 1, rank=2)
            x, w = (
                self._factor(inputs[i], Quantization(*self.required(*inputs[i + 1 : i + 3])).map(f))
                for i, f in zip((0, 3), places, strict=True)
            )
            return x, w
        if isinstance(op, torch.Weighted):
            x, w = self._factor(op.x, op.x_quant), self._factor(op.w, op.w_quant)
            is_per_output = isinstance(op, torch.ConvOp) and op.per_output
        else:
            if isinstance(op, qint.MatMulOp):
                places = [np.asarray, np.asarray]
            x, w = (self._integer_factor(inputs[i], inputs[i + 2], places[i]) for i in (0, 1))
            is_per_output = is_conv
        if is_per_output and isinstance(op, Convolution) and op.window.transposed:
            filters = output_major(w.full(w.codes), op.group, True).shape
            stored = {
                name: collapse(
                    output_major(np.broadcast_to(getattr(w, name), filters), op.group, True)
                )
                for name in ("scale", "zero_point", "zero_ids")
            }
            w = replace(w, **stored)
        return x, w

    def _read_product(self, op: Op) -> Sum:
        x, w = self._factors(op)
        if isinstance(op, Convolution):
            total = Sum(x, w, Geometry(op.group, op.window))
            axes = op.window.axes(x.shape[2:], w.shape[2:])
            sizes = zip(shape_of(op.operands[0])[2:], axes, strict=True)
            if any(size is None and x.size < x.extent + 2 * x.stride for size, x in sizes):
                raise Unprovable("the size of its image is known only at run time")
            return total
        if isinstance(op, layers.GeneralProduct):
            x, w = (f.moved(np.transpose) if t else f for f, t in ((x, op.transA), (w, op.transB)))
        x = x.moved(np.atleast_2d) if len(x.shape) == 1 else x
        w = w.moved(partial(np.expand_dims, axis=1)) if len(w.shape) == 1 else w
        summed = shape_of(op.operands[0])[0 if getattr(op, "transA", False) else -1]
        if summed is None and not (x.is_constant or w.is_constant):
            raise Unprovable("the length of its sums is known only at run time")
        return Sum(x, w)

    def _product_node(self, op: Op, elements: Array) -> Node:
        product, shape, dtype = self._product(op), self.shape(op.result), dtype_of(op.result)
        total = _total(product, elements, isinstance(op, qint.Accumulating) and op.pair_saturation)
        if isinstance(op, qint.Accumulating):
            operands = [total, op.bias and self.broadcast(op.bias, shape, elements)]
            settings = {"bits": op.bits, "saturates": op.saturates}
            return Accumulate(dtype, qint.MatMulOp, settings, operands=operands)
        if isinstance(op, _INTEGER_PRODUCTS):
            return total
        x_scale, w_scale = product.scales()
        arrays = {"x_scale": x_scale, "w_scale": w_scale, "alpha": getattr(op, "alpha", 1.0)}
        bias, quant, roundings = None, None, _FUSED
        if isinstance(op, _FLOAT_PRODUCTS):
            bias, roundings = (op.inputs[2:] or [None])[0], 2 * _DEQUANTIZE + ROUNDINGS_PER_OP
            arrays["beta"] = getattr(op, "beta", 1.0)
        elif isinstance(op, torch.Weighted):
            bias, quant = op.bias, op.bias_quant
        elif not isinstance(op, quantized.QLinearMatMulOp):
            bias, arrays["beta"] = (
                op.inputs[8 if isinstance(op, Convolution) else 6],
                arrays["alpha"],
            )
            quant = Quantization(x_scale.astype(float) * w_scale, np.array(0, np.int32))
        node = None
        if bias:
            is_vector = isinstance(op, Convolution) and not isinstance(op, torch.Weighted)
            viewed = (*self.shape(bias), *[1] * (len(shape) - 2)) if is_vector else None
            node = self.broadcast(bias, shape, elements, viewed)
        if node and quant:
            node = applied(torch.DequantizeOp, [node], _FLOAT, {"quant": quant}, shape, elements)
        spreads = {k: Spread(np.asarray(v), product.shape, elements) for k, v in arrays.items()}
        real = Scaled(_FLOAT, roundings, spreads=spreads, operands=[total, node])
        return self._finished(op, real, elements)

    def _finished(self, op: Op, real: Node, elements: Array) -> Node:
        """With the clamp and the quantize that a fused op ends in."""
        quant, shape = None, self.shape(op.result)
        if isinstance(op, torch.Fused):
            limits = [constant(np.array(limit), (), elements) for limit in (op.min, op.max)]
            real, quant = Apply(_FLOAT, ClipOp, {}, operands=[real, *limits]), op.y_quant
        elif isinstance(op, (*_OPERATORS, microsoft.QLinearPool)):
            y = op.inputs[6:8] if isinstance(op, _OPERATORS[:2]) else op.inputs[-2:]
            scale, zero_point = self.required(*y)
            quant = None if scale is None else grid(scale, zero_point, dtype_of(op.result))
        if quant is None:
            return real
        return applied(torch.QuantizeOp, [real], quant.dtype, {"quant": quant}, shape, elements)

    def _read_pool(self, op: Op) -> _Windows:
        value, quant = op.operands[0], None
        if isinstance(op, torch.AveragePoolOp):
            quant = op.x_quant
        elif isinstance(op, microsoft.QLinearPool):
            scale, zero_point = self.required(*op.inputs[1:3])
            quant = grid(scale, zero_point, dtype_of(value))
        elif isinstance(op, qint.Mean):
            quant = Quantization(np.array(1.0), op.x_zero_point)
        x, is_last = self._factor(value, quant), getattr(op, "channels_last", False)
        rank = len(x.shape)
        axes = [axis - is_last for axis in range(2, rank)]
        if isinstance(op, reductions.Reduction):
            (given,) = self.required(op.axes)
            axes = [] if given is None else sorted({axis % rank for axis in given.ravel().tolist()})
            axes = axes or list(range(0 if op.noop_with_empty_axes else rank))
        if any(shape_of(value)[axis] is None for axis in axes):
            raise Unprovable("the size of its image is known only at run time")
        scale, zero_point = (with_rank(collapse(p), rank) for p in (x.scale, x.zero_point))
        if any(p.shape[axis] > 1 for p in (scale, zero_point) for axis in axes):
            raise Unprovable("its scales vary within a sum")
        if ((x.ids < 0) & (x.centred != 0)).any():
            raise Unprovable("it pools constants")
        ids, count = self._window_ids(op, x.full(x.ids), axes, is_last)
        centre = zero_point.astype(np.int64) * (ids >= 0).sum(-1)
        shaped = (np.broadcast_to(p, centre.shape) for p in (centre, count, scale))
        return _Windows(pooled(x, ids), *(p.reshape(self.shape(op.result)) for p in shaped))

    def _window_ids(
        self, op: Op, ids: Array, axes: list[int], is_last: bool
    ) -> tuple[Array, Array]:
        """What each window holds, along a further last axis, and what its sum is divided by."""
        if not (isinstance(op, Pooling) and op.kernel_shape):
            kept = [1 if axis in axes else size for axis, size in enumerate(ids.shape)]
            ids = np.moveaxis(ids, axes, range(-len(axes), 0)).reshape(*kept, -1)
            return ids, np.array(1 if isinstance(op, reductions.ReduceSumOp) else ids.shape[-1])
        image, taps = np.moveaxis(ids, -1, 1) if is_last else ids, math.prod(op.kernel_shape)
        if math.prod(self.shape(op.result)) * taps > _MOST_POOLED:
            raise Unprovable("its windows hold more than 2^26 elements in all")
        along_axes, channels = sliding.pool_axes(image, op.kernel_shape, op.window), image.shape[1]
        canvas = sliding.padded(image, along_axes, -1)
        found = sliding.multiply_patches(canvas, along_axes, channels, np.asarray)
        found = np.moveaxis(found.reshape(len(image), channels, taps, *found.shape[2:]), 2, -1)
        includes_pad = getattr(op, "count_include_pad", False)
        count = sliding.window_counts(along_axes, includes_pad)
        if includes_pad and isinstance(op, microsoft.QLinearPool):
            count = np.array(taps)
        return (np.moveaxis(found, 1, -2), count[..., None]) if is_last else (found, count)

    def _pool_node(self, op: Op, elements: Array) -> Node:
        windows, shape, dtype = self._windows(op), self.shape(op.result), dtype_of(op.result)
        total = _total(windows.sum, elements)
        arrays = {"centre": collapse(windows.centre), "count": collapse(windows.divisor)}
        if isinstance(op, qint.Mean):
            kind, settings = Mean, op.settings() | {"x_zero_point": None}
            if isinstance(op, qint.AveragePoolFloatOp):
                lanes = 16 if op.kernel_shape and op.formula == "fbgemm" else 8
                in_tail = np.arange(shape[1]) >= shape[1] - shape[1] % lanes
                arrays["in_tail"] = along(in_tail & op.formula.startswith("fbgemm"), 1, len(shape))
                image = np.broadcast_to(0, self.shape(op.x))
                axes = sliding.pool_axes(image, op.kernel_shape, op.window)
                is_global = all((x.kernel, x.before, x.after) == (x.size, 0, 0) for x in axes)
                kind = RunningMean if op.formula == "onnxruntime" and not is_global else Mean
            return applied(type(op), [total], dtype, settings, shape, elements, kind, **arrays)
        if isinstance(op, reductions.Reduction) and is_integer(dtype):
            if isinstance(op, reductions.ReduceMeanOp) or dtype.itemsize < 4:
                raise Unprovable(f"it reduces {dtype}")
            return Accumulate(dtype, qint.MatMulOp, {}, operands=[total, None])
        arrays["x_scale"] = collapse(windows.scale)
        spreads = {name: Spread(array, shape, elements) for name, array in arrays.items()}
        is_fused = isinstance(op, torch.Fused | microsoft.QLinearPool)
        roundings = _FUSED if is_fused else _DEQUANTIZE + ROUNDINGS_PER_OP
        real = Scaled(_FLOAT, roundings, spreads=spreads, operands=[total, None])
        return self._finished(op, real, elements)


def _total(product: Sum, elements: Array, saturates_pairs: bool = False) -> Total:
    spreads = {"channel": Spread(product.channels(), product.shape, elements)}
    return Total(_WIDE, product, elements, saturates_pairs, spreads=spreads)


def _assembled(shape: tuple[int, ...], parts: list[tuple[Array, Array]]) -> Array:
    if len(parts) == 1:
        return collapse(parts[0][1].reshape(shape)) if parts[0][1].ndim else parts[0][1]
    whole = np.zeros(math.prod(shape), np.result_type(*(values for _, values in parts)))
    for elements, values in parts:
        whole[elements] = values
    return collapse(whole.reshape(shape))


def _without_gaps(scale: Array) -> Array:
    """A Pad's zeros have no scale, and any will do: they get that of their neighbours."""
    for axis in reversed(range(scale.ndim if np.isnan(scale).any() else 0)):
        scale = np.where(np.isnan(scale), np.fmax.reduce(scale, axis, keepdims=True), scale)
    return collapse(scale)
