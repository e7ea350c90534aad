"""Ops that pick, repeat or rearrange elements by index."""

from typing import Any

import numpy as np

from ...dialects.onnx import indexing as ops
from ...errors import Error
from ...numerics.arrays import Array, broadcast_shapes, check_size, format_shape, normalize_axis
from ...numerics.indices import checked_indices, distinct_axes, scalar, vector
from ..registry import kernel


@kernel(ops.SqueezeOp)
def squeeze(op: ops.SqueezeOp, x: Array, axes: Array | None) -> Array:
    return x.squeeze(None if axes is None else distinct_axes(vector(axes, "axes"), x.ndim))


@kernel(ops.UnsqueezeOp)
def unsqueeze(op: ops.UnsqueezeOp, x: Array, axes: Array) -> Array:
    return np.expand_dims(x, distinct_axes(vector(axes, "axes"), x.ndim + axes.size))


def _clamped_slice(size: int, start: int, end: int, step: int) -> slice:
    """Unlike in Python, a backward slice that starts before the axis takes its first element."""
    if step == 0:
        raise Error("a step is zero")
    return slice(max(start, -size), end, step)


@kernel(ops.SliceOp)
def strided_slice(
    op: ops.SliceOp, x: Array, starts: Array, ends: Array, axes: Array | None, steps: Array | None
) -> Array:
    if any(given is not None and given.size != starts.size for given in (ends, axes, steps)):
        raise Error("starts, ends, axes and steps differ in length")
    chosen = distinct_axes(range(starts.size) if axes is None else vector(axes, "axes"), x.ndim)
    strides = [1] * starts.size if steps is None else vector(steps, "steps")
    bounds = zip(vector(starts, "starts"), vector(ends, "ends"), strides, strict=True)
    slices = [slice(None)] * x.ndim
    for axis, bound in zip(chosen, bounds, strict=True):
        slices[axis] = _clamped_slice(x.shape[axis], *bound)
    return x[tuple(slices)]


@kernel(ops.SplitOp)
def split(op: ops.SplitOp, x: Array, given: Array | None) -> tuple[Array, ...]:
    size, count = x.shape[normalize_axis(op.axis, x.ndim)], len(op.results)
    if op.num_outputs not in (None, count):
        raise Error(f"num_outputs is {op.num_outputs}, but there are {count} results")
    if given is not None:
        lengths = vector(given, "split")
    elif op.num_outputs is None:
        lengths = [size // count] * count
    else:
        most = -(-size // count)
        lengths = [most] * (count - 1) + [size - most * (count - 1)]
    if len(lengths) != count or sum(lengths) != size or min(lengths) < 0:
        raise Error(f"cannot split {size} elements into {count} parts of {lengths[:20]}")
    return tuple(np.split(x, np.cumsum(lengths[:-1], dtype=np.int64), op.axis))


@kernel(ops.ExpandOp)
def expand(op: ops.ExpandOp, x: Array, wanted: Array) -> Array:
    shape: Any = broadcast_shapes(x.shape, tuple(vector(wanted, "shape")))
    check_size(shape, x.dtype)
    return np.broadcast_to(x, shape)


@kernel(ops.TileOp)
def tile(op: ops.TileOp, x: Array, repeats: Array) -> Array:
    counts = vector(repeats, "repeats")
    if len(counts) != x.ndim:
        raise Error(f"{len(counts)} repeats do not suit {x.ndim} axes")
    check_size((size * count for size, count in zip(x.shape, counts, strict=True)), x.dtype)
    return np.tile(x, counts)


@kernel(ops.GatherOp)
def gather(op: ops.GatherOp, x: Array, indices: Array) -> Array:
    axis = normalize_axis(op.axis, x.ndim)
    check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return x.take(checked_indices(indices, x.shape[axis]), axis)


def _element_index(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise Error(f"the indices have rank {indices.ndim}, not {x.ndim}")
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[normalize_axis(axis, x.ndim)] = indices
    return tuple(map(checked_indices, index, x.shape))


def _slice_index(x: Array, indices: Array, batch: int) -> tuple[Array, ...]:
    if not (
        0 <= batch < indices.ndim
        and 0 < indices.shape[-1] <= x.ndim - batch
        and indices.shape[:batch] == x.shape[:batch]
    ):
        raise Error(f"indices {format_shape(indices.shape)} do not suit {format_shape(x.shape)}")
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch]
    return (*batches, *map(checked_indices, np.moveaxis(indices, -1, 0), x.shape[batch:]))


@kernel(ops.GatherElementsOp)
def gather_elements(op: ops.GatherElementsOp, x: Array, indices: Array) -> Array:
    return x[_element_index(x, indices, op.axis)]


@kernel(ops.GatherNDOp)
def gather_slices(op: ops.GatherNDOp, x: Array, indices: Array) -> Array:
    index = _slice_index(x, indices, op.batch_dims)
    check_size((*indices.shape[:-1], *x.shape[len(index) :]), x.dtype)
    return x[index]


_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter_index(
    op: ops.Scatter, x: Array, indices: Array
) -> tuple[tuple[Array, ...], tuple[int, ...]]:
    """Where in `x` the updates go, and the shape that they must have."""
    if isinstance(op, ops.ScatterElementsOp):
        return _element_index(x, indices, op.axis), indices.shape
    index = _slice_index(x, indices, 0)
    return index, (*indices.shape[:-1], *x.shape[len(index) :])


@kernel(ops.ScatterElementsOp, ops.ScatterNDOp)
def scatter(op: ops.Scatter, x: Array, indices: Array, updates: Array) -> Array:
    index, shape = scatter_index(op, x, indices)
    if updates.shape != shape:
        raise Error(f"updates have shape {format_shape(updates.shape)}, not {format_shape(shape)}")
    result = x.copy()
    if op.reduction == "none":
        result[index] = updates
    else:
        _COMBINE[op.reduction].at(result, index, updates)
    return result


@kernel(ops.DepthToSpaceOp, ops.SpaceToDepthOp)
def move_blocks(op: ops.BlockMovement, x: Array) -> Array:
    block, spreads = op.blocksize, isinstance(op, ops.DepthToSpaceOp)
    if x.ndim != 4 or block < 1:
        raise Error(f"shape {format_shape(x.shape)} has no blocks of size {block}")
    batch, depth, height, width = x.shape
    if spreads:
        depth //= block * block
    else:
        height, width = height // block, width // block
    sizes = {"n": batch, "c": depth, "h": height, "w": width, "i": block, "j": block}
    deep, wide = "nijchw" if op.mode == "DCR" else "ncijhw", "nchiwj"
    source, target = (deep, wide) if spreads else (wide, deep)
    moved = x.reshape([sizes[axis] for axis in source]).transpose([*map(source.index, target)])
    if spreads:
        return moved.reshape(batch, depth, height * block, width * block)
    return moved.reshape(batch, depth * block * block, height, width)


@kernel(ops.TriluOp)
def triangle(op: ops.TriluOp, x: Array, k: Array | None) -> Array:
    if x.ndim < 2:
        raise Error(f"shape {format_shape(x.shape)} holds no matrix")
    diagonals: Array = np.add.outer(range(0, -x.shape[-2], -1), range(x.shape[-1]))
    first = 0 if k is None else scalar(k, "k")
    return np.where(
        diagonals >= first if op.upper else diagonals <= first, x, np.zeros((), x.dtype)
    )
