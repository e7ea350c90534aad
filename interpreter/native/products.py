"""The one kernel behind convolutions and matrix products.

It keeps a tile of output positions by output channels in registers. A position's inputs lie at
`rows[position] + taps[tap]`, in runs that are contiguous, so tables hold all the geometry: any
rank, stride and dilation. Sums wrap in int32, like the op's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from ...numerics.accumulators import PAIR_RANGE
from .ir import Code, Pointer, Value, Variable, type_of
from .jit import Processor
from .rescales import Fixed, Float

ROWS = 6
_ROWS_PER_TASK = 8 * ROWS
_MOST_SINGLE_ROWS = 2
"""A tile for so few leftover positions would waste more than taking them one by one."""


@dataclass(frozen=True)
class Tile:
    dot: Literal["bytes", "pairs", "words", "depthwise"]
    """One int32 lane sums four uint8 x int8 products, or those as two pairs that saturate int16, or
    two int16 products, or one of each channel."""
    vectors: int
    rescale: Fixed | Float | None


def _pair_sums(products: Value) -> Value:
    lanes = products.type.lanes
    return products.pick([*range(0, lanes, 2)]) + products.pick([*range(1, lanes, 2)])


def _dot_words(total: Value, x: Value, w: Value, processor: Processor) -> Value:
    code, type = total.code, total.type
    if processor.has_vnni:
        return code.call(
            f"llvm.x86.avx512.vpdpwssd.{type.lanes * 32}",
            type,
            total,
            x.view(np.int16),
            w.view(np.int16),
        )
    x, w = x.view(np.int16), w.view(np.int16)
    if name := {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd"}.get(type.lanes):
        return total + code.call(f"llvm.x86.{name}", type, x, w)
    return total + _pair_sums(x.to(np.int32) * w.to(np.int32))


def _dot(dot: str, total: Value, x: Value, w: Value, processor: Processor) -> Value:
    code, type = total.code, total.type
    if dot in ("words", "depthwise"):
        return _dot_words(total, x, w, processor)
    x, w = x.view(np.uint8), w.view(np.int8)
    if dot == "bytes":
        return code.call(f"llvm.x86.avx512.vpdpbusd.{type.lanes * 32}", type, total, x, w)
    if name := {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw"}.get(type.lanes):
        pairs = code.call(f"llvm.x86.{name}", type_of(np.int16, 2 * type.lanes), x, w)
    else:
        sums = _pair_sums(x.to(np.int32) * w.to(np.int32))
        pairs = sums.at_least(PAIR_RANGE[0]).at_most(PAIR_RANGE[1]).to(np.int16)
    return _dot_words(total, pairs, pairs.like(1), processor)


def _accumulate(
    code: Code,
    processor: Processor,
    tile: Tile,
    totals: list[list[Variable]],
    rows: list[Pointer],
    panel: Value,
) -> None:
    lanes, steps, tap_count = processor.lanes, code.size("steps"), code.size("tap_count")
    vectors, width = range(tile.vectors), tile.vectors * lanes

    def step(offset: Value, weights: Pointer, vectors: Sequence[int]) -> None:
        columns = {v: (weights + index * lanes).load(lanes) for index, v in enumerate(vectors)}
        for row, sums in zip(rows, totals, strict=True):
            for v, column in columns.items():
                if tile.dot == "depthwise":  # The upper int16 of each lane is 0.
                    x = (row + offset + v * lanes).load(lanes).to(np.int32)
                else:
                    x = (row + offset).view(np.int32).load().splat(lanes)
                sums[v].set(_dot(tile.dot, sums[v].value, x, column, processor))

    with code.loop(0, tap_count) as tap:
        start = code.array("taps", np.int64)[tap]
        w = code.array("w", np.int32) + (panel * tap_count + tap) * steps * width
        if tile.dot == "depthwise":
            step(start, w, vectors)
        else:
            with code.loop(0, steps) as k:
                step(start + k * 4, w + k * width, vectors)
    for v in vectors if tile.dot == "pairs" else ():
        bounds = code.array("extra_bounds", np.int64) + panel * tile.vectors + v
        with code.loop(bounds[0], bounds[1]) as k:
            w = code.array("extra_w", np.int32) + k * lanes
            step(code.array("extra_taps", np.int64)[k], w, [v])


def _store(code: Code, values: Value, target: Pointer, count: Value) -> None:
    """The first `count` lanes."""
    with code.when(count >= values.type.lanes):
        target.store(values)
    with code.when(count < values.type.lanes, likely=False):
        spill = code.scratch(target.dtype, values.type.lanes)
        spill.store(values)
        size, plain = count * target.dtype.itemsize, code.constant(0, type_of(np.bool_))
        code.call("llvm.memcpy.p0.p0.i64", None, target, spill, size, plain)


def blocks(positions: int) -> int:
    """The last block also takes what is less than a tile, so the weights are not read for that."""
    return max((positions - ROWS) // _ROWS_PER_TASK + 1, 1)


def write_product(code: Code, processor: Processor, tile: Tile) -> None:
    """A task is a block of positions and a panel: `vectors` vectors of one group's channels."""
    lanes, width = processor.lanes, tile.vectors * processor.lanes
    positions, panels = code.size("positions"), code.size("panels")
    finished = code.scratch(np.int32, (_ROWS_PER_TASK + ROWS) * width)
    y = code.array("y", np.uint8 if tile.rescale else np.int32)
    zero_point = code.array("x_zero_point", np.uint8)[0] ^ code.size("flip").to(np.uint8)
    with code.loop(code.begin, code.end) as task:
        panel, first = task % panels, task // panels * _ROWS_PER_TASK
        x_start, y_start, columns = (
            code.array("layout", np.int64)[panel * 3 + i] for i in range(3)
        )
        left = positions - first
        count = left.where(left < _ROWS_PER_TASK + ROWS, _ROWS_PER_TASK)
        tiled = (count + (ROWS - 1 - _MOST_SINGLE_ROWS)) // ROWS * ROWS

        def parameter(name: str, dtype: DTypeLike, column: Value | int, lanes: int) -> Value:
            return (code.array(name, dtype) + panel * width + column).load(lanes)

        # Raw codes are multiplied, and the zero point's share is taken off beforehand.
        starts = [
            parameter("bias", np.int32, c, lanes)
            - parameter("w_sums", np.int32, c, lanes) * zero_point.to(np.int32)
            for c in range(0, width, lanes)
        ]
        for start, stop, height in ((0, tiled, ROWS), (tiled, count, 1)):
            with code.loop(start, stop, height) as row:
                offsets = [code.array("rows", np.int64)[first + row + r] for r in range(height)]
                rows = [code.array("x", np.uint8) + x_start + offset for offset in offsets]
                totals = [[code.variable(start) for start in starts] for _ in rows]
                _accumulate(code, processor, tile, totals, rows, panel)
                for index, total in enumerate(total for line in totals for total in line):
                    (finished + row * width + index * lanes).store(total.value)
        chunk = min(width, 16)  # As bytes, it fills a register.
        with code.loop(0, columns, chunk) as column:
            load = partial(parameter, column=column, lanes=chunk)
            rescale = tile.rescale and tile.rescale.prepare(load)
            with code.loop(0, count) as row:
                sums = (finished + row * width + column).load(chunk)
                target = y + (first + row) * code.size("channels") + y_start + column
                _store(code, rescale(sums) if rescale else sums, target, columns - column)
