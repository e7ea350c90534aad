"""The end of the product kernel: from sums in registers to results in memory."""

import numpy as np

from .ir import Pointer, Value, type_of
from .jit import Processor
from .rescales import Emitters, Load
from .tiles import ROWS, ROWS_PER_TASK, Tile
from .vectors import joined, narrowed, packed, store_first


class Results:
    """Rescales and stores a task's sums. Rows in doubt are done again at its end."""

    def __init__(
        self,
        processor: Processor,
        tile: Tile,
        loads: list[Load],
        first: Value,
        start: Value,
        columns: Value,
    ) -> None:
        code, capacity = first.code, (ROWS_PER_TASK + ROWS) * tile.width
        self._code, self._tile, self._first, self._columns = code, tile, first, columns
        self._processor = processor
        self._y = code.array("y", np.uint8 if tile.rescale else tile.sums) + start
        # Without masked stores, the rows of a panel that is not full wait here.
        self._waiting = None if processor.has_masks else code.scratch(self._y.dtype, capacity)
        self._together = 2 if tile.rescale and tile.vectors <= 2 else 1
        """So many rows are narrowed to bytes at once."""
        self._emit = Emitters(lambda sums: (joined(sums), None))
        if tile.rescale:
            narrow = packed if tile.interleaves else narrowed
            self._emit = tile.rescale.prepare(loads * self._together, narrow)
        self._doubts = code.variable(code.index(0))
        self._doubted_rows = code.scratch(np.int64, (ROWS_PER_TASK + ROWS) * self._together)
        self._doubted_sums = code.scratch(np.int32, capacity * self._together)

    def _target(self, row: Value) -> Pointer:
        return self._y + self._code.array("places", np.int64)[row]

    def _store(self, values: Value, rows: list[Value]) -> None:
        width = self._tile.width
        if self._tile.rescale:
            values ^= self._code.size("y_flip").to(np.uint8)
        for n, row in enumerate(rows):
            line = values.pick([*range(n * width, (n + 1) * width)])
            if self._waiting:
                waiting = self._waiting + (row - self._first) * width
                waiting.where(self._columns < width, self._target(row)).store(line)
            else:
                store_first(self._processor, line, self._target(row), self._columns)

    def add(self, first: Value, lines: list[list[Value]]) -> None:
        for start in range(0, len(lines), self._together):
            numbers = [min(start + n, len(lines) - 1) for n in range(self._together)]
            sums = [vector for n in numbers for vector in lines[n]]
            values, is_in_doubt = self._emit.quick(sums)
            self._store(values, [first + n for n in dict.fromkeys(numbers)])
            if is_in_doubt:
                with self._code.when(is_in_doubt, likely=False):
                    count = self._doubts.value
                    for slot, n in enumerate(numbers):
                        self._doubted_rows[count + slot] = first + n
                    (self._doubted_sums + count * self._tile.width).store(joined(sums))
                    self._doubts.set(count + self._together)

    def finish(self, count: Value) -> None:
        code, width, lanes = self._code, self._tile.width, self._tile.lanes
        if self._emit.exact:
            with code.loop(0, self._doubts.value, self._together) as n:
                starts = range(0, self._together * width, lanes)
                sums = [(self._doubted_sums + n * width + start).load(lanes) for start in starts]
                rows = [self._doubted_rows[n + slot] for slot in range(self._together)]
                self._store(self._emit.exact(sums), rows)
        if self._waiting:
            with code.when(self._columns < width), code.loop(0, count) as n:
                size, plain = (
                    self._columns * self._y.dtype.itemsize,
                    code.constant(0, type_of(np.bool_)),
                )
                target, line = self._target(self._first + n), self._waiting + n * width
                code.call("llvm.memcpy.p0.p0.i64", None, target, line, size, plain)
