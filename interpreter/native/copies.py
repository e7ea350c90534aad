"""Kernels that copy a view into a buffer of another layout."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...numerics.arrays import Array
from .ir import Code
from .jit import Job, Processor, Reach, compiled, whole

_TILE = 8


def _write_lines(code: Code, processor: Processor, dtype: str) -> None:
    length = code.size("length")
    with code.loop(code.begin, code.end) as line:
        starts = code.array("starts", np.int64) + line * 2
        x, y = code.array("x", dtype) + starts[0], code.array("y", dtype) + starts[1]
        with code.loop(0, length, _TILE) as start:
            first = start.at_most(length - _TILE)  # The last vector overlaps the one before.
            (y + first).store((x + first).load(_TILE))


def _write_transpose(code: Code, processor: Processor, dtype: str) -> None:
    """A task is a matrix. The last tiles overlap those before."""
    height, length, x_step, y_step = map(code.size, ("height", "length", "x_step", "y_step"))
    turns = [start + i for i in range(_TILE) for start in (0, _TILE)]
    with code.loop(code.begin, code.end) as matrix:
        starts = code.array("starts", np.int64) + matrix * 2
        with code.loop(0, length, _TILE) as left, code.loop(0, height, _TILE) as top:
            row, column = top.at_most(height - _TILE), left.at_most(length - _TILE)
            x = code.array("x", dtype) + starts[0] + column * x_step + row
            y = code.array("y", dtype) + starts[1] + row * y_step + column
            lines = [(x + x_step * i).load(_TILE) for i in range(_TILE)]
            for _ in range(_TILE.bit_length() - 1):
                pairs = zip(lines[: _TILE // 2], lines[_TILE // 2 :], strict=True)
                lines = [
                    a.pick(half, b) for a, b in pairs for half in (turns[:_TILE], turns[_TILE:])
                ]
            for i, line in enumerate(lines):
                (y + y_step * i).store(line)


def _write_interleave(code: Code, processor: Processor, dtype: str, channels: int) -> None:
    """A transpose whose rows are too short for tiles, such as the colours of pixels."""
    height, x_step = code.size("height"), code.size("x_step")
    with code.loop(code.begin, code.end) as matrix:
        starts = code.array("starts", np.int64) + matrix * 2
        x, y = code.array("x", dtype) + starts[0], code.array("y", dtype) + starts[1]
        with code.loop(0, height) as i:
            for channel, value in enumerate([x[x_step * c + i] for c in range(channels)]):
                y[i * channels + channel] = value


def table_of_starts(axes: Iterable[tuple[int, Any]], operands: int) -> Array:
    """Each operand's offset at each index, given the axes' sizes and the operands' steps."""
    starts: Array = np.zeros((1, operands), np.int64)
    for size, steps in axes:
        starts = np.add(starts[:, None], np.outer(np.arange(size), steps)).reshape(-1, operands)
    return starts


def copy_job(processor: Processor, target: Array, source: Array) -> Job | None:
    """For a target without gaps, unless the axes that run through memory are too short."""
    if source.itemsize not in (1, 2, 4, 8):
        return None
    unit = source.itemsize
    axes: list[tuple[int, int, int]] = []  # Steps in the target and the source, and the size.
    for y_step, x_step, size in sorted(
        zip(target.strides, source.strides, target.shape, strict=True)
    ):
        y_step, x_step = y_step // unit, x_step // unit
        if axes and x_step == axes[-1][1] * axes[-1][2]:
            axes[-1] = *axes[-1][:2], axes[-1][2] * size
        elif size > 1:
            axes.append((y_step, x_step, size))
    across = next((axis for axis in axes if axis[1] == 1), None)
    if across is None or across[2] < _TILE or min(source.strides) < 0:
        return None
    if (is_short := axes[0][2] < _TILE) and (axes[0][2] > 4 or across != axes[1]):
        return None
    outer = [axis for axis in reversed(axes[1:]) if axis != across]
    starts = table_of_starts([(size, (x_step, y_step)) for y_step, x_step, size in outer], 2)
    write = _write_lines if across == axes[0] else _write_transpose
    write, *variant = (_write_interleave, axes[0][2]) if is_short else (write,)
    return compiled(write, processor, f"uint{8 * unit}", *variant).bind(
        len(starts),
        starts=whole(starts),
        x=Reach(source, sum(x_step * (size - 1) for _, x_step, size in axes) + 1),
        y=Reach(target, target.size),
        length=axes[0][2],
        x_step=axes[0][1],
        height=across[2],
        y_step=across[0],
    )
