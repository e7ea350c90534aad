"""Finding, in another compiler's version of a model, the values that stand for the layers' results.

Any matching is safe: each layer is judged on the file's own values at the earlier matches, so
right layers explain the outputs. A good one blames the right layer. See docs/other-files.md.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import TypeAlias

from xdsl.ir import SSAValue

from ...numerics.arrays import Array
from ...numerics.distance import is_same
from ..judging.verdicts import VERDICTS, Verdict
from ..layers.split import Layer, Slice
from .file_values import FileValues
from .pairing import Pairing, Source
from .suspects import Lead, Suspects

Pairs: TypeAlias = Sequence[tuple[SSAValue, SSAValue]]
"""Values of the source, each with the file's."""

_PATIENCE = 24
"""After this many unmatched layers in a row, a fault is likelier than a fusion."""


@dataclass(frozen=True)
class Match:
    layer: Layer
    theirs: SSAValue
    got: Array
    """What `theirs` holds, in the source's type."""


class Matcher:
    """Matches one sample. Values that are equal by chance on one need not be on the next."""

    def __init__(self, source: Source, file: FileValues, arguments: Pairs, results: Pairs) -> None:
        self._source, self.pairing = source, Pairing(source, file)
        for ours, theirs in arguments:
            self.pairing.add(ours, theirs)
        self._returned = defaultdict[SSAValue, list[SSAValue]](list)
        for ours, theirs in dict.fromkeys(results):
            self._returned[ours].append(theirs)
        self._skipped: dict[tuple[SSAValue, SSAValue], set[SSAValue]] = {}
        self._depth: dict[SSAValue, int] = {}
        """For each suspect, the most suspects in a row that end with it."""
        self._queue = list(range(len(source.layers)))
        self._visited = set[SSAValue]()

    def matches(self) -> list[Match]:
        """In the source's order. A value that is returned twice may have two."""
        pairing, ends = self.pairing, list(self._source.layers)
        while self._queue:
            end = ends[heappop(self._queue)]
            if end not in pairing.theirs and end not in self._visited:
                self._visited.add(end)
                self._visit(end)
        found: list[Match] = []
        for end, first in sorted(pairing.theirs.items(), key=self._rank):
            is_input = end not in self._source.layers
            for theirs in self._returned.get(end, [] if is_input else [first]):
                if is_input:
                    layer = Layer(Slice([], {end: end}, end), [])
                else:
                    layer = pairing.window(end, self._skipped.get((end, theirs), ()))
                found.append(Match(layer, theirs, pairing.held(end, theirs)))
        return found

    def _rank(self, pair: tuple[SSAValue, SSAValue]) -> int:
        return self._source.position.get(pair[0], -1)

    def _visit(self, end: SSAValue) -> None:
        pairing, returned = self.pairing, self._returned.get(end)
        pairing.unmatched.pop(end, None)
        if (expected := pairing.compute(end, {})) is not None:
            pairing.unmatched[end] = expected
        # Results correspond by their ports, whatever their values.
        options = returned or self._near(end)
        depth = max((self._depth.get(value, 0) for value in self._source.reads(end)), default=0)
        self._depth[end] = depth + 1
        same = [
            value
            for value in options
            if expected is not None and is_same(pairing.held(end, value), expected)
        ]
        if options and depth and (lead := self._suspects(end).evident(bool(same))):
            self._convict(lead)
            return
        verdicts: dict[SSAValue, Verdict] = {}
        for value in options:
            verdicts[value] = "exact" if value in same else self._verdict(end, value)
            if not returned and verdicts[value] in ("exact", "rounding"):
                break
        if returned:
            best, verdict = returned[0], max(verdicts.values(), key=VERDICTS.index)
        else:
            best = min(verdicts, key=lambda value: VERDICTS.index(verdicts[value]), default=None)
            verdict = "wrong" if best is None else verdicts[best]
        if verdict != "wrong" and best is not None:
            self._accept(end, best)
        elif returned or depth >= _PATIENCE:
            suspects = self._suspects(end)
            if lead := suspects.likeliest(best if returned else None):
                self._convict(lead)
            elif best is not None and returned:
                self._accept(end, best)
            else:  # They stay merged.
                for value in suspects.ends:
                    del self._depth[value]

    def _near(self, end: SSAValue) -> list[SSAValue]:
        """The few values that are worth judging as the layer's result, the likeliest first."""
        pairing = self.pairing
        if end not in pairing.unmatched:
            return []
        gaps = pairing.candidates(end, pairing.unmatched[end])
        near = sorted((value for value in gaps if gaps[value] <= 1), key=gaps.__getitem__)[:6]
        if len(near) > 1:
            near.sort(key=lambda v: (v in pairing.taken, -sum(pairing.likeness(end, v))))
        return near

    def _verdict(self, end: SSAValue, theirs: SSAValue) -> Verdict:
        """A file may keep a value, and yet compute what follows it from the values before it."""
        pairing, skipped = self.pairing, set[SSAValue]()
        best: Verdict = "wrong"
        for _ in range(3):
            layer = pairing.window(end, skipped)
            verdict = pairing.verdict(layer, theirs)
            if VERDICTS.index(verdict) < VERDICTS.index(best):
                best, self._skipped[end, theirs] = verdict, skipped
            if best in ("exact", "rounding") or not (unread := pairing.unread(layer, theirs)):
                break
            skipped = skipped | unread
        return best

    def _suspects(self, end: SSAValue) -> Suspects:
        found, pending = {end}, [end]
        while pending:
            for value in self._source.reads(pending.pop()):
                if value in self._depth and value not in found:
                    found.add(value)
                    pending.append(value)
        return Suspects(self.pairing, sorted(found, key=self._source.position.__getitem__))

    def _accept(self, end: SSAValue, theirs: SSAValue) -> None:
        self.pairing.add(end, theirs)
        self._depth.pop(end, None)

    def _convict(self, lead: Lead) -> None:
        """The unmatched layers after it get another try, on the file's value."""
        self._accept(lead.end, lead.theirs)
        pending = [lead.end]
        while pending:
            for reader in self._source.readers[pending.pop()]:
                if reader in self._visited and reader not in self.pairing.theirs:
                    self._visited.remove(reader)
                    heappush(self._queue, self._source.position[reader])
                    pending.append(reader)
