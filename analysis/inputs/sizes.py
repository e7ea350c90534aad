"""Choosing the sizes that a model leaves open, so that its ops accept them."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple, TypeAlias

import numpy as np

from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.elementwise import CastOp
from ...dialects.onnx.indexing import GatherOp
from ...dialects.onnx.movement import ConcatOp, ReshapeOp
from ...dialects.program import Port
from ...dialects.tensors import shape_of
from ...errors import Error
from ...interpreter import evaluate
from .trial import Outcome

BATCH, LENGTH = 2, 32
_USUAL = (64, 224, 16, 8, 4, 128, 256, 28, 48, 96, 240, 299, 384, 512, 640, 3, 2)
_LARGEST, _MOST_TRIALS, _MOST_WORK = 1 << 16, 500, 1 << 30


class Unnamed(NamedTuple):
    """A dimension without a symbol, or an element of an input that holds sizes."""

    port: str
    place: int


Size: TypeAlias = str | Unnamed
Sizes: TypeAlias = dict[Size, int]


def open_sizes(port: Port) -> dict[int, Size]:
    """The size of each dynamic axis."""
    symbols = port.dims or ("",) * len(port.shape)
    dynamic = [axis for axis, size in enumerate(port.shape) if size is None]
    return {axis: symbols[axis] or Unnamed(port.name, axis) for axis in dynamic}


def shape_with(port: Port, sizes: Sizes) -> tuple[int, ...]:
    names = open_sizes(port)
    return tuple(sizes[names[i]] if size is None else size for i, size in enumerate(port.shape))


def first_guess(ports: Sequence[Port]) -> Sizes:
    sizes: Sizes = {}
    for port in sorted(ports, key=lambda port: len(port.shape) == 1):
        for axis, name in open_sizes(port).items():
            sizes.setdefault(name, BATCH if axis == 0 and len(port.shape) > 1 else LENGTH)
    symbols = [name for name in sizes if isinstance(name, str)]
    if any("past" in name for name in symbols):
        # A mask covers the cache and the new tokens. Exporters write "past + 1" for any number.
        sizes |= {name: 2 * LENGTH for name in symbols if "+" in name or "total" in name}
    return sizes


def fit(
    ports: Sequence[Port], guess: Sizes, run: Callable[[Sizes], Outcome]
) -> tuple[Sizes, Outcome]:
    """Sizes with which `run` succeeds. It always mends the attempt that got furthest."""
    first = run(guess)
    if not first.failed:
        return guess, first
    tried, work = {tuple(guess.values())}, 0
    queue = [(-len(first.shapes), 0, _changes(ports, guess, first))]
    while queue and len(tried) < _MOST_TRIALS and work < _MOST_WORK:
        sizes = next(queue[0][-1], None)
        if sizes is None:
            heapq.heappop(queue)
        elif tuple(sizes.values()) not in tried and _is_modest(ports, sizes, guess):
            tried.add(tuple(sizes.values()))
            outcome = run(sizes)
            if not outcome.failed:
                return sizes, outcome
            work += outcome.work
            changes = _changes(ports, sizes, outcome)
            heapq.heappush(queue, (-len(outcome.shapes), len(tried), changes))
    raise Error(f"{first.error}; no sizes for seeded inputs fit this model, so pass --input")


def _is_modest(ports: Sequence[Port], sizes: Sizes, guess: Sizes) -> bool:
    def elements(sizes: Sizes) -> int:
        return sum(math.prod(shape_with(port, sizes)) for port in ports)

    return elements(sizes) <= max(1 << 22, 4 * elements(guess))


def _groups(ports: Sequence[Port], sizes: Sizes) -> list[list[Size]]:
    """Sizes that may have to change together: an image's sides, one axis of all inputs, or all."""
    axes = [open_sizes(port) for port in ports]
    sides = [[name for axis, name in names.items() if axis > 1] for names in axes]
    sides += [[name for axis, name in names.items() if axis > 0] for names in axes]
    places = sorted({axis for names in axes for axis in names}, reverse=True)
    across = [[names[axis] for names in axes if axis in names] for axis in places]
    equal = [[name for name in sizes if sizes[name] == n] for n in sorted({*sizes.values()})]
    alone = [[name] for name in sorted(sizes, key=sizes.__getitem__)[::-1]]
    groups = [*(group for group in sides if len(group) > 1), *alone, *across, *equal]
    return [
        list(group) for group in dict.fromkeys(tuple(dict.fromkeys(g)) for g in groups) if group
    ]


