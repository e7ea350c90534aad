"""Ops that move elements."""

import math

import numpy as np

from .....dialects import qint
from .....dialects.base import Op
from .....dialects.onnx import indexing, movement
from .....numerics.arrays import Array, bit_width, collapse, integer_range, normalize_axis
from ..moves import REARRANGEMENTS, RESHAPES, as_range, origins
from ..tensors import Tensor, TensorLike
from .graph import Graph, order_of
from .integers import Int
from .registry import emits, known


def _pick(graph: Graph, x: TensorLike, positions: Array) -> TensorLike:
    """`x.flat[positions]`: axis by axis if they move independently, or else as one gather."""
    if positions.ndim == x.ndim > 0:
        index = np.unravel_index(positions, x.shape)
        lines = [
            np.moveaxis(coordinate, axis, -1).reshape(-1, positions.shape[axis])
            for axis, coordinate in enumerate(index)
        ]
        if all((line == line[0]).all() for line in lines):
            for axis, (line, *_) in enumerate(lines):
                span, ranges = as_range(collapse(line), 0, line.shape), [*map(range, x.shape)]
                if span and span.step == 1:
                    x = graph.slice(x, [*ranges[:axis], span, *ranges[axis + 1 :]])
                else:
                    x = graph.take(x, line.astype(np.int32), axis)
            return x
    return graph.take(graph.reshape(x, [math.prod(x.shape)]), positions.astype(np.int32))


@emits(*REARRANGEMENTS)
def rearrange(
    op: Op, graph: Graph, result: Array, x: TensorLike, *parameters: Array | None
) -> list[TensorLike]:
    parts = origins(op, x.shape, *parameters)
    return [_pick(graph, x, part) if part.size else part.astype(x.dtype) for part in parts]


@emits(*RESHAPES)
def reshape(op: Op, graph: Graph, result: Array, x: TensorLike, *_: Array | None) -> TensorLike:
    return graph.reshape(x, result.shape)


@emits(movement.TransposeOp)
def transpose(op: movement.TransposeOp, graph: Graph, result: Array, x: TensorLike) -> TensorLike:
    return graph.transpose(x, op.order)


@emits(movement.ConcatOp)
def concat(op: movement.ConcatOp, graph: Graph, result: Array, *parts: TensorLike) -> TensorLike:
    return graph.concat([part for part in parts if all(part.shape)], op.axis % result.ndim)


@emits(movement.PadOp)
def pad(
    op: movement.PadOp,
    graph: Graph,
    result: Array,
    x: TensorLike,
    pads: Array,
    fill: TensorLike | None,
    axes: Array | None,
) -> TensorLike | list[TensorLike]:
    if op.mode != "constant":
        return rearrange(op, graph, result, x, pads, None, axes)
    fill = np.array(0) if fill is None else known(fill, "the padding's value")
    return graph.pad(x, op.widths(pads, axes), fill)


@emits(indexing.GatherOp)
def gather(
    op: indexing.GatherOp, graph: Graph, result: Array, x: TensorLike, indices: TensorLike
) -> TensorLike:
    size = x.shape[axis := normalize_axis(op.axis, x.ndim)]
    if not isinstance(indices, Tensor):
        return graph.take(x, np.asarray(indices % size, np.int32), axis)
    # Exported code cannot stop at an index out of range, but it must not read there.
    chosen = Int.of(graph, indices).clamp(-size, size - 1)
    if chosen.limits[0] < 0:
        chosen = chosen - chosen.clamp(-1, 0) * size
    return graph.take(x, chosen.value, axis)


@emits(qint.LookupOp)
def lookup(
    op: qint.LookupOp, graph: Graph, result: Array, x: TensorLike, table: TensorLike
) -> TensorLike:
    if bit_width(x.dtype) == 8 and table.dtype.itemsize == 1 and not isinstance(table, Tensor):
        return graph.op("table", [x, table], x.shape, table.dtype, order=order_of(x))
    return graph.take(table, Int.of(graph, x, integer_range(x.dtype)[0]).value)
