"""Putting probes to the peer, as many in one model as it takes."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from ....analysis.judging.verdicts import Failed
from ....peers.models import CannotAsk
from ....peers.peer import Peer
from .drawing import Draw, Limits
from .probe import Probe, joined
from .weighted import dyadic


class OutOfTime(Exception):
    pass


def check_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise OutOfTime


class Asker:
    def __init__(self, peer: Peer, deadline: float) -> None:
        self._peer, self._deadline = peer, deadline
        self.failures: dict[Probe, Failed | CannotAsk] = {}
        """Why a probe has no answer."""

    def _try(self, probes: Sequence[Probe]) -> Failed | CannotAsk | None:
        check_time(self._deadline)
        module, inputs = joined(probes)
        try:
            results = self._peer.run(self._peer.hand_over(module, is_cut_out=True).plain, inputs)
        except (Failed, CannotAsk) as failure:
            return failure
        for probe, result in zip(probes, results.values(), strict=True):
            probe.answer = result
        return None

    def ask(self, probes: Sequence[Probe]) -> None:
        """A model that fails is halved, until the probes that are to blame stand alone."""
        if not probes or not (failure := self._try(probes)):
            return
        if len(probes) == 1:
            self.failures[probes[0]] = failure
            return
        self.ask(probes[: len(probes) // 2])
        self.ask(probes[len(probes) // 2 :])

    def limits(self, draw: Draw, op_types: Sequence[str]) -> Limits:
        """How far it lets these layers go, so that later probes are not refused."""
        ends = Limits()
        hardest = limit_probes(draw, op_types, ends) + _per_channel(draw, op_types)
        if not op_types or not self._try(hardest):
            return ends

        def furthest(steps: range, limits: Callable[[int], Limits]) -> int:
            def is_refused(step: int) -> bool:
                return bool(self._try(limit_probes(draw, op_types, limits(step))))

            if not is_refused(steps[-1]):
                return steps[-1]
            return steps[bisect_left(steps[1:-1], True, key=is_refused)]

        return Limits(
            furthest(range(2, ends.bias_bits + 1), lambda bits: Limits(bits, -2, -2)),
            furthest(range(-2, ends.least_exponent - 1, -1), lambda e: Limits(2, e, -2)),
            furthest(range(-2, ends.most_exponent + 1), lambda e: Limits(2, -2, e)),
            per_channel=not self._try(_per_channel(draw, op_types)),
        )


def _per_channel(draw: Draw, op_types: Sequence[str]) -> list[Probe]:
    draw = replace(draw, limits=Limits(2, -2, -2))
    return [dyadic(draw, op, "any", [1, 1], [-2, -2]) for op in op_types]


def limit_probes(draw: Draw, op_types: Sequence[str], limits: Limits) -> list[Probe]:
    """Layers that go to these limits."""
    draw, bias = replace(draw, limits=limits), 2 ** (limits.bias_bits - 1) + 9
    cases = ((bias, -2), (1, limits.least_exponent), (1, limits.most_exponent))
    return [dyadic(draw, op, "any", [t], exponent) for op in op_types for t, exponent in cases]
