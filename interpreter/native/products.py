"""The one kernel behind convolutions and matrix products.

It keeps a tile of output positions by output channels in registers. A position's inputs lie at
`rows[position] + taps[tap]`, in runs that are contiguous, so tables hold all the geometry: any
rank, stride and dilation. Sums wrap in int32, like the op's.
"""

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
ROWS_PER_TASK = 8 * ROWS


@dataclass(frozen=True)
class Tile:
    dot: Literal["bytes", "saturating", "words", "depthwise"]
    """One int32 lane sums four uint8 x int8 products, or two int16 ones, or one of each channel."""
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
    w: Pointer,
) -> None:
    lanes, steps = processor.lanes, code.size("steps")

    def step(offset: Value, weights: Pointer) -> None:
        columns = [(weights + v * lanes).load(lanes) for v in range(tile.vectors)]
        for row, sums in zip(rows, totals, strict=True):
            for v, (column, total) in enumerate(zip(columns, sums, strict=True)):
                if tile.dot == "depthwise":  # The upper int16 of each lane is 0.
                    x = (row + offset + v * lanes).load(lanes).to(np.int32)
                else:
                    x = (row + offset).view(np.int32).load().splat(lanes)
                total.set(_dot(tile.dot, total.value, x, column, processor))

    with code.loop(0, code.size("tap_count")) as tap:
        start = code.array("taps", np.int64)[tap]
        if tile.dot == "depthwise":
            step(start, w + tap * (tile.vectors * lanes))
        else:
            with code.loop(0, steps) as k:
                step(start + k * 4, w + (tap * steps + k) * (tile.vectors * lanes))


def _store(code: Code, values: Value, target: Pointer, count: Value) -> None:
    """The first `count` lanes."""
    with code.when(count >= values.type.lanes):
        target.store(values)
    with code.when(count < values.type.lanes):
        spill = code.scratch(target.dtype, values.type.lanes)
        spill.store(values)
        size, plain = count * target.dtype.itemsize, code.constant(0, type_of(np.bool_))
        code.call("llvm.memcpy.p0.p0.i64", None, target, spill, size, plain)


def write_product(code: Code, processor: Processor, tile: Tile) -> None:
    """A task is a block of positions and a panel: `vectors` vectors of one group's channels."""
    lanes, width = processor.lanes, tile.vectors * processor.lanes
    positions, panels = code.size("positions"), code.size("panels")
    finished = code.scratch(np.int32, ROWS * width)
    y = code.array("y", np.uint8 if tile.rescale else np.int32)
    zero_point = (code.array("x_zero_point", np.uint8)[0] ^ code.size("flip").to(np.uint8)).to(
        np.int32
    )
    with code.loop(code.begin, code.end) as task:
        panel, first = task % panels, task // panels * ROWS_PER_TASK
        x_start, y_start, columns = (
            code.array("layout", np.int64)[panel * 3 + i] for i in range(3)
        )
        w = code.array("w", np.int32) + panel * code.size("tap_count") * code.size("steps") * width
        last = (first + ROWS_PER_TASK).at_most(positions)

        def parameter(name: str, dtype: DTypeLike, column: Value | int) -> Value:
            return (code.array(name, dtype) + panel * width + column).load(lanes)

        # Raw codes are multiplied, and the zero point's share is taken off beforehand.
        starts = [
            parameter("bias", np.int32, c) - parameter("w_sums", np.int32, c) * zero_point
            for c in range(0, width, lanes)
        ]
        with code.loop(first, last, ROWS) as position:
            offsets = [code.array("rows", np.int64)[position + r] for r in range(ROWS)]
            rows = [code.array("x", np.uint8) + x_start + offset for offset in offsets]
            totals = [[code.variable(start) for start in starts] for _ in rows]
            _accumulate(code, processor, tile, totals, rows, w)
            for index, total in enumerate(total for row in totals for total in row):
                (finished + index * lanes).store(total.value)
            with code.loop(0, columns, lanes) as column:
                rescale = tile.rescale and tile.rescale.prepare(partial(parameter, column=column))
                with code.loop(0, (last - position).at_most(ROWS)) as row:
                    sums = (finished + row * width + column).load(lanes)
                    target = y + (position + row) * code.size("channels") + y_start + column
                    _store(
                        code,
                        rescale(sums).to(np.uint8) if rescale else sums,
                        target,
                        columns - column,
                    )
