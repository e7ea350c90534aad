"""The one kernel behind convolutions and matrix products.

It keeps a tile of output positions by output channels in registers. A position's inputs lie at
`rows[position] + taps[tap]`, in runs that are contiguous, so tables hold all the geometry: any
rank, stride and dilation. Sums wrap in int32 or int64, like the op's.
"""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ...numerics.accumulators import PAIR_RANGE
from .ir import Code, Pointer, Value, Variable, type_of
from .jit import Processor
from .rescales import Emitters, Fixed, Float, Load
from .vectors import SEGMENT, interleaved, joined, narrowed, packed, store_first

Totals: TypeAlias = list[list[Variable]]
"""By row and vector."""
ROWS = 6
_TILES_PER_TASK = 8
_ROWS_PER_TASK = _TILES_PER_TASK * ROWS
_MOST_SINGLE_ROWS = 2
"""A tile for so few leftover positions would waste more than taking them one by one."""


@dataclass(frozen=True)
class Tile:
    dot: Literal["bytes", "pairs", "words", "depthwise", "taps"]
    """One int32 lane sums four uint8 x int8 products, or those as two pairs that saturate int16, or
    two int16 products. In a depthwise layer it takes one product, or four taps of uint8 x int8."""
    vectors: int
    lanes: int
    rescale: Fixed | Float | None
    codes: str = "uint8"
    """Or int16. The other signedness is flipped to these."""
    sums: str = "int32"
    prefetches: bool = False
    """For few positions and many weights: each tile asks for its share of the next panel."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def _pair_sums(products: Value) -> Value:
    lanes = products.type.lanes
    return products.pick([*range(0, lanes, 2)]) + products.pick([*range(1, lanes, 2)])


def dot_words(total: Value, x: Value, w: Value, processor: Processor) -> Value:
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
        return dot_words(total, x, w, processor)
    x, w = x.view(np.uint8), w.view(np.int8)
    if dot == "bytes":
        return code.call(f"llvm.x86.avx512.vpdpbusd.{type.lanes * 32}", type, total, x, w)
    if name := {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw"}.get(type.lanes):
        pairs = code.call(f"llvm.x86.{name}", type_of(np.int16, 2 * type.lanes), x, w)
    else:
        sums = _pair_sums(x.to(np.int32) * w.to(np.int32))
        pairs = sums.at_least(PAIR_RANGE[0]).at_most(PAIR_RANGE[1]).to(np.int16)
    return dot_words(total, pairs, pairs.like(1), processor)


def _accumulate_taps(
    code: Code, tile: Tile, totals: Totals, rows: list[Pointer], panel: Value, processor: Processor
) -> None:
    """Four taps are interleaved, which leaves the channels in `packed_order`.

    A tap that is left over is only put in that order: three of each lane's weights are 0.
    """
    taps, count = code.array("taps", np.int64), code.size("tap_count")
    fours, w = count // 4, code.array("w", np.int32) + panel * code.size("steps") * tile.width

    def four_taps(row: Pointer, step: Value) -> list[Value]:
        a, b, c, d = ((row + taps[step * 4 + i]).load(tile.width) for i in range(4))
        halves = zip(interleaved(a, b), interleaved(c, d), strict=True)
        return [x for ab, cd in halves for x in interleaved(ab.view(np.int16), cd.view(np.int16))]

    def one_tap(row: Pointer, step: Value) -> list[Value]:
        order = np.arange(tile.width).reshape(-1, 4, SEGMENT // 4).swapaxes(1, 2).ravel()
        return [(row + taps[step + fours * 3]).load(tile.width).pick(order.tolist())] * 4

    for read, start, stop in ((four_taps, 0, fours), (one_tap, fours, code.size("steps"))):
        with code.loop(start, stop) as step:
            columns = [(w + step * tile.width + v * tile.lanes).load(tile.lanes) for v in range(4)]
            for sums, xs in zip(totals, [read(row, step) for row in rows], strict=True):
                for total, x, column in zip(sums, xs, columns, strict=True):
                    total.set(_dot("bytes", total.value, x, column, processor))


@contextmanager
def _in_int32(
    code: Code, tile: Tile, totals: Totals, start: Value, stop: Value
) -> Generator[tuple[Totals, Value, Value]]:
    """Gives int32 sums and a range of steps. For int64 sums, that is a piece that cannot wrap."""
    if tile.sums == "int32":
        yield totals, start, stop
        return
    with code.loop(start, stop, length := code.size("safe_steps")) as first:
        zero = code.constant(0, type_of(np.int32, tile.lanes))
        pieces = [[code.variable(zero) for _ in line] for line in totals]
        yield pieces, first, (first + length).at_most(stop)
        for total, piece in zip(chain(*totals), chain(*pieces), strict=True):
            total.set(total.value + piece.value.to(np.int64))


def _accumulate(
    code: Code,
    processor: Processor,
    tile: Tile,
    totals: Totals,
    rows: list[Pointer],
    panel: Value,
    first: Value,
) -> None:
    """`spans` holds the range of taps and of steps outside which the rows have only zeros."""
    spans = code.array("spans", np.int64) + first // ROWS * 4
    lanes, steps, tap_count = tile.lanes, code.size("steps"), code.size("tap_count")
    vectors, width = range(tile.vectors), tile.width

    def step(totals: Totals, offset: Value, weights: Pointer, vectors: Sequence[int]) -> None:
        columns = {v: (weights + index * lanes).load(lanes) for index, v in enumerate(vectors)}
        for row, sums in zip(rows, totals, strict=True):
            for v, column in columns.items():
                if tile.dot == "depthwise":  # The upper int16 of each weight is 0.
                    x = ((row + offset).view(tile.codes) + v * lanes).load(lanes).to(np.int32)
                else:
                    x = (row + offset).view(np.int32).load().splat(lanes)
                sums[v].set(_dot(tile.dot, sums[v].value, x, column, processor))

    taps, w = (
        code.array("taps", np.int64),
        code.array("w", np.int32) + panel * tap_count * steps * width,
    )
    if tile.dot == "depthwise":
        with (
            _in_int32(code, tile, totals, spans[0], spans[1]) as (sums, *ends),
            code.loop_at_least_once(*ends) as tap,
        ):
            step(sums, taps[tap], w + tap * width, vectors)
        return
    share = (panel + 1) % code.size("panels") * _TILES_PER_TASK + first // ROWS % _TILES_PER_TASK
    ahead = code.array("w", np.int32) + share * steps * (width // _TILES_PER_TASK)
    with code.loop_at_least_once(spans[0], spans[1]) as tap:
        start = taps[tap]
        with (
            _in_int32(code, tile, totals, spans[2], spans[3]) as (sums, *ends),
            code.loop_at_least_once(*ends) as k,
        ):
            if tile.prefetches:
                (ahead + k * (width // _TILES_PER_TASK)).prefetch()
            step(sums, start + k * 4, w + (tap * steps + k) * width, vectors)
    for v in vectors if tile.dot == "pairs" else ():
        bounds = code.array("extra_bounds", np.int64) + panel * tile.vectors + v
        with code.loop(bounds[0], bounds[1]) as k:
            w = code.array("extra_w", np.int32) + k * lanes
            step(totals, code.array("extra_taps", np.int64)[k], w, [v])


def blocks(positions: int) -> int:
    """The last block also takes what is less than a tile, so the weights are not read for that."""
    return max((positions - ROWS) // _ROWS_PER_TASK + 1, 1)


def _loads(code: Code, tile: Tile, panel: Value) -> list[Load]:
    def load(name: str, dtype: DTypeLike, vector: int) -> Value:
        return (code.array(name, dtype) + panel * tile.width + vector * tile.lanes).load(tile.lanes)

    return [partial(load, vector=vector) for vector in range(tile.vectors)]


def write_product(code: Code, processor: Processor, tile: Tile) -> None:
    """A task is a block of positions and a panel: `vectors` vectors of one group's channels.

    A position's results go to `places[position]`. Rows in doubt are done again after the block.
    """
    positions, panels, places = (
        code.size("positions"),
        code.size("panels"),
        code.array("places", np.int64),
    )
    doubted_sums = code.scratch(np.int32, (_ROWS_PER_TASK + ROWS) * tile.width)
    doubted_places = code.scratch(np.int64, _ROWS_PER_TASK + ROWS)
    zero_point = code.array("x_zero_point", tile.codes)[0] ^ code.size("flip").to(tile.codes)
    with code.loop(code.begin, code.end) as task:
        panel, first = task % panels, task // panels * _ROWS_PER_TASK
        x_start, y_start, columns = (
            code.array("layout", np.int64)[panel * 3 + i] for i in range(3)
        )
        left = positions - first
        count = left.where(left < _ROWS_PER_TASK + ROWS, _ROWS_PER_TASK)
        tiled = (count + (ROWS - 1 - _MOST_SINGLE_ROWS)) // ROWS * ROWS
        loads, doubts = _loads(code, tile, panel), code.variable(code.index(0))
        emit = Emitters(lambda row: (joined(row), None))
        if tile.rescale:
            emit = tile.rescale.prepare(loads, packed if tile.dot == "taps" else narrowed)

        def store(values: Value, place: Value) -> None:
            if values.type.dtype == np.uint8:
                values ^= code.size("y_flip").to(np.uint8)
            y = code.array("y", values.type.dtype) + y_start
            store_first(processor, values, y + place, columns)

        def finish(sums: list[Value], place: Value) -> None:
            values, is_in_doubt = emit.quick(sums)
            store(values, place)
            if is_in_doubt:
                with code.when(is_in_doubt, likely=False):
                    (doubted_sums + doubts.value * tile.width).store(joined(sums))
                    doubted_places[doubts.value] = place
                    doubts.set(doubts.value + 1)

        # Raw codes are multiplied, and the zero point's share is taken off beforehand.
        starts = [
            load("bias", tile.sums) - load("w_sums", tile.sums) * zero_point.to(tile.sums)
            for load in loads
        ]
        # Interleaving taps needs the registers of half the rows.
        heights = ((0, tiled, ROWS), (tiled, count, 1))
        for start, stop, height in ((0, count, ROWS // 2),) if tile.dot == "taps" else heights:
            with code.loop(first + start, first + stop, height) as row:
                offsets = [code.array("rows", np.int64)[row + r] for r in range(height)]
                rows = [code.array("x", np.uint8) + x_start + offset for offset in offsets]
                totals = [[code.variable(start) for start in starts] for _ in rows]
                if tile.dot == "taps":
                    _accumulate_taps(code, tile, totals, rows, panel, processor)
                else:
                    _accumulate(code, processor, tile, totals, rows, panel, row)
                for r, line in enumerate(totals):
                    finish([total.value for total in line], places[row + r])
        if emit.exact:
            with code.loop(0, doubts.value) as n:
                sums = doubted_sums + n * tile.width
                vectors = [(sums + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]
                store(emit.exact(vectors), doubted_places[n])
