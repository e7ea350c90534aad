"""Planning convolutions and matrix products."""

import math
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.layers import MatMulOp
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.accumulators import centred, saturating_pairs
from ...numerics.arrays import Array, along, with_rank
from ...numerics.windows import Axis
from .. import sliding
from . import rescales
from .jit import Processor, Reach, whole
from .plan import Plan, Unsuitable, aligned, all_of, in_memory_order
from .products import ROWS, Tile, blocks, write_product
from .windows import canvas_of, geometry

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_MOST_EXTRA_STEPS = 0.3
"""As a share of the steps. Up to it, pairs of bytes are faster than words."""


def _constant(value: SSAValue | None) -> Array:
    if (values := constant_value(value) if value else np.zeros((), np.int32)) is None:
        raise Unsuitable
    return values


def float_matmul(plan: Plan, op: MatMulOp) -> None:
    """BLAS does the work, on the plan's buffers, so that attention scores are not copied."""
    a, b = map(plan.small_operand, op.operands)
    plan.actions.append(partial(np.matmul, a, b, out=plan.result(op.result)))


def _in_steps(by_tap: Array, element: type[np.integer]) -> Array:
    """`[channel, tap, run]` with zeros that make each run whole steps of four bytes."""
    spare = -by_tap.shape[2] % (4 // np.dtype(element).itemsize)
    return np.pad(by_tap.astype(element, order="C"), [(0, 0), (0, 0), (0, spare)])


def _aligned_copy(words: Array) -> Reach:
    copy = aligned(words.nbytes).view(np.int32).reshape(words.shape)
    copy[...] = words
    return all_of(copy)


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
            return "pairs"
        if self.is_depthwise:
            return "depthwise"
        if by_tap.min() < -128 or by_tap.max() > 127:
            return "words"
        if processor.has_vnni:
            return "bytes"
        is_risky = saturating_pairs(_in_steps(by_tap, np.int8).T)
        extra = 1 - (1 - np.count_nonzero(is_risky) / is_risky.size) ** (2 * processor.lanes)
        return "pairs" if processor.lanes > 4 and extra < _MOST_EXTRA_STEPS else "words"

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
        lanes = _in_steps(by_tap, np.int16 if self.tile.dot in ("words", "depthwise") else np.int8)
        (channels, taps, run), extra = by_tap.shape, np.zeros_like(lanes)
        if self.tile.dot == "pairs" and not self.op.pair_saturation:
            # The second weight of a pair that could saturate moves to a step of its own.
            extra[..., 1::2] = lanes[..., 1::2] * saturating_pairs(lanes.T).T
            lanes -= extra
        panels = np.moveaxis(self._in_panels(lanes.view(np.int32)), 1, -1)
        self.steps, vectors = panels.shape[2], len(panels) * self.tile.vectors
        extra = self._in_panels(extra.view(np.int32)).reshape(vectors, -1, taps, self.steps)
        owners, *self.extra_steps = np.nonzero(extra.any(1))
        band = channels // self._bands
        group, start = np.divmod(np.arange(len(panels)), len(panels) // self._bands)
        start *= self.width
        x_start = start if self.is_depthwise else group * run * np.dtype(self.code).itemsize
        self.layout = np.stack(
            [x_start, group * band + start, np.minimum(band - start, self.width)], 1
        )
        sizes = {"tap_count": taps, "steps": self.steps, "panels": len(panels)}
        return {
            "w": _aligned_copy(panels),
            "extra_w": _aligned_copy(extra[owners, :, *self.extra_steps]),
            "extra_bounds": whole(np.searchsorted(owners, range(vectors + 1)), np.int64),
            "layout": whole(self.layout),
            **sizes,
        }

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
        canvas = canvas_of(plan, x, axes, zero_point, self.code, flip)
        rows, taps = geometry(canvas, axes, self.tapped)
        touched = self.width if self.is_depthwise else 4 * self.steps
        job = plan.kernel(write_product, self.tile).bind(
            blocks(len(rows)) * len(self.layout),
            x=Reach(canvas.view(np.uint8), int(rows[-1] + taps[-1] + self.layout[-1, 0]) + touched),
            y=Reach(plan.result(self.result, self.is_conv), len(rows) * self.channels),
            rows=whole(np.pad(rows, (0, ROWS), "edge")),
            taps=whole(taps),
            extra_taps=whole(taps[self.extra_steps[0]] + 4 * self.extra_steps[1], np.int64),
            positions=len(rows),
            x_zero_point=zero_point,
            flip=flip,
            **self.arguments,
        )
        plan.actions.append(job)
