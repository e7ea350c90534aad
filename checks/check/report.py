"""What a check found, as data and as a table."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...analysis.judging.verdicts import VERDICTS, Verdict
from ...numerics.arrays import Array
from ...peers.models import PeerModel
from ...reports.borrowed import Entry, describe_borrowed
from ...reports.json_form import json_report
from ...text import first_few, printable
from ..diagnosis.reproduction import Reproduction, Way
from .tally import LayerReport, Tally

Notes = Sequence[tuple[str, str]]
"""Names of ops, each with a reason."""
_WHOLE = "(whole model)"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return VERDICTS[max(map(VERDICTS.index, verdicts), default=0)]


class Report:
    """The result of `qopt.check`. `str(report)` is a table for people."""

    def __init__(
        self,
        passes: list[str],
        tally: Tally,
        floats: Notes = (),
        unverified: Notes = (),
        *,
        ways: Sequence[Way],
        borrowed: Sequence[Entry] = (),
        whole_model: Callable[[], tuple[PeerModel, dict[str, Array]]] | None = None,
    ) -> None:
        """If the tally has a whole model, the one name in `passes` is a peer's."""
        self._passes, self._layers, self._samples = passes, [*tally.layers.values()], tally.samples
        self._floats, self._unverified, self._whole = floats, unverified, tally.whole
        self._reproduction = Reproduction(tally.evidence, ways, whole_model)
        self._first, self._culprit, self._borrowed = tally.first_wrong, tally.culprit, borrowed
        self._dumps, self._undirected = tally.dumps, tally.undirected

    @property
    def verdict(self) -> Verdict:
        """The worst of the layers' and the whole model's: exact, rounding, unjudged or wrong."""
        whole = self._whole and self._whole.verdict(self._of_layers)
        is_incomplete = self._dumps and self._dumps.is_incomplete
        return worst([self._of_layers, whole or "exact", "unjudged" if is_incomplete else "exact"])

    @property
    def _of_layers(self) -> Verdict:
        return worst(layer.outcome.verdict for layer in self._layers)

    @property
    def _coverage(self) -> dict[str, int]:
        return {
            "layers": len(self._layers),
            "judged": sum(layer.outcome.verdict != "unjudged" for layer in self._layers),
            "lowered": sum(layer.is_lowered for layer in self._layers),
            "borrowed": sum(layer.is_borrowed for layer in self._layers),
        }

    def to_json(self) -> dict[str, Any]:
        """What `qopt check --json` writes."""
        first, wrong = self._first, None
        if self.verdict == "wrong":
            wrong = {
                "name": first.name if first else _WHOLE,
                "pass": self._passes[max(first.judgements) if first else 0],
                "index": first and first.outcome.index,
                "cause": first and first.cause and first.cause.id,
                "peer_pass": self._culprit.name
                if self._culprit
                else self._dumps and self._dumps.peer_pass,
            }
        fields = {
            "verdict": self.verdict,
            "samples": self._samples,
            "coverage": self._coverage,
            "layers": list(map(_layer_json, self._layers)),
            "first_wrong": wrong,
            "whole_model": self._whole and self._whole.to_json(self._of_layers),
            "dumps": self._dumps and self._dumps.to_json(),
            "float_ops": [{"name": name, "reason": reason} for name, reason in self._floats],
            "unverified": [{"name": name, "reason": reason} for name, reason in self._unverified],
            "borrowed_ops": [entry.to_json() for entry in self._borrowed],
        }
        return json_report("check", fields)

    def __str__(self) -> str:
        differing = [layer for layer in self._layers if layer.outcome.verdict != "exact"]
        header = ("layer", "op", "verdict", "differ", "of", "by up to")
        lines = [self._counts()]
        if differing:
            lines.insert(0, table((*header, "cause" if self._first else ""), _rows(differing)))
        passes = table(("pass", "verdict", "layers changed"), self._pass_rows())
        parts = [
            "\n".join(lines),
            self._whole_text() or passes,
            self._notes(),
            self._excerpts(),
            self._conclusion(),
        ]
        return "\n\n".join(filter(None, parts))

    def _counts(self) -> str:
        counts, coverage = Counter(layer.outcome.verdict for layer in self._layers), self._coverage
        totals = ", ".join(
            f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict]
        )
        text = f"layers: {totals or 'none'}"
        if self._samples > 1:
            text += f", over {self._samples} samples"
        return text + (
            "\ncoverage: {judged} of {layers} layers judged, {lowered} lowered by qopt, "
            "{borrowed} borrowed"
        ).format(**coverage)

    def _pass_rows(self) -> Iterable[tuple[str | int, ...]]:
        for index, name in enumerate(self._passes):
            judged = [x.judgements[index] for x in self._layers if index in x.judgements]
            yield name, worst(judgement.verdict for judgement in judged), len(judged)

    def _whole_text(self) -> str:
        lines = [self._whole.describe(self._of_layers)] if self._whole else []
        return "\n".join(lines + (self._dumps.notes() if self._dumps else []))

    def _notes(self) -> str:
        unseen = "the values inside them could not be seen there"
        merged = [(x.name, unseen) for x in self._layers if x.merged > 1]
        unjudged = [
            (x.name, x.outcome.detail) for x in self._layers if x.outcome.verdict == "unjudged"
        ]
        directed = [(x.name, "the samples do not show it") for x in self._layers if x.is_directed]
        others = _grouped(
            {
                "several layers judged as one": merged,
                "not judged": unjudged,
                "wrong only on directed inputs": directed,
            }
        )
        notes = [describe_notes(self._floats, self._unverified), *describe_borrowed(self._borrowed)]
        if self._undirected:
            notes.append(f"directed inputs were left out: {printable(self._undirected)}")
        return "\n".join(filter(None, [*notes, others]))

    def _excerpts(self) -> str:
        return self._dumps.excerpts() if self._dumps else ""

    def _blame(self) -> list[str]:
        if (culprit := self._culprit) is None:
            return self._dumps.blame() if self._dumps else []
        if culprit.name is None:
            return ["no optimizer is to blame: the fault stays with them switched off"]
        lines = [f"optimizer: {printable(culprit.name)}; switch it off with", f"  {culprit.switch}"]
        if culprit.other_cures:
            lines.append(f"  (switching off {' or '.join(culprit.other_cures)} also cures it)")
        return lines

    def _conclusion(self) -> str:
        lines: list[str] = []
        if first := self._first:
            where = f"layer '{printable(first.name)}'"
            if self._samples > 1 and not first.is_directed:
                where += f", sample {first.sample}"
            step = printable(self._passes[max(first.judgements)])
            lines.append(f"first wrong: {step}, in {where}: {first.outcome.detail}")
            lines += [f"cause: {x.id}: {x.explanation}" for x in first.causes] or ["cause unknown"]
        return "\n".join([*lines, *self._blame(), f"verdict: {self.verdict}{self._caveat()}"])

    def _caveat(self) -> str:
        if self.verdict == "wrong":
            return ""
        if self._whole is None and not self._coverage["lowered"]:
            return ", but nothing was lowered to integers"
        if self._dumps and self._dumps.through:
            return f", through {self._dumps.through}; the later dumps could not be run"
        if self._whole and not self._whole.is_judged:
            return ", for the layers cut out of the model"
        return ""