def _wanted(outcome: Outcome) -> list[tuple[int, int]]:
    """Pairs of a size that the failing op got, and one that it may have wanted in its place."""
    assert outcome.failed
    shapes = [outcome.shapes[value] for value in outcome.failed.operands]
    for value in outcome.failed.parameters:
        array = constant_value(value)
        if array is not None and array.dtype.kind == "i" and array.ndim == 1 and array.size <= 8:
            shapes.append(tuple(max(size, 1) for size in array.tolist()))
    pairs: list[tuple[int, int]] = []
    if isinstance(outcome.failed, GatherOp) and shapes[0]:  # Positions must fit their table.
        pairs += [
            (size, shapes[0][outcome.failed.axis % len(shapes[0])]) for size in shapes[1][-1:]
        ]
    for got, other in permutations(shapes[:4], 2):
        pairs += zip(reversed(got), reversed(other), strict=False)
    for got, other in permutations(shapes[:4], 2):
        pairs += [(a, b) for a in got for b in other]
        pairs += [(math.prod(got[axis:]), math.prod(other[axis:])) for axis in (0, 1)]
    return [(a, b) for a, b in dict.fromkeys(pairs) if a != b and a > 0 and b > 1]


def _changes(ports: Sequence[Port], sizes: Sizes, outcome: Outcome) -> Iterator[Sizes]:
    """Other sizes to try, the likeliest first. A size of 1 hides faults, so it comes late."""
    groups, pairs = _groups(ports, sizes), _wanted(outcome)

    def matched(size: int, count: int) -> list[float]:
        return [wanted for got, wanted in pairs if got == size]

    def scaled(size: int, count: int) -> list[float]:
        return [size * (wanted / got) ** (1 / n) for got, wanted in pairs for n in (count, 1)]

    def shifted(size: int, count: int) -> list[float]:
        return [size + wanted - got for got, wanted in pairs]

    def with_size(group: list[Size], size: int) -> Sizes:
        return sizes | dict.fromkeys(group, size)

    for rule in (matched, scaled, shifted):
        for group in groups:
            found = rule(sizes[group[0]], len(group))
            whole = [round(n) for n in found if 1 < n <= _LARGEST and math.isclose(n, round(n))]
            yield from (with_size(group, size) for size in list(dict.fromkeys(whole))[:6])
        if rule is matched:
            yield from (with_size(group, 1) for group in groups if sizes[group[0]] == BATCH)
    for size in (*_USUAL, 1):
        yield from (with_size(group, size) for group in groups)


def declared_sizes(port: Port) -> dict[int, int]:
    """The elements of an input that end in the shape of a Reshape whose result has fixed sizes."""
    shape = shape_with(port, {})
    # Element `i` is followed as `-2 - i`, which no shape holds.
    marks = (-2 - np.arange(math.prod(shape))).reshape(shape).astype(port.dtype)
    found, pending = dict[int, int](), [(port.value, marks)]
    while pending:
        value, marks = pending.pop()
        for op in (use.operation for use in value.uses):
            if isinstance(op, ReshapeOp) and op.shape is value:
                pairs = zip(marks.ravel().tolist(), shape_of(op.result), strict=False)
                found |= {-2 - int(mark): size for mark, size in pairs if size and mark < -1}
            elif isinstance(op, CastOp | ConcatOp | GatherOp):
                operands = [marks if x is value else constant_value(x) for x in op.operands]
                if all(x is not None for x in operands):
                    with suppress(Error):
                        pending.append((op.result, evaluate(op, operands)[0]))
    return found
