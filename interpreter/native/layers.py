"""Planning convolutions, matrix products and max pools."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.layers import MatMulOp, MaxPoolOp
from ...dialects.shared import Pooling
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.accumulators import centred
from ...numerics.arrays import Array, along, integer_range, with_rank
from ...numerics.windows import Axis
from .. import sliding
from ..kernels.qint import scaled_mean
from . import rescales
from .jit import Processor, Reach, whole
from .plan import Plan, Unsuitable, aligned, all_of, in_memory_order
from .products import ROWS, ROWS_PER_TASK, Tile, write_product
from .rows import write_pool, write_stage

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def _constant(value: SSAValue | None) -> Array:
    if (values := constant_value(value) if value else np.zeros((), np.int32)) is None:
        raise Unsuitable
    return values


def _offsets(counts: list[int], steps: list[int]) -> Array:
    """Every sum of one multiple of each step, in row-major order."""
    lines = (np.arange(count) * step for count, step in zip(counts, steps, strict=True))
    return reduce(np.add.outer, lines, np.zeros((), np.int64)).ravel()


def _canvas(plan: Plan, x: Array, axes: list[Axis], fill: Reach, dtype: str, flip: int) -> Array:
    """`x`, which is `[batch, ..., channel]`, padded and as unsigned or wider codes."""
    is_padded = any(axis.before or axis.reach > axis.size for axis in axes)
    if not (is_padded or flip or dtype != "uint8"):
        return x
    canvas = plan.buffer((len(x), *(axis.reach for axis in axes), x.shape[-1]), dtype)
    *outer, last = axes
    sources = _offsets(list(x.shape[:-2]), list(x.strides[:-2])).reshape(x.shape[:-2])
    widths = [
        (0, 0),
        *((axis.before, max(axis.reach - axis.before - axis.size, 0)) for axis in outer),
    ]
    sources = np.pad(sources, widths, constant_values=-1)[tuple(map(slice, canvas.shape[:-2]))]
    before = min(last.before, last.reach)
    job = plan.kernel(write_stage, dtype).bind(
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
    return canvas


def _geometry(canvas: Array, axes: list[Axis], tapped: int) -> tuple[Array, Array]:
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


def _pool(plan: Plan, op: Pooling, fill: Array | int, y: Array) -> list[Axis]:
    """Into `y`: each window's sum if that holds int32, and else its maximum."""
    x = plan.operand(op.operands[0], channels_last=True)
    axes, channels = sliding.pool_axes(x, op.kernel_shape, op.window), x.shape[1]
    is_empty = not all(axis.counts(include_pad=False).all() for axis in axes)
    if is_empty or math.prod(axis.kernel for axis in axes) >= 2**23:
        raise Unsuitable
    canvas = _canvas(plan, in_memory_order(x, True), axes, whole(fill, x.dtype), "uint8", 0)
    rows, taps = _geometry(canvas, axes, len(axes))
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


def float_matmul(plan: Plan, op: MatMulOp) -> None:
    """BLAS does the work, on the plan's buffers, so that attention scores are not copied."""
    a, b = map(plan.small_operand, op.operands)
    plan.actions.append(partial(np.matmul, a, b, out=plan.result(op.result)))


