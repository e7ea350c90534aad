"""Comparing a lowered rescale with the real rounding, for every sum that a channel can have.

Both never turn back, except where an accumulator wraps. So the range of sums is cut there, and at
each threshold of the real rounding. Within such a segment the two ends tell all.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ...analysis.inputs.directed.thresholds import thresholds
from ...analysis.judging.arithmetic import Arithmetic
from ...dialects import qint
from ...dialects.interfaces import Clamps
from ...numerics.arrays import Array, bit_width
from .affine import Rounded
from .formulas import Accumulate, Apply, Constant, Node, Unprovable, evaluate, nodes_of, own_ties
from .reaching import Hit, Reach
from .sums import Mean, Total
from .trials import UNCONFIRMED, Claim, Expectation, Trials

_MOST_SEGMENTS, _SEGMENTS_AT_ONCE = 2**24, 2**17
_MOST_PIECES = 2**13
_MOST_TERMS_SEARCHED, _MOST_FAILURES = 2**15, 8
"""Searches end after so many terms in all, or so many misses that prove nothing."""


class Runs(NamedTuple):
    """Stretches of sums whose results all differ. The difference is largest at the outer end."""

    row: Array
    outer: Array
    inner: Array
    steps: Array

    def take(self, which: Array) -> Self:
        return type(self)(*(array[which] for array in self))

    @classmethod
    def joined(cls, *parts: "Runs") -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def largest(self) -> Self:
        """As many as a search can get through, and one more."""
        return self.take(np.argsort(-self.steps, kind="stable")[: _MOST_TERMS_SEARCHED + 1])


def _counted(counts: Array) -> tuple[Array, Array]:
    """Each index as often as `counts` says, and 0, 1, 2... beside it."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


