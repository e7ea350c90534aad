"""Joining ops that have a formula into chains, each of which is one call of the map kernel."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, broadcasts_to
from .copies import table_of_starts
from .jit import Reach, whole
from .maps import LONGEST_KEPT_ROW, REDUCTIONS, Rows, Term, write_map
from .plan import Plan, Sizes, Unsuitable, in_memory_order, is_channels_last
from .rows import ELEMENTS_PER_TASK

Formula = tuple[Any, ...]
"""Nested `(function, *arguments)` of operands and arrays."""
_LONGEST_CHAIN = 24


def chains_of(ops: Sequence[Op], read_elsewhere: Collection[SSAValue]) -> dict[Op, list[Op]]:
    """By their last op. An op joins a chain that holds all its readers."""
    chains: dict[Op, list[Op]] = {}
    readers: dict[SSAValue, set[Op]] = defaultdict(set)
    for op in reversed(ops):
        last, *others = readers[op.result] or [op]
        if others or op.result in read_elsewhere or len(chains.get(last, ())) >= _LONGEST_CHAIN:
            last = op
        chains.setdefault(last, []).insert(0, op)
        for operand in op.operands:
            readers[operand].add(last)
    return chains


def prefers_channels_last(plan: Plan, values: Sequence[SSAValue | Array], shape: Sizes) -> bool:
    held = (plan.results.get(value) for value in values if isinstance(value, SSAValue))
    return any(x is not None and x.shape == shape and is_channels_last(x) for x in held)


class Chain:
    """Computes the last of some values, given the formula of each."""

    def __init__(self, formulas: dict[SSAValue, Formula]) -> None:
        *_, self._result = formulas
        self._leaves: list[SSAValue | Array] = []
        self._reduced: set[SSAValue] = set()
        """The values along whose rows something is summed."""
        numbers: dict[int, int] = {}  # Leaves count from 0 upwards, and terms from -1 downwards.
        terms: dict[Term, int] = {}

        def number(part: Any, op: Any) -> int:
            if id(part) in numbers:
                return numbers[id(part)]
            if not isinstance(part, tuple):
                self._leaves.append(part)
                return numbers.setdefault(id(part), len(self._leaves) - 1)
            function, *arguments = cast(Formula, part)
            if function in REDUCTIONS:
                self._reduced.add(op.operands[0])
            term = Term(function, tuple(number(argument, op) for argument in arguments))
            return terms.setdefault(term, ~len(terms))

        for value, formula in formulas.items():
            numbers[id(value)] = number((dtype_of(value).name, formula), value.owner)
        count = len(self._leaves)
        self._terms = tuple(
            Term(function, tuple(n if n >= 0 else count + ~n for n in arguments))
            for function, arguments in terms
        )

    def plan(self, plan: Plan) -> None:
        shape = wanted = plan.shapes[self._result]
        if self._reduced:
            length, *others = {plan.shapes[value][-1] for value in self._reduced}
            shape = (*wanted[:-1], length)
            shapes = [plan.shapes[x] if isinstance(x, SSAValue) else x.shape for x in self._leaves]
            if others or not all(broadcasts_to(each, shape) for each in {wanted, *shapes}):
                raise Unsuitable
        channels_last = not self._reduced and prefers_channels_last(plan, self._leaves, shape)
        leaves = [self._leaf(plan, leaf, shape, channels_last) for leaf in self._leaves]
        layouts = tuple((x.shape, x.strides, x.dtype) for x in leaves)
        key = shape, channels_last, bool(self._reduced), layouts
        if key not in plan.tables:
            plan.tables[key] = _rows(leaves, shape, channels_last, bool(self._reduced))
        operands, length, starts, reaches = plan.tables[key]
        rows = Rows(operands, shape != wanted, bool(self._reduced) and length <= LONGEST_KEPT_ROW)
        y = plan.result(self._result, channels_last)
        job = plan.kernel(write_map, self._terms, y.dtype.name, rows).bind(
            len(starts.array),
            length=length,
            starts=starts,
            y=Reach(y, math.prod(wanted)),
            **{f"x{n}": Reach(leaf, reaches[n]) for n, leaf in enumerate(leaves)},
        )
        plan.actions.append(job)

    @staticmethod
    def _leaf(plan: Plan, leaf: SSAValue | Array, shape: Sizes, channels_last: bool) -> Array:
        if not isinstance(leaf, SSAValue):
            return np.asarray(leaf, order="C") if leaf.flags.aligned else leaf.copy()
        held = plan.results.get(leaf)
        is_in_rows = held is not None and held.ndim and held.strides[-1] == held.itemsize
        if held is not None and is_in_rows and min(held.strides) >= 0 and not channels_last:
            return held  # Such as a part of a Split, or heads that are transposed.
        return plan.small_operand(leaf, channels_last and plan.shapes[leaf] == shape)


def _rows(
    leaves: list[Array], sizes: Sizes, channels_last: bool, has_sums: bool
) -> tuple[tuple[tuple[str, bool], ...], int, Reach, list[int]]:
    """The operands as `Rows` has them, a row's length, the table of starts, and their reaches."""
    views = [in_memory_order(np.broadcast_to(leaf, sizes), channels_last) for leaf in leaves]
    shape = np.array(views[0].shape, np.int64)
    steps = np.array([np.array(v.strides, np.int64) // v.itemsize for v in views]) * (shape > 1)
    if has_sums:
        length, varies, shape, steps = sizes[-1], steps[:, -1] == 1, shape[:-1], steps[:, :-1]
    else:
        length, shape, steps = 1, shape[shape > 1], steps[:, shape > 1]
        varies = steps[:, -1] == 1 if len(shape) else np.zeros(len(leaves), bool)
        # The last axes make one row, as far as each operand runs through them or stands still.
        while len(shape) and length < ELEMENTS_PER_TASK and (steps[:, -1] == varies * length).all():
            length, shape, steps = length * int(shape[-1]), shape[:-1], steps[:, :-1]
    count = math.prod(sizes) // length
    if length < 8 and count * length > ELEMENTS_PER_TASK:
        raise Unsuitable  # The tables would outweigh the data.
    starts = table_of_starts(zip(shape, steps.T, strict=True), len(leaves))
    reaches = starts[-1] + np.where(varies, length, 1)  # No step is negative.
    types = ("uint8" if leaf.dtype == np.bool_ else leaf.dtype.name for leaf in leaves)
    return tuple(zip(types, varies.tolist(), strict=True)), length, whole(starts), reaches.tolist()
