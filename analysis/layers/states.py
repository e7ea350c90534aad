"""The states of a recurrent layer that another stack's results show.

An LSTM gives its hidden state at every time, so each step can start from that stack's own.
"""

from collections.abc import Container, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx.control import ScanOp
from ...dialects.onnx.indexing import SplitOp
from ...dialects.onnx.logic import WhereOp
from ...dialects.onnx.movement import Movement, PadOp
from ...dialects.terminator import yielded
from ...interpreter import evaluate
from ...interpreter.registry import prepare
from ...numerics.arrays import Array
from .split import Values


class State(NamedTuple):
    """A carried value of a Scan that is also stacked."""

    carried: int
    stacked: SSAValue
    where: SSAValue | None
    """The body's condition for the two being the same, such as that a sequence has not ended."""


class Shown(NamedTuple):
    """Another stack's values of a state after each run of the body, along the first axis."""

    state: State
    values: Array
    is_known: Array


def states_of(op: Op) -> Iterator[State]:
    if not isinstance(op, ScanOp):
        return
    gives = [*map(_chosen, yielded(op.bodies[0]))]
    carried, rows = gives[: op.carried], gives[op.carried :]
    for row, stacked in zip(rows, op.results[op.carried :], strict=True):
        if row in carried:
            yield State(carried.index(row), stacked, row[1])


def _chosen(value: SSAValue) -> tuple[SSAValue, SSAValue | None]:
    op = value.owner
    return (op.a, op.condition) if isinstance(op, WhereOp) else (value, None)


def showing(op: Op, among: Container[SSAValue]) -> list[SSAValue]:
    """The nearest of these values that hold the op's states, moved in some way."""
    found = [state.stacked for state in states_of(op)]
    for value in found:
        for user in () if value in among else (use.operation for use in value.uses):
            if _only_moves(user) and value in user.data:
                found += [result for result in user.results if result not in found]
    return [value for value in found if value in among]


def _only_moves(op: object) -> TypeGuard[Movement]:
    return isinstance(op, Movement) and not isinstance(op, PadOp)


def shown_states(op: Op, written: Values, seen: Mapping[SSAValue, Array]) -> Iterator[Shown]:
    """`written` holds the op's results, and `seen` are the other stack's values."""
    for state in states_of(op):
        assert isinstance(op, ScanOp)
        own = written[state.stacked]
        values, is_known = own.flatten(), np.zeros(own.size, bool)
        origins = _Origins(state.stacked, written)
        for holder in showing(op, seen):
            if (places := origins.of(holder)) is not None and places.shape == seen[holder].shape:
                values[places[places >= 0]] = seen[holder][places >= 0]
                is_known[places[places >= 0]] = True
        axis, backwards = op.output_ways[op.results.index(state.stacked) - op.carried]
        is_known &= np.isfinite(values)
        arrays = (np.moveaxis(x.reshape(own.shape), axis, 0) for x in (values, is_known))
        yield Shown(state, *(x[::-1] if backwards else x for x in arrays))


class _Origins:
    """Follows the elements of one tensor through moves, by moving their numbers."""

    def __init__(self, source: SSAValue, written: Values) -> None:
        self._source, self._written = source, written
        self._array = cache(self._computed)

    def of(self, value: SSAValue) -> Array | None:
        """The flat index in the source of each element, or -1."""
        try:
            return self._moved(value)
        except KeyError:  # A move reads what is not at hand.
            return None

    def _moved(self, value: SSAValue) -> Array:
        op = value.owner
        if value is self._source:
            return np.arange(self._array(value).size).reshape(self._array(value).shape)
        if not _only_moves(op):
            return np.full(self._array(value).shape, -1)
        operands = (x and (self._moved if x in op.data else self._array)(x) for x in op.inputs)
        moved: Any = prepare(op)(*operands)
        return np.asarray(moved[op.results.index(value)] if isinstance(op, SplitOp) else moved)

    def _computed(self, value: SSAValue) -> Array:
        if value in self._written or not isinstance(op := value.owner, Op):
            return self._written[value]
        return evaluate(op, [x and self._array(x) for x in op.inputs])[op.results.index(value)]
