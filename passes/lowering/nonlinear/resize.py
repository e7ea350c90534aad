"""LiteRT's bilinear resize, which works on the raw codes."""

from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from ....dialects import qint
from ....dialects.onnx.elementwise import AddOp, CastOp, MulOp
from ....dialects.onnx.indexing import GatherOp
from ....dialects.onnx.resize import ResizeOp
from ....dialects.tensors import dtype_of, rank_of, retyped, shape_of, tensor_type
from ....numerics.arrays import Array, along, collapse
from ...rewriting import DECLINED, Decline
from ..exact.resize import neighbours_of
from ..targets.common import f32
from .site import Site

_BITS = {"int8": 10, "int16": 10, "uint8": 8}
"""Of a position's fraction. uint8 is computed in float32, which is exact up to so many."""


class _Axis(NamedTuple):
    axis: int
    indices: tuple[Array, Array]
    weights: tuple[Array, Array]


def _axis(axis: int, size: int, new: int, mode: str, dtype: np.dtype) -> _Axis:
    steps, half = np.arange(new), mode == "half_pixel"
    spans = (size - 1, new - 1) if mode == "align_corners" and new > 1 else (size, new)
    if dtype == np.uint8:
        ratio = f32(spans[0]) / f32(spans[1])
        position = (f32(steps) + 0.5) * ratio - 0.5 if half else f32(steps) * ratio
    else:
        ratio = (1024 * spans[0] + spans[1] // 2) // spans[1]
        position = f32(steps * ratio + (ratio // 2 - 512 if half else 0)) / 1024
    lower, upper = np.maximum(np.floor(position), 0), np.minimum(np.ceil(position), size - 1)
    if lower.max() >= size:
        raise Decline("the target's kernel would read beyond the image")
    fraction = position - lower
    return _Axis(axis, (lower.astype(np.int64), upper.astype(np.int64)), (1 - fraction, fraction))


def _gathered(site: Site, x: SSAValue, axis: int, indices: Array) -> SSAValue:
    shape = [len(indices) if index == axis else size for index, size in enumerate(shape_of(x))]
    operands = [x, site.builder.constant(indices)]
    return site.builder.emit(GatherOp, operands, tensor_type(shape, dtype_of(x)), axis=axis)


def bilinear(site: Site, op: ResizeOp) -> SSAValue:
    (x, quant), mode = site.codes(op.x), op.coordinate_transformation_mode
    if not quant.same_grid(site.y) or site.y.limits:
        raise Decline("the target's resize cannot change the scale or zero point")
    taps, shape = neighbours_of(op), shape_of(x)
    if mode not in ("asymmetric", "align_corners", "half_pixel") or len(taps) > 2 or op.antialias:
        raise Decline("the target has no such resize")
    if op.scales or op.keep_aspect_ratio_policy != "stretch":
        raise Decline("the target's resize takes sizes, not scales")
    axes = [_axis(i, shape[i] or 0, len(taps[i].indices), mode, quant.dtype) for i in sorted(taps)]
    bits = _BITS[quant.dtype.name]
    if any((axis.weights[1] * 2**bits % 1).any() for axis in axes):
        return _in_float32(site, x, axes)
    for count, (axis, indices, weights) in enumerate(axes, 1):
        neighbours = [_gathered(site, x, axis, index) for index in indices]
        a, b = (collapse(along((w * 2**bits).astype(np.int32), axis, len(shape))) for w in weights)
        if count < len(axes):
            x = site.wide(qint.AddOp, *neighbours, a_multiplier=a, b_multiplier=b)
        else:
            rounding = {"shift": np.array(bits * count, np.int32), "rounding": "half_away"}
            x = site.result(qint.AddOp, *neighbours, a_multiplier=a, b_multiplier=b, **rounding)
    return x


def _in_float32(site: Site, x: SSAValue, axes: list[_Axis]) -> SSAValue:
    """Each corner times its row's weight and its column's, summed down the columns."""
    emit, constant = site.builder.emit, site.builder.constant
    terms: list[SSAValue] = []
    for sides in product((0, 1), repeat=len(axes)):
        corner, term = list(zip(axes, reversed(sides), strict=True)), x
        for axis, side in corner:
            term = _gathered(site, term, axis.axis, axis.indices[side])
        term = emit(CastOp, [term], retyped(term, np.float32))
        for axis, side in corner:
            term = emit(MulOp, [term, constant(along(axis.weights[side], axis.axis, rank_of(x)))])
        terms.append(term)
    total = reduce(lambda a, b: emit(AddOp, [a, b]), [*terms, constant(f32(0.5))])
    result = site.result(CastOp, total)
    for op in site.builder.inserted:
        if isinstance(op, CastOp | MulOp | AddOp):
            op.attributes[DECLINED] = StringAttr("the target's kernel computes in float32")
    return result