class Product:
    """A `qint.conv` or `qint.matmul` with its weights packed, and perhaps its rescale."""

    def __init__(self, op: qint.Accumulating, rescale: Any, processor: Processor) -> None:
        self.op, self.result = op, (rescale or op).result
        self.is_conv = isinstance(op, qint.ConvOp)
        weight, self.groups = self._centred_weight()
        self.is_depthwise = (
            self.is_conv and self.groups > 1 and weight.shape[:2] == (self.groups, 1)
        )
        self.channels = len(weight)
        # Neighbours along the last axis are neighbours in memory, unless other groups lie between.
        dilations = op.dilations if isinstance(op, qint.ConvOp) else ()
        is_joined = self.groups == 1 and dilations[-1:] in ((), (1,))
        self.tapped = max(weight.ndim - 2 - is_joined, 0)
        by_tap = np.moveaxis(weight, 1, -1).reshape(
            self.channels, math.prod(weight.shape[2:][: self.tapped]), -1
        )
        described = rescales.describe(rescale) if rescale else (None, dict[str, Array]())
        if described is None:
            raise Unsuitable
        self.tile = Tile(self._dot(by_tap, processor), self._vectors(processor), described[0])
        self.width = self.tile.vectors * processor.lanes
        self.arguments: dict[str, Reach | int] = {"channels": self.channels, **self._packed(by_tap)}
        vectors = {"bias": _constant(op.bias).astype(np.int32), **described[1]}
        self.arguments |= {
            name: whole(self._in_panels(self._by_channel(v))) for name, v in vectors.items()
        }
        self.arguments["w_sums"] = whole(self._in_panels(by_tap.sum((1, 2), np.int32)))

    def _centred_weight(self) -> tuple[Array, int]:
        """As `[out, in / group, ...]`, and the number of groups."""
        op = self.op
        w, zero_point = _constant(op.w), _constant(op.w_zero_point)
        is_plain = (
            dtype_of(op.result) == np.int32 and op.bits is None and w.size and w.itemsize == 1
        )
        if not is_plain or dtype_of(op.x) not in BYTES or (op.pair_saturation and zero_point.any()):
            raise Unsuitable
        if not isinstance(op, qint.ConvOp):
            if w.ndim != 2:
                raise Unsuitable
            return centred(w, zero_point).T, 1
        weight = sliding.forward_weight(w, op.group, op.window)
        return centred(weight, along(zero_point, 0, w.ndim)), op.group

    def _dot(self, by_tap: Array, processor: Processor) -> Any:
        if self.op.pair_saturation:
            if by_tap.shape[1] > 1 and by_tap.shape[2] % 2:
                raise Unsuitable  # Pairs would straddle two runs.
            self.is_depthwise = False
            return "saturating"
        if self.is_depthwise:
            return "depthwise"
        fits_int8 = by_tap.min() >= -128 and by_tap.max() <= 127
        return "bytes" if processor.has_vnni and fits_int8 else "words"

    @property
    def _bands(self) -> int:
        """How many ranges of channels no panel may straddle."""
        return 1 if self.is_depthwise else self.groups

    def _vectors(self, processor: Processor) -> int:
        """As many as the registers hold, unless fewer waste less."""
        needed = -(-self.channels // self._bands // processor.lanes)
        choices = (4, 3, 2) if processor.lanes == 16 and not self.is_depthwise else (2,)
        return min(choices, key=lambda count: -needed % count)

    def _by_channel(self, values: Any) -> Array:
        values = with_rank(np.asarray(values), rank := rank_of(self.result))
        if values.size != values.shape[1 if self.is_conv else rank - 1]:
            raise Unsuitable
        return np.broadcast_to(values.ravel(), self.channels)

    def _in_panels(self, values: Array) -> Array:
        """`[channel, ...]` as `[panel, width, ...]`, filled up with zeros."""
        bands = values.reshape(self._bands, -1, *values.shape[1:])
        panels = np.zeros(
            (len(bands), -(-bands.shape[1] // self.width) * self.width, *bands.shape[2:]),
            values.dtype,
        )
        panels[:, : bands.shape[1]] = bands
        return panels.reshape(-1, self.width, *values.shape[1:])

    def _packed(self, by_tap: Array) -> dict[str, Reach | int]:
        """Weights in the order in which the kernel reads them: `[panel, tap, step, channel]`."""
        self.code = "int16" if self.tile.dot == "words" else "uint8"
        element = np.dtype(np.int16 if self.tile.dot in ("words", "depthwise") else np.int8)
        channels, taps, run = by_tap.shape
        self.steps = -(-run * element.itemsize // 4)
        lanes = np.zeros((channels, taps, self.steps * 4 // element.itemsize), element)
        lanes[..., :run] = by_tap
        panels = np.moveaxis(self._in_panels(lanes.view(np.int32)), 1, -1)
        packed = aligned(panels.nbytes).view(np.int32).reshape(panels.shape)
        packed[...] = panels
        band = channels // self._bands
        group, start = np.divmod(np.arange(len(panels)), len(panels) // self._bands)
        start *= self.width
        x_start = start if self.is_depthwise else group * run * np.dtype(self.code).itemsize
        self.layout = np.stack(
            [x_start, group * band + start, np.minimum(band - start, self.width)], 1
        )
        sizes = {"tap_count": taps, "steps": self.steps, "panels": len(panels)}
        return {"w": all_of(packed), "layout": whole(self.layout), **sizes}

    def _image(self, plan: Plan, zero_point: Reach) -> tuple[Array, list[Axis]]:
        op = self.op
        x = in_memory_order(plan.operand(op.x, self.is_conv), self.is_conv)
        if not isinstance(op, qint.ConvOp):
            rows = x.size // x.shape[-1]
            return x.reshape(1, rows, -1), [Axis(rows, 1, 1, 1, 0, 0, rows)]
        kernel, source = plan.shapes[op.w][2:], np.moveaxis(x, -1, 1)
        if not op.transposed:
            return x, op.window.axes(x.shape[1:-1], kernel)
        # Spreading the input out is left to NumPy. What remains is a plain convolution.
        axes = sliding.forward_axes(op.window.axes(x.shape[1:-1], kernel))
        spread = plan.buffer((len(x), *(axis.reach for axis in axes), x.shape[-1]), x.dtype)
        fill = zero_point.array.reshape(())
        plan.actions.append(
            lambda: np.copyto(spread, sliding.forward_canvas(source, kernel, op.window, fill)[0])
        )
        return spread, [axis._replace(size=axis.reach, before=0) for axis in axes]

    def plan(self, plan: Plan) -> None:
        op = self.op
        if op.x_zero_point and math.prod(plan.shapes[op.x_zero_point]) != 1:
            raise Unsuitable
        zero_point = all_of(
            plan.small_operand(op.x_zero_point) if op.x_zero_point else np.zeros(1, dtype_of(op.x))
        )
        flip = 0x80 if dtype_of(op.x) == np.int8 else 0
        x, axes = self._image(plan, zero_point)
        canvas = _canvas(plan, x, axes, zero_point, self.code, flip)
        rows, taps = _geometry(canvas, axes, self.tapped)
        touched = self.width if self.is_depthwise else 4 * self.steps
        job = plan.kernel(write_product, self.tile).bind(
            -(-len(rows) // ROWS_PER_TASK) * len(self.layout),
            x=Reach(canvas.view(np.uint8), int(rows[-1] + taps[-1] + self.layout[-1, 0]) + touched),
            y=Reach(plan.result(self.result, self.is_conv), len(rows) * self.channels),
            rows=whole(np.pad(rows, (0, ROWS), "edge")),
            taps=whole(taps),
            positions=len(rows),
            x_zero_point=zero_point,
            flip=flip,
            **self.arguments,
        )
        plan.actions.append(job)
