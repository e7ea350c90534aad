"""What is known of each layer, summed over the samples so far."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.shared import Windowed
from ...dialects.traits import Product
from ...numerics.arrays import Array
from ..judging.verdicts import VERDICTS, Judgement, differs
from ..layers.extract import Evidence, cut_out
from ..layers.split import Layer, Values

if TYPE_CHECKING:
    from ..diagnosis.causes import Cause


@dataclass(frozen=True)
class Distance:
    counts_steps: bool
    elements: int
    mismatches: int
    largest: float
    noise: float
    """The sum of the squared differences."""
    unit: float
    """What `noise` is measured against: one step for each element, or the floats' own squares."""

    def __add__(self, other: Self) -> "Distance":
        return Distance(
            self.counts_steps,
            self.elements + other.elements,
            self.mismatches + other.mismatches,
            max(self.largest, other.largest),
            self.noise + other.noise,
            self.unit + other.unit,
        )

    @property
    def error(self) -> float | None:
        """The RMS difference, in steps or relative to the floats' RMS, if that is finite."""
        ratio = self.noise / self.unit if self.unit else math.inf if self.noise else 0
        return math.sqrt(ratio) if math.isfinite(ratio) else None


def distance(got: Array, expected: Array) -> Distance:
    mismatch, counts_steps = differs(got, expected), expected.dtype.kind in "iub"
    gaps = np.abs(got[mismatch].astype(np.float64) - expected[mismatch].astype(np.float64))
    unit = got.size if counts_steps else _squares(expected[np.isfinite(expected)])
    return Distance(
        counts_steps, got.size, gaps.size, float(gaps.max(initial=0)), _squares(gaps), unit
    )


def _squares(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


@dataclass
class LayerReport:
    name: str
    kind: str
    elements: int
    counts_steps: bool
    judgements: dict[int, Judgement] = field(default_factory=dict[int, Judgement])
    """By the index of each pass that changed the layer, up to the first wrong one."""
    merged: int = 1
    """How many of the source's layers were compared as this one."""
    sample: int = 0
    """The sample that the first wrong element and the cause are from."""
    cause: "Cause | None" = None
    errors_by_channel: Array | None = None
    errors_by_position: Array | None = None
    """Counts of wrong elements. Positions are the spatial axes, or a product's rows."""
    own: Distance | None = None
    inherited: Distance | None = None

    @property
    def outcome(self) -> Judgement:
        return next(reversed(self.judgements.values()), Judgement("exact", self.elements))

    @property
    def own_error(self) -> float | None:
        """The layer's error when it is fed the reference's inputs."""
        return self.own and self.own.error

    @property
    def inherited_error(self) -> float | None:
        """Its error when the judged side runs free from the model's inputs."""
        return self.inherited and self.inherited.error

    @property
    def wrong_at(self) -> float:
        """The index of the pass that is wrong, or infinity."""
        return max(self.judgements) if self.outcome.verdict == "wrong" else math.inf


class Tally:
    def __init__(self) -> None:
        self.layers: dict[SSAValue, LayerReport] = {}
        self.samples = 0
        self.first_wrong: LayerReport | None = None
        self.evidence: Evidence | None = None
        """The first wrong layer's, unless it gave no result."""
        self._rank = (math.inf, 0)

    def add(
        self,
        layer: Layer,
        values: Values,
        judgements: dict[int, Judgement],
        got: Array | None,
        expected: Array,
        own_results: Array | None,
    ) -> None:
        """One sample. The judged side made `got` of `values`, and `own_results` of its own results."""
        # A layer without ops hands on another's result, and must not hide that one's report.
        key = (
            layer.source.output if layer.source.ops else (layer.stages or [layer.source])[-1].output
        )
        kind = layer.main_op.name if layer.main_op else ""
        report = self.layers.setdefault(
            key, LayerReport(layer.name, kind, 0, expected.dtype.kind in "iub")
        )
        was_wrong_at = report.wrong_at
        report.elements += expected.size
        report.own = _summed(report.own, got, expected)
        report.inherited = _summed(report.inherited, own_results, expected)
        for index, judgement in judgements.items():
            if index <= report.wrong_at:
                report.judgements[index] = _merged(report.judgements.get(index), judgement)
            if judgement.verdict == "wrong":
                report.judgements = {i: x for i, x in report.judgements.items() if i <= index}
                _locate(report, layer, judgement.wrong)
        if report.wrong_at < was_wrong_at:
            self._explain(report, layer, values, got, expected)

    def _explain(
        self, report: LayerReport, layer: Layer, values: Values, got: Array | None, expected: Array
    ) -> None:
        evidence = None if got is None else Evidence(*cut_out(layer.source, values), got, expected)
        report.sample, report.cause = self.samples, None
        if evidence and evidence.got.shape == expected.shape:
            from ..diagnosis.causes import find_cause

            report.cause = find_cause(evidence)
        rank = (report.wrong_at, [id(x) for x in self.layers.values()].index(id(report)))
        if rank < self._rank:
            self._rank, self.first_wrong, self.evidence = rank, report, evidence


def _summed(total: Distance | None, got: Array | None, expected: Array) -> Distance | None:
    if got is None or got.shape != expected.shape:
        return total
    return total + distance(got, expected) if total else distance(got, expected)


def _merged(earlier: Judgement | None, later: Judgement) -> Judgement:
    both = [earlier, later] if earlier else [later]
    return replace(
        max(both, key=lambda judgement: VERDICTS.index(judgement.verdict)),
        elements=sum(judgement.elements for judgement in both),
        mismatches=sum(judgement.mismatches for judgement in both),
        largest=max(judgement.largest for judgement in both),
        wrong=None,
    )


def _locate(report: LayerReport, layer: Layer, wrong: Array | None) -> None:
    if wrong is None:
        return
    main = layer.main_op
    is_product = main and main.has_trait(Product) and not isinstance(main, Windowed)
    if wrong.ndim < 3 or is_product:
        wrong = np.atleast_2d(wrong)
        wrong = np.moveaxis(wrong.reshape(-1, *wrong.shape[-2:]), -1, 1)
    by_channel, by_position = wrong.sum((0, *range(2, wrong.ndim))), wrong.sum((0, 1))
    report.errors_by_channel = _padded_sum(report.errors_by_channel, by_channel)
    report.errors_by_position = _padded_sum(report.errors_by_position, by_position)


def _padded_sum(total: Array | None, counts: Array) -> Array:
    """Samples may differ in size."""
    if total is None:
        return counts
    summed = np.zeros(np.maximum(total.shape, counts.shape), np.int64)
    for part in (total, counts):
        summed[tuple(map(slice, part.shape))] += part
    return summed
