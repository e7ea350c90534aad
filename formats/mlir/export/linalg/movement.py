"""Ops that move elements."""

from collections.abc import Sequence

import numpy as np

from .....dialects.base import Op
from .....dialects.onnx import indexing, movement
from .....numerics.arrays import Array, collapse, normalize_axis
from ..moves import REARRANGEMENTS, RESHAPES, as_range, origins
from ..tensors import Sizes, TensorLike
from .registry import Destination, emits
from .tensors import Function, Generic, loops, type_of


def pick(function: Function, x: TensorLike, index: Sequence[Array], shape: Sizes) -> TensorLike:
    """`x[index]`, for one array of coordinates on each axis: a slice, or else a gather."""
    index = [collapse(coordinate).astype(np.int32) for coordinate in index]
    if len(shape) == x.ndim:
        ranges = [as_range(coordinate, axis, shape) for axis, coordinate in enumerate(index)]
        if all(ranges):
            return function.slice(x, [found for found in ranges if found])
    body = Generic(function, shape)
    return body.store(body.extract(x, [body.whole(coordinate) for coordinate in index]), x.dtype)


@emits(*REARRANGEMENTS)
def rearrange(op: Op, result: Destination, x: TensorLike, *known: Array | None) -> list[TensorLike]:
    moved, shape = origins(op, x.shape, *known), x.shape or (1,)
    x = result.function.reshape(x, shape)
    return [
        pick(result.function, x, [*map(np.asarray, np.unravel_index(part, shape))], part.shape)
        if part.size
        else part.astype(x.dtype)
        for part in moved
    ]


@emits(*RESHAPES)
def reshape(op: Op, result: Destination, x: TensorLike, *_: Array | None) -> TensorLike:
    return result.function.reshape(x, result.shape)


@emits(movement.TransposeOp)
def transpose(op: movement.TransposeOp, result: Destination, x: TensorLike) -> TensorLike:
    return result.function.transpose(x, op.order)


@emits(movement.ConcatOp)
def concat(op: movement.ConcatOp, result: Destination, *parts: TensorLike) -> TensorLike:
    tensors = [result.function.tensor(part) for part in parts if all(part.shape)]
    names, types = ", ".join(t.name for t in tensors), ", ".join(map(type_of, tensors))
    text = f"tensor.concat dim({op.axis % len(result.shape)}) {names} : ({types}) ->"
    return result.function.define(text, result.shape, result.dtype)


@emits(movement.PadOp)
def pad(
    op: movement.PadOp,
    result: Destination,
    x: TensorLike,
    pads: Array,
    fill: TensorLike | None,
    axes: Array | None,
) -> TensorLike | list[TensorLike]:
    if op.mode != "constant":
        return rearrange(op, result, x, pads, None, axes)
    fill = np.array(0) if fill is None else result.function.reshape(fill, ())
    return result.function.pad(x, op.widths(pads, axes), fill)


@emits(indexing.GatherOp)
def gather(
    op: indexing.GatherOp, result: Destination, x: TensorLike, indices: TensorLike
) -> TensorLike:
    body, axis = result.generic(), normalize_axis(op.axis, x.ndim)
    size, end = x.shape[axis], axis + indices.ndim
    # Exported code cannot stop at an index out of range, but it must not read there.
    chosen = body.whole(indices, loops(end, axis)).clamp(-size, size - 1)
    chosen = (chosen - chosen.clamp(-1, 0) * size).clamp(0, size - 1)
    before, after = range(axis), range(end, len(result.shape))
    index = [*map(body.position, before), chosen, *map(body.position, after)]
    return body.store(body.extract(x, index), x.dtype)
