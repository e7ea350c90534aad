"""Which inputs a check adds to its samples, and when it has had enough."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from xdsl.dialects.func import FuncOp

from ...analysis.exercise.layer import Level, hidden
from ...analysis.exercise.reach import Reach
from ...analysis.inputs.further import Further, is_alike
from ...analysis.inputs.variations import is_in_domain
from ...analysis.judging.verdicts import Failed
from ...analysis.layers.split import Values
from ...dialects.program import body_ops
from ...errors import Error
from ...progress import progress
from .samples import Samples
from .tally import Outcome, Tally
from .whole_model import WholeModel

_MOST_RUNS = {Level.HIDDEN: 16, Level.FAINT: 3, Level.CLEAR: 0}
"""Beside the ordinary ones, by how well the worst layer is exercised."""
_MOST_REFUSALS = 4
"""In a row. Each may take the whole time limit."""


class Search:
    def __init__(
        self, function: FuncOp, samples: Iterable[Values], tally: Tally, tries_every_body: bool
    ) -> None:
        self._function, self._tally, self._reach = function, tally, Reach(function)
        if tries_every_body:
            self._reach.missing.clear()
        self.is_seeded = isinstance(samples, Samples) and samples.is_seeded
        self._is_quiet = not isinstance(samples, Samples) or samples.quiet
        self._first: Values | None = None
        self._has_varied = False
        self._refusals = 0
        self._earlier = set(tally.layers)
        """Those of another function."""

    def note(self, values: Values) -> None:
        """An input that was judged."""
        self._first, self._refusals = self._first or values, 0
        self._has_varied = self._has_varied or not is_alike(values, self._first)
        self._reach.add(values)

    @contextmanager
    def attempt(self, values: Values, is_ordinary: bool) -> Generator[list[Outcome]]:
        """Tallies the outcomes for a made-up input. If it was refused, it leaves no trace."""
        tally, outcomes = self._tally, list[Outcome]()
        whole, sample = tally.whole or WholeModel(), tally.sample
        before = replace(whole, outputs=dict(whole.outputs))
        try:
            yield outcomes
        except (Failed, Error):
            self._refusals += 1
            vars(whole).update(vars(before))
            return
        is_wrong = whole.wrong_on is not None or any(x.fault for x in outcomes)
        # Outputs that nothing explains are evidence too, but bounds may give out at extremes.
        is_unexplained = whole.judgement.verdict == "unjudged" != before.judgement.verdict
        counts = self._is_valid(values) if is_wrong else is_ordinary or not is_unexplained
        whole.outputs = before.outputs
        if not counts or (whole.wrong_on is None and not is_unexplained):
            vars(whole).update(vars(before))
        if counts:
            tally.sample = values
            for outcome in outcomes:
                tally.add_made_up(outcome, values, is_ordinary)
            self.note(values)
        tally.sample, tally.made_up = sample, tally.made_up + 1

    def _is_valid(self, values: Values) -> bool:
        """Some models make infinities on any input, as of a mask."""
        ops = body_ops(self._function)
        return is_in_domain(ops, values) or not is_in_domain(ops, self._tally.sample)

    @property
    def is_empty(self) -> bool:
        """Whether the samples gave nothing to compare."""
        reports = [x for key, x in self._tally.layers.items() if key not in self._earlier]
        sizes = [array.size for array in self._tally.sample.values()]
        is_blank = bool(sizes) and not any(sizes) and not self._has_varied
        return is_blank or (bool(reports) and not any(x.elements for x in reports))

    @property
    def needs_rerun(self) -> bool:
        return self._refusals > 0 and not self._has_varied and not self._is_decided

    @property
    def _is_decided(self) -> bool:
        whole = self._tally.whole
        if whole and (whole.failure or whole.judgement.verdict == "wrong"):
            return True
        return self._tally.first_wrong is not None

    @property
    def _worst(self) -> Level:
        layers = (x for key, x in self._tally.layers.items() if key not in self._earlier)
        levels = (x.showing.level for x in layers)
        return Level.HIDDEN if self._reach.missing else min(levels, default=Level.CLEAR)

    def inputs(self) -> Iterator[tuple[Values, bool]]:
        """Each with whether it is as ordinary as the samples."""
        if self._is_decided:
            return
        for found in progress(self._inputs(), "trying further", "inputs", self._is_quiet, delay=2):
            yield found
            if self._is_decided or self._refusals >= _MOST_REFUSALS:
                return

    def _inputs(self) -> Iterator[tuple[Values, bool]]:
        further = Further(self._function, self._tally.sample)
        try:
            if self._tally.whole and not self._has_varied:
                yield from ((values, True) for values in further.second())
            if self.is_seeded:
                yield from ((x, True) for x in chain(further.resized(), further.switched()))
            if self.is_seeded and self._tally.whole:
                yield from ((values, False) for values in further.loud())
            if self._worst == Level.CLEAR:
                return
            if self.is_seeded:
                others = chain(further.varied(), further.crowded())
            else:
                others = chain(further.switched(), further.varied())
            for count, values in enumerate(others, 1):
                yield values, False
                if count >= _MOST_RUNS[self._worst]:
                    return
        except Error:  # qopt cannot make up inputs for this model.
            return

    def report_unreached(self) -> None:
        for body, op in self._reach.missing.items() if not self._is_decided else ():
            self._tally.add_unreached(body, op)

    def report_empty(self) -> None:
        for key, report in self._tally.layers.items():
            if key not in self._earlier:
                report.showing = hidden("the inputs are empty")
