"""Choosing the trace that is to explain a peer's outputs. The cheapest source comes first."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from ...analysis.judging.borrowed import unless_lent_by
from ...analysis.judging.verdicts import VERDICTS, Judgement
from ...analysis.layers.split import Layer, Values
from .prefixes import DISAGREES, Prefixes
from .target_traces import TargetTraces
from .traces import Links, Trace, are_same, is_right
from .watching import Watcher
from .whole_model import Source

_UNEXPLAINED = "no target gives the peer's outputs, and it shows no other value"
_REMEDIES = {
    _UNEXPLAINED: "name its arithmetic with --target, or let it run models that qopt cuts off",
    DISAGREES: "look for an optimization that needs the whole model, and switch it off",
}
_SMALL_WINDOW = 4
"""Layers. A fault in so few is placed well enough."""


class Sources:
    def __init__(self, links: Links, on_compile: Callable[[], object]) -> None:
        self._links, self.watcher = links, Watcher(links)
        self._targets, self._prefixes = TargetTraces(links), Prefixes(links, on_compile)
        self._watches = self._infers = True
        """Each is dropped once a dearer source has had to serve."""
        self._looks_closer = False
        self._latest: tuple[Source | None, list[Layer]] = None, []

    def look_closer(self, unexercised: Container[object]) -> None:
        """Prefixes may show a fault that a window drowns, or that hardly changes the outputs."""
        source, layers = self._latest
        for layer in (layer for layer in layers if layer.source.output in unexercised):
            self._looks_closer |= source == "target" or layer.merged > 1
            self._prefixes.cuts.update(
                value for value in self._links.askable if value.owner in layer.source.op_set
            )

    def explain(self, sample: Values, outputs: Values) -> tuple[Trace, list[Judgement]]:
        """Also gives the judgements of outputs that the trace does not account for."""
        trace, found = self._from_prefixes(sample, outputs) if self._looks_closer else None, []
        if trace is None or DISAGREES in trace.gaps.values():
            trace, found = self._cheapest(sample, outputs)
        self._latest = trace.source, trace.layers
        return trace, found

    def _cheapest(self, sample: Values, outputs: Values) -> tuple[Trace, list[Judgement]]:
        watched = self.watcher.trace(sample, outputs) if self._watches else None
        trace = watched and self._or_better(watched, sample, outputs)
        trace, found = (trace, []) if trace else self._unwatched(sample, outputs)
        for stray in self.watcher.strays if self._watches else ():
            if not are_same(stray, outputs):
                found += self.judge_outputs(sample, stray)
        return trace, found

    def judge_outputs(self, sample: Values, outputs: Values) -> list[Judgement]:
        """Those of a second run, whose trace does not go into the report."""
        trace, found = self._unwatched(sample, outputs)
        found += self._judge(trace, trace.layers, sample)
        note = "two runs on the same inputs differ"
        return [replace(x, detail=f"{note}: {x.detail}") for x in found if not is_right(x)]

    def _or_better(self, watched: Trace, sample: Values, outputs: Values) -> Trace:
        """Another source may settle a window, or place the fault in a large one."""
        if not self.watcher.has_doubts:
            return watched
        self.watcher.has_doubts = False
        windows = [layer for layer in watched.layers if layer.merged > 1]
        found = list(zip(windows, self._judge(watched, windows, sample), strict=True))
        wrong = [layer.merged for layer, judgement in found if judgement.verdict == "wrong"]
        if wrong[0] <= _SMALL_WINDOW if wrong else all(is_right(x) for _, x in found):
            return watched
        if (other := self._other(sample, outputs)) is None:
            return watched
        verdicts = [x.verdict for x in self._judge(other, other.layers, sample)]
        worst = max(verdicts, key=VERDICTS.index, default="unjudged")
        if worst != "wrong" and (wrong or worst == "unjudged" or other.gaps):
            return watched
        self._watches = False
        return other

    def _other(self, sample: Values, outputs: Values) -> Trace | None:
        targets = self._targets
        if self._infers and (trace := targets.trace(sample, outputs)):
            return trace
        if trace := self._from_prefixes(sample, outputs, targets.tried if self._infers else ()):
            self._infers = False
            return trace
        return None if self._infers else targets.trace(sample, outputs)

    def _from_prefixes(
        self, sample: Values, outputs: Values, guides: Sequence[Values] = ()
    ) -> Trace | None:
        written = partial(self._targets.as_written, sample)
        return self._prefixes.trace(sample, outputs, guides, written)

    def _unwatched(self, sample: Values, outputs: Values) -> tuple[Trace, list[Judgement]]:
        """The last resort is the whole model as one window, whose fault is no layer's."""
        links, trace = self._links, self._other(sample, outputs)
        if trace and DISAGREES not in trace.gaps.values():
            return trace, []
        whole = Trace(None, links.between(()), outputs)
        found = self._judge(whole, whole.layers, sample)
        pairs = zip(whole.layers, found, strict=True)
        if all(is_right(judgement) or layer.merged <= 1 for layer, judgement in pairs):
            return whole, []
        why = DISAGREES if trace else _UNEXPLAINED
        if trace is None:
            values = self._targets.as_written(sample) | outputs
            layers = links.between(links.ends)
            trace = Trace(None, layers, values, {x.source.output: why for x in layers})
        return trace, [_because(why, x) for x in found if not is_right(x)]

    def _judge(self, trace: Trace, layers: list[Layer], sample: Values) -> list[Judgement]:
        links, values = self._links, trace.seen | sample
        return [
            unless_lent_by(links.peer.name, x.source, values, links.judge(x, trace.seen, sample))
            for x in layers
            if x.source.output not in trace.gaps
        ]


def _because(why: str, judgement: Judgement) -> Judgement:
    if judgement.verdict == "wrong":
        return replace(judgement, detail=f"{why}: {judgement.detail}")
    return replace(judgement, detail=why, remedy=_REMEDIES[why])