def reproduction(report: Report) -> Reproduction:
    return report._reproduction  # pyright: ignore[reportPrivateUsage]


def _layer_json(layer: LayerReport) -> dict[str, Any]:
    return {
        "name": layer.name,
        "verdict": layer.outcome.verdict,
        "mismatches": layer.outcome.mismatches,
        "elements": layer.elements,
        "cause": layer.cause and layer.cause.id,
        "causes": [cause.id for cause in layer.causes],
        "detail": layer.outcome.detail or None,
        "directed": layer.is_directed,
        "own_error": layer.own_error,
        "inherited_error": layer.inherited_error,
    }


def _rows(layers: list[LayerReport], most: int = 40) -> list[tuple[str | int, ...]]:
    """Where many layers differ by rounding alone, those of each op share a row."""
    is_long = sum(layer.outcome.verdict == "rounding" for layer in layers) > most
    rows: dict[object, list[LayerReport]] = {}
    for index, layer in enumerate(layers):
        is_shared = is_long and layer.outcome.verdict == "rounding"
        rows.setdefault(layer.kind if is_shared else index, []).append(layer)
    return list(map(_row, rows.values()))


def _row(layers: list[LayerReport]) -> tuple[str | int, ...]:
    first, verdict = layers[0], layers[0].outcome.verdict
    mismatches = sum(layer.outcome.mismatches for layer in layers)
    largest = max(layer.outcome.largest for layer in layers)
    unit = " step" + "s" * (largest != 1) if first.counts_steps else ""
    name = printable(first.name, 80) + f" ({first.merged} layers)" * (first.merged > 1)
    return (
        f"({len(layers)} layers)" if len(layers) > 1 else name,
        first.kind,
        verdict,
        mismatches,
        sum(layer.elements for layer in layers),
        f"{largest:.6g}{unit}" if mismatches else "",
        cause_ids(first),
    )


def cause_ids(layer: LayerReport) -> str:
    if layer.outcome.verdict != "wrong":
        return ""
    return ", ".join(cause.id for cause in layer.causes) or "unknown"


def table(header: Sequence[str], rows: Iterable[Sequence[str | int]]) -> str:
    """Columns of text, with numbers aligned to the right."""
    lines = [header, *rows]
    widths = [max(len(str(line[column])) for line in lines) for column in range(len(header))]
    sides = [">" if isinstance(cell, int) else "<" for cell in lines[-1]]
    return "\n".join(
        "  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in lines
    )


def describe_notes(floats: Notes, unverified: Notes) -> str:
    """What stayed float and what may differ from the back end, grouped by reason."""
    return _grouped({"stays float": floats, "may differ from the back end": unverified})


def _grouped(headings: Mapping[str, Notes], most: int = 5) -> str:
    names: dict[tuple[str, str], list[str]] = {}
    for heading, notes in headings.items():
        for name, reason in notes:
            names.setdefault((heading, reason), []).append(f"'{printable(name, 80)}'")
    return "\n".join(
        f"{heading}: {_first_few(group, most)}: {printable(reason)}"
        for (heading, reason), group in names.items()
    )


def _first_few(names: list[str], most: int, width: int = 60) -> str:
    while most > 1 and len(", ".join(names[:most])) > width:
        most -= 1
    return first_few(names, most)
