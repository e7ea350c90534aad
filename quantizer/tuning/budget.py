"""Meeting an accuracy budget by sparing few layers: rank, bisect, prune, and verify."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.base import Op
from ...dialects.layer import dequantized_grid
from ...dialects.program import entry
from ...errors import Error
from ...numerics.arrays import Array
from ...numerics.distance import decibels
from ..hooked_run import HookedRun, changing
from ..marks import PRODUCTS, activations, range_of
from ..ranges.grids import activation_grid, rounded
from .copies import QuantizedCopy, Rewrite, quantized_copy
from .fidelity import Fidelity, Reference, Run, runner, worst_sqnr

SPARED = "--min-sqnr needs it"
_RANKING_SAMPLES, _SEARCH_SAMPLES = 2, 16
_MOST_TRIALS = 12
"""For pruning, and again for widening."""


@dataclass(frozen=True)
class Plan:
    floats: frozenset[Op] = frozenset()
    wide: frozenset[Op] = frozenset()


@dataclass(frozen=True)
class Outcome:
    model: QuantizedCopy
    fidelity: Fidelity
    budget: float
    before: float
    """The SQNR with no layer spared."""
    spared: dict[Op, str]
    """What each layer was given, the most harmful first."""


def check_budget(budget: object) -> None:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not math.isfinite(budget):
        raise Error(f"--min-sqnr takes a finite number of decibels, not {budget!r}")


class Search:
    def __init__(
        self,
        calibrated: ModuleOp,
        rewrite: Rewrite,
        reference: Reference,
        can_widen: bool,
        tick: Callable[[], object],
    ) -> None:
        self._calibrated, self._rewrite, self._reference = calibrated, rewrite, reference
        self._can_widen, self._tick = can_widen, tick
        self._samples: list[tuple[int, list[Array]]] = []
        self._signal = np.zeros(0)
        self._trials: dict[Plan, list[Array]] = {}

    def meet(self, budget: float) -> Outcome:
        """The returned model is the very one that met the budget on all the samples."""
        model, first = self._verify(Plan())
        before, layers = first.sqnr, list(model.layers)
        if before >= budget or not layers:
            return Outcome(model, first, budget, before, {})
        del model
        self._choose_samples(first)
        ranked = self._rank(layers)
        found = self._reach(budget + _margin(first), ranked, first)
        if not (found := found or self._reach(budget, ranked, first)):
            raise Error(
                f"--min-sqnr {budget:g} cannot be met with any layer quantized; "
                f"with none spared, the outputs have {before:.1f} dB"
            )
        model, fidelity = found
        spared = {
            op: "float" if op not in model.layers else "16 bits"
            for op in ranked
            if op not in model.layers or _reads_16_bits(model.layers[op].main)
        }
        return Outcome(model, fidelity, budget, before, spared)

    def _reach(
        self, aim: float, ranked: list[Op], first: Fidelity
    ) -> tuple[QuantizedCopy, Fidelity] | None:
        """Plans on the few samples, and verifies on all, until a plan holds."""
        goal, failed = aim + self._flattery(first), {Plan()}
        while (plan := self._plan(ranked, goal)) not in failed:
            model, fidelity = self._verify(plan)
            if not model.layers:
                break
            if fidelity.sqnr >= aim:
                return model, fidelity
            failed.add(plan)
            # From now on this plan fails on the few samples too.
            goal = max(goal, aim + self._flattery(fidelity)) + 1e-6
        return None

    def _flattery(self, fidelity: Fidelity) -> float:
        """How much better a model looks on the few samples than on all."""
        on_few = worst_sqnr(fidelity.powers[[index for index, _ in self._samples]].sum(0))
        return gap if math.isfinite(gap := on_few - fidelity.sqnr) else 0

    def _copy(self, plan: Plan) -> QuantizedCopy:
        self._tick()
        return quantized_copy(self._calibrated, self._rewrite, plan.floats, plan.wide, SPARED)

    def _verify(self, plan: Plan) -> tuple[QuantizedCopy, Fidelity]:
        model = self._copy(plan)
        return model, self._reference.measure(model.module)

    def _choose_samples(self, fidelity: Fidelity) -> None:
        """The noisiest samples first, and then some of every degree."""
        signal, noise = np.moveaxis(fidelity.powers, -1, 0)
        with np.errstate(all="ignore"):
            order = np.argsort(-np.nan_to_num(noise / signal.sum(0)).max(1), kind="stable")
        spread = np.linspace(_RANKING_SAMPLES - 1, len(order) - 1, _SEARCH_SAMPLES - 1)
        places = [0, *spread.round().astype(int).clip(0, len(order) - 1)]
        chosen = list(dict.fromkeys(int(order[place]) for place in places))
        kept = {
            index: [array.copy() for array in arguments]
            for index, arguments in enumerate(self._reference.samples())
            if index in chosen
        }
        self._samples = [(index, kept[index]) for index in chosen]
        self._signal = signal[chosen].sum(0)

    def _sqnr(self, found: list[Array]) -> float:
        """With the noise found so far. More samples can only lower it."""
        _, noise = sum(found, np.zeros((len(self._signal), 2))).T
        return worst_sqnr(np.stack([self._signal, noise], 1))

    def _rank(self, layers: list[Op]) -> list[Op]:
        """By the noise that each layer, quantized alone, brings to the outputs."""

        def alone(op: Op) -> float:
            model = self._copy(Plan(frozenset(layers) - {op}))
            is_quantized = op in model.layers or isinstance(op, PRODUCTS)
            run = runner(model.module) if is_quantized else self._rounding_operands(op)
            return self._sqnr([*self._reference.powers(run, self._samples[:_RANKING_SAMPLES])])

        return sorted(layers, key=alone)

    def _rounding_operands(self, op: Op) -> Run:
        """An Add among float ops is never quantized, so its rounding is imitated."""
        function = entry(self._calibrated)
        changes = {x: partial(rounded, activation_grid(range_of(x))) for x in activations(op)}
        run, hook = HookedRun(function, list(changes)), changing(changes)
        return lambda arguments: run(dict(zip(function.args, arguments, strict=True)), hook)

    def _meets(self, plan: Plan, goal: float) -> bool:
        """Stops at the first sample that spends the budget, and later goes on from there."""
        found = self._trials.setdefault(plan, [])
        if len(found) < len(self._samples) and self._sqnr(found) >= goal:
            run = runner(self._copy(plan).module)
            for powers in self._reference.powers(run, self._samples[len(found) :]):
                found.append(powers)
                if self._sqnr(found) < goal:
                    break
        return self._sqnr(found) >= goal

    def _plan(self, ranked: list[Op], goal: float) -> Plan:
        def suffices(count: int) -> bool:
            return self._meets(Plan(frozenset(ranked[:count])), goal)

        needed = ranked[: bisect_left(range(len(ranked)), True, 1, key=suffices)]
        # Bisection has shown that the last one is needed.
        for op in needed[-2::-1][:_MOST_TRIALS]:
            if self._meets(Plan(frozenset(needed) - {op}), goal):
                needed.remove(op)
        plan = Plan(frozenset(needed))
        return self._widened(plan, needed, goal) if self._can_widen else plan

    def _widened(self, plan: Plan, needed: list[Op], goal: float) -> Plan:
        """16 bits take half the room of float. A group that cannot take them is halved."""
        groups = [needed[::-1]] if needed else []
        for _ in range(_MOST_TRIALS):
            if not groups:
                break
            group = groups.pop(0)
            trial = Plan(plan.floats.difference(group), plan.wide.union(group))
            if self._meets(trial, goal):
                plan = trial
            elif half := len(group) // 2:
                groups += [group[:half], group[half:]]
        return plan


def _reads_16_bits(op: Op) -> bool:
    return any(grid and grid.dtype.itemsize == 2 for grid in map(dequantized_grid, op.operands))


def _margin(fidelity: Fidelity) -> float:
    """A runtime that rounds otherwise draws other noise, so allow its standard error.

    An output's errors move together, so even a large one gets half a decibel.
    """
    return min(max(decibels(1 + math.sqrt(2 / max(fidelity.values, 1)), 1), 0.5), 1)