class Rescaling:
    """A case whose result is codes, as two functions of a row (its channel) and a sum."""

    def __init__(self, reach: Reach, lowered: Node, arithmetic: Arithmetic, trials: Trials) -> None:
        source = reach.case.source
        assert isinstance(source, Apply)
        self.reach, self.trials = reach, trials
        self._lowered, self._arithmetic = lowered, arithmetic
        self._channels = reach.case.channels
        self.real = Rounded(source, self._channels)
        self._total = next(node for node in nodes_of(lowered) if isinstance(node, Total))

    def got(self, rows: Array, sums: Array) -> Array:
        return evaluate(self._lowered, self._channels[rows], {self._total: sums}).astype(np.int64)

    def compare(self, rows: Array, sums: Array, got: Array) -> tuple[Array, Array]:
        """The differences in steps, and where they are `wrong`."""
        steps = np.abs(got - self.real.codes(rows, sums))
        wrong = self.real.is_beyond(rows, sums, got, self._arithmetic)
        wrong |= steps > self._arithmetic.most_steps
        if self._arithmetic.ties_to_even and (tied := self.real.is_tie(rows, sums)).any():
            given: dict[Node, Array] = {self._total: sums[tied]}
            wrong[tied] |= own_ties(self._lowered, self._channels[rows[tied]], given, got[tied])
        return steps, wrong & (steps > 0)

    def expectation(self, row: int, hit: Hit, accumulated: int | None = None) -> Expectation:
        """`accumulated` is the lowered sum, if it is not the exact one."""
        rows, sums = np.array([row]), np.array([hit.sum])
        got = self.got(rows, sums if accumulated is None else np.array([accumulated]))
        steps, wrong = self.compare(rows, sums, got)
        element = int(self.reach.case.elements[hit.place.at])
        inputs = self.reach.inputs(hit, self.trials.inputs)
        return Expectation(inputs, element, got[0], int(steps[0]), bool(wrong[0]))

    def prove(self) -> Claim:
        claim, none = Claim(), np.zeros(0, np.int64)
        differing = suspects = Runs(none, none, none, none)
        for rows, start, end, expected in self._segments(claim):
            claim.tried += int((end - start + 1).sum())
            runs = self._runs(rows, start, end, expected)
            claim.differing += int((np.abs(runs.outer - runs.inner) + 1).sum())
            differing = Runs.joined(differing, runs).largest()
            for side in (runs, runs._replace(outer=runs.inner, inner=runs.outer)):
                if len(side.row):
                    steps, wrong = self.compare(
                        side.row, side.outer, self.got(side.row, side.outer)
                    )
                    suspects = Runs.joined(
                        suspects, side._replace(steps=steps).take(wrong)
                    ).largest()
        claim.most = self._largest_difference(differing)
        if not self._settles(suspects):
            claim.doubt = UNCONFIRMED
        if claim.is_whole and not claim.most:
            claim.differing = 0  # No input gives those sums.
        return claim

    def _wraps(self) -> tuple[Array, Array]:
        """The lowered side can turn back only where `sum + shift` is a multiple of `period`."""
        chain = [node for node in nodes_of(self._lowered) if not isinstance(node, Constant | Total)]
        first, *rest = (
            x for x in chain if not (isinstance(x, Apply) and issubclass(x.kind, Clamps))
        )
        zeros = np.zeros(len(self._channels), np.int64)
        if isinstance(first, Mean) and not rest:
            return zeros + 2**52, zeros + 2**51
        if not (
            isinstance(first, Accumulate)
            and len(rest) == 1
            and isinstance(rescale := rest[0], Apply)
            and rescale.kind in (qint.RescaleOp, qint.RescaleFloatOp)
            and rescale.x is first
        ):
            raise Unprovable("its lowered sum is followed by more than one rescale")

        def parameter(name: str) -> Array:
            return zeros + rescale.parameter(name, self._channels)

        wraps_at = None if first.settings.get("saturates") else first.settings.get("bits")
        period = zeros + 2 ** min((wraps_at or bit_width(first.dtype)) - 1, 52)
        shift = zeros + first.bias(self._channels)
        largest = np.maximum(np.abs(self.reach.low + shift), np.abs(self.reach.high + shift))
        multiplier, centre = parameter("multiplier"), parameter("x_zero_point")
        if not np.isfinite(multiplier * parameter("offset")).all():
            raise Unprovable("its multiplier is not finite")
        reached = np.minimum(largest, period) + np.abs(centre) + np.abs(parameter("offset"))
        if rescale.settings.get("overflows") and (reached * np.abs(multiplier) >= 2**30).any():
            raise Unprovable("its rescaled sums can leave int32")
        if rescale.settings.get("double_rounding"):  # It shifts left in int32.
            if (centre * (largest >= period)).any():
                raise Unprovable("its sum can wrap at two places")
            return np.minimum(period, 1 << np.minimum(parameter("shift"), 31)), shift - centre
        return period, shift

    def _segments(self, claim: Claim) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Rows, first and last sums, and the one real code between them."""
        (period, shift), low, high = self._wraps(), self.reach.low, self.reach.high
        first, last = (low + shift) // period, (high + shift) // period
        counts = np.minimum(last - first + 1, max(_MOST_PIECES // len(low), 4))
        rows, index = _counted(counts)
        if (counts <= last - first).any():
            claim.is_whole, claim.doubt = False, "its accumulator wraps too often to follow"
            index = index * (last - first)[rows] // np.maximum(counts - 1, 1)[rows]
        start = (first[rows] + index) * period[rows] - shift[rows]
        low, high = np.maximum(start, low[rows]), np.minimum(start + period[rows] - 1, high[rows])
        opening, closing = self.real.codes(rows, low), self.real.codes(rows, high)
        counts = np.abs(closing - opening) + 1
        before = np.cumsum(counts) - counts
        if before[-1] >= _MOST_SEGMENTS:
            claim.is_whole, claim.doubt = False, "its channels have more than 2^24 codes in all"
        batches = np.arange(0, before[-1] + 1 if claim.is_whole else 2**20, _SEGMENTS_AT_ONCE)
        bounds = np.unique(np.searchsorted(before, [*batches, batches[-1] + _SEGMENTS_AT_ONCE]))
        for begin, stop in pairwise(bounds):
            pieces, index = _counted(counts[begin:stop])
            pieces += begin
            expected = opening[pieces] + index * np.sign(closing - opening)[pieces]
            start, end, is_later = low[pieces], high[pieces], index > 0
            start[is_later] = self.real.first_sums(rows[pieces[is_later]], expected[is_later])
            end[:-1] = np.where(is_later[1:], start[1:] - 1, end[:-1])
            kept = start <= end
            yield rows[pieces[kept]], start[kept], end[kept], expected[kept]

    def _runs(self, rows: Array, start: Array, end: Array, expected: Array) -> Runs:
        opening, closing = self.got(rows, start), self.got(rows, end)
        way = np.where(closing < opening, -1, 1)
        parts: list[Runs] = []
        # One run holds the results that come before the real code, and one those after it.
        for outer, far, got, side in ((start, end, opening, 1), (end, start, closing, -1)):
            which = np.flatnonzero(side * way * (got - expected) < 0)
            runs = Runs(rows, outer, far, np.abs(got - expected)).take(which)
            parts.append(self._narrowed(runs, side, side * way[which], expected[which]))
        return Runs.joined(*parts)

    def _narrowed(self, runs: Runs, side: int, way: Array, expected: Array) -> Runs:
        """With `inner` moved to the last sum before the results reach the real code."""
        lengths, room = np.zeros(len(way), np.int64), np.abs(runs.inner - runs.outer)
        # Most runs are short, so they are done before the long ones are bisected.
        is_open = np.ones(len(way), bool)
        for limit in (np.minimum(room, 1), np.minimum(room, 255), room):
            if len(at := np.flatnonzero(is_open)):

                def results(distance: Array, at: Array = at) -> Array:
                    return way[at] * self.got(runs.row[at], runs.outer[at] + side * distance)

                lengths[at] = thresholds(results, (way * expected)[at], np.array(0), limit[at])
                is_open &= (lengths > limit) & (limit < room)
        return runs._replace(inner=runs.outer + side * (lengths - 1))

    def _searches(self, runs: Runs) -> Iterator[tuple[int, Expectation | None]]:
        """For each run that may be reached: its steps, and the inputs, if they were found."""
        budget, failures = _MOST_TERMS_SEARCHED, 0
        for row, outer, inner, steps in zip(*(array.tolist() for array in runs), strict=True):
            if budget <= 0 or failures >= _MOST_FAILURES:
                yield steps, None
                return
            places, is_certain = self.reach.places(row)
            budget -= min(self.reach.sum.length, 128) * len(places)
            if hit := self.reach.first(row, outer, inner):
                yield steps, self.expectation(row, hit)
            if not is_certain and not (hit and hit.sum == outer):
                failures += 1
                yield steps, None

    def _largest_difference(self, runs: Runs) -> float:
        most, best = 0.0, None
        for steps, found in self._searches(runs):
            if found and (not best or found.steps > best.steps):
                best = found
            most = max(most, found.steps if found else steps)
            if best and best.steps >= steps:
                break
        if best:
            self.trials.confirm(best)
        return most

    def _settles(self, suspects: Runs) -> bool:
        """Whether one of them is confirmed as wrong, or no input gives any."""
        doubts = 0
        for _, found in () if self.trials.is_wrong else self._searches(suspects):
            doubts += not found or found.is_wrong
            if found and found.is_wrong:
                self.trials.confirm(found)
            if self.trials.is_wrong or doubts > 2 * _MOST_FAILURES:
                break
        return self.trials.is_wrong or not doubts
