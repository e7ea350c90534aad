"""Planning sliding windows, and the pools."""

import math
from functools import reduce

import numpy as np

from ...dialects import qint
from ...dialects.onnx.layers import MaxPoolOp
from ...dialects.shared import Pooling
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, DType, integer_range
from ...numerics.windows import Axis
from .. import sliding
from ..kernels.qint import scaled_mean
from .jit import Reach, whole
from .plan import Plan, Unsuitable, all_of, in_memory_order
from .rows import write_pool, write_stage


def _offsets(counts: list[int], steps: list[int]) -> Array:
    """Every sum of one multiple of each step, in row-major order."""
    lines = (np.arange(count) * step for count, step in zip(counts, steps, strict=True))
    return reduce(np.add.outer, lines, np.zeros((), np.int64)).ravel()


def raw_type(dtype: DType) -> str:
    """As which type the kernels read codes of this one."""
    return "uint8" if dtype.itemsize == 1 else "int16"


def canvas_of(plan: Plan, x: Array, axes: list[Axis], fill: Reach, dtype: str, flip: int) -> Array:
    """`x`, which is `[batch, ..., channel]`, padded and as uint8 or int16 codes."""
    is_padded = any(axis.before or axis.reach > axis.size for axis in axes)
    if not (is_padded or flip or np.dtype(dtype).itemsize > x.itemsize):
        return x
    canvas = plan.buffer((len(x), *(axis.reach for axis in axes), x.shape[-1]), dtype)
    _stage(plan, x, canvas, axes, fill, flip)
    return canvas


def _stage(plan: Plan, x: Array, canvas: Array, axes: list[Axis], fill: Reach, flip: int) -> None:
    *outer, last = axes
    sources = np.arange(0, x.size, math.prod(x.shape[-2:])).reshape(x.shape[:-2])
    widths = [
        (0, 0),
        *((axis.before, max(axis.reach - axis.before - axis.size, 0)) for axis in outer),
    ]
    sources = np.pad(sources, widths, constant_values=-1)[tuple(map(slice, canvas.shape[:-2]))]
    before = min(last.before, last.reach)
    job = plan.kernel(write_stage, raw_type(x.dtype), raw_type(canvas.dtype)).bind(
        sources.size,
        x=all_of(x),
        y=all_of(canvas),
        sources=whole(sources),
        fill=fill,
        flip=flip,
        length=last.reach * x.shape[-1],
        before=before * x.shape[-1],
        count=min(last.size, last.reach - before) * x.shape[-1],
    )
    plan.actions.append(job)


def geometry(canvas: Array, axes: list[Axis], tapped: int) -> tuple[Array, Array]:
    """The byte offsets of each position's window, and of its taps along the first `tapped` axes."""
    batch, *strides, _ = (
        math.prod(canvas.shape[i + 1 :]) * canvas.itemsize for i in range(canvas.ndim)
    )
    pairs = list(zip(axes, strides, strict=True))
    rows = _offsets(
        [len(canvas), *(a.output for a in axes)], [batch, *(a.stride * s for a, s in pairs)]
    )
    return rows, _offsets(
        [a.kernel for a in axes[:tapped]], [a.dilation * s for a, s in pairs[:tapped]]
    )


def _inside(axis: Axis) -> Array:
    """`[2, output]`: the range of each window's taps that are not padding."""
    start = np.arange(axis.output) * axis.stride - axis.before
    return np.clip(-((start - [[0], [axis.size]]) // axis.dilation), 0, axis.kernel)


def tiles_by_border(batch: int, axes: list[Axis], rows: int) -> tuple[Array, Array]:
    """An order of the positions in which tiles of `rows` lie along one border where they can.

    Also `[tile, 4]`: the range of taps that are not all padding on the first axis, and on the last.
    """
    index = np.indices((batch, *(axis.output for axis in axes))).reshape(len(axes) + 1, -1)
    ranges = np.concatenate([_inside(axes[0])[:, index[1]], _inside(axes[-1])[:, index[-1]]])
    is_free, order = np.ones(index.shape[1], bool), list[Array]()
    # Going round, each border leaves its last corner to the next one.
    for is_cut in (
        ranges[0] > 0,
        ranges[2] > 0,
        ranges[1] < axes[0].kernel,
        ranges[3] < axes[-1].kernel,
    ):
        border = np.flatnonzero(is_cut & is_free)
        order.append(border[: len(border) // rows * rows])
        is_free[order[-1]] = False
    positions = np.concatenate([*order, np.flatnonzero(is_free)])
    ends = zip((np.minimum, np.maximum) * 2, ranges[:, positions], strict=True)
    starts = np.arange(0, len(positions), rows)
    return positions, np.stack([widest.reduceat(end, starts) for widest, end in ends], 1)


def _pool(plan: Plan, op: Pooling, fill: Array | int, y: Array) -> list[Axis]:
    """Into `y`: each window's sum if that holds int32, and else its maximum."""
    x = plan.operand(op.operands[0], channels_last=True)
    axes, channels = sliding.pool_axes(x, op.kernel_shape, op.window), x.shape[1]
    is_empty = not all(axis.counts(include_pad=False).all() for axis in axes)
    if is_empty or math.prod(axis.kernel for axis in axes) >= 2**23:
        raise Unsuitable
    canvas = canvas_of(plan, in_memory_order(x, True), axes, whole(fill, x.dtype), "uint8", 0)
    rows, taps = geometry(canvas, axes, len(axes))
    lanes = min(1 << channels.bit_length() - 1, 4 * plan.processor.lanes)
    job = plan.kernel(write_pool, x.dtype.name, lanes, y.dtype == np.int32).bind(
        len(rows),
        x=Reach(canvas, int(rows[-1] + taps[-1]) + channels),
        y=Reach(y, len(rows) * channels),
        rows=whole(rows),
        taps=whole(taps),
        tap_count=len(taps),
        channels=channels,
    )
    plan.actions.append(job)
    return axes


def max_pool(plan: Plan, op: MaxPoolOp) -> None:
    _pool(plan, op, integer_range(dtype_of(op.x))[0], plan.result(op.result, channels_last=True))


def average_pool(plan: Plan, op: qint.AveragePoolOp) -> None:
    """The sums are few, and their exact division may need more than 64 bits: it stays NumPy's."""
    if op.x_zero_point.size != 1 or op.x_zero_point.astype(dtype_of(op.x)) != op.x_zero_point:
        raise Unsuitable
    sums = plan.buffer(plan.shapes[op.result], np.int32, channels_last=True)
    axes = _pool(plan, op, op.x_zero_point, sums)
    excess = math.prod(axis.kernel for axis in axes) * op.x_zero_point.astype(np.int64)
    counts, y = sliding.window_counts(axes, op.count_include_pad), plan.result(op.result, True)
    plan.actions.append(lambda: np.copyto(y, scaled_mean(op, sums - excess, counts)))
