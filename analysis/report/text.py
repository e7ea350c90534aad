"""What a check found, as data and as a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...dialects.locations import printable
from ..diagnosis.reduce import Rerun
from ..judging.verdicts import VERDICTS, Verdict
from ..layers.extract import Evidence
from .results import LayerReport, Tally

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
        rerun: Rerun | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        """If the tally has a whole model, the one name in `passes` is a peer's."""
        self._passes, self._layers, self._samples = passes, [*tally.layers.values()], tally.samples
        self._floats, self._unverified, self._whole = floats, unverified, tally.whole
        self._evidence, self._rerun, self._flags = tally.evidence, rerun, list(flags)
        self._first = tally.first_wrong

    @property
    def verdict(self) -> Verdict:
        """The worst layer's verdict: "exact", "rounding", "unjudged" or "wrong"."""
        if self._whole and self._whole.failure:
            return "wrong"
        return worst(layer.outcome.verdict for layer in self._layers)

    def _first_wrong(self) -> LayerReport | None:
        return self._first

    def to_json(self) -> dict[str, Any]:
        """What `qopt check --json` writes."""
        wrong: dict[str, Any] | None = None
        if first := self._first:
            wrong = {
                "name": first.name,
                "pass": self._passes[max(first.judgements)],
                "index": first.outcome.index,
                "cause": first.cause and first.cause.id,
            }
        elif self.verdict == "wrong":
            wrong = {"name": _WHOLE, "pass": self._passes[0], "index": None, "cause": None}
        return {
            "verdict": self.verdict,
            "samples": self._samples,
            "layers": list(map(_layer_json, self._layers)),
            "first_wrong": wrong,
            "whole_model": self._whole and self._whole.to_json(),
            "float_ops": [{"name": name, "reason": reason} for name, reason in self._floats],
            "unverified": [{"name": name, "reason": reason} for name, reason in self._unverified],
        }

    def __str__(self) -> str:
        changed = [layer for layer in self._layers if layer.judgements]
        header = ("layer", "op", "verdict", "differ", "of", "by up to")
        layers = table((*header, "cause" if self._first else ""), _rows(changed))
        if unchanged := len(self._layers) - len(changed):
            layers += f"\n({unchanged} of {len(self._layers)} layers are changed by no pass)"
        if self._samples > 1:
            layers += f"\n(over {self._samples} samples)"
        summary = self._whole or table(("pass", "verdict", "layers changed"), self._pass_rows())
        notes = describe_notes(self._floats, self._unverified) or self._peer_notes()
        return "\n\n".join(filter(None, [layers, str(summary), notes, self._conclusion()]))

    def _pass_rows(self) -> Iterable[tuple[str | int, ...]]:
        for index, name in enumerate(self._passes):
            judged = [x.judgements[index] for x in self._layers if index in x.judgements]
            yield name, worst(judgement.verdict for judgement in judged), len(judged)

    def _peer_notes(self) -> str:
        merged = [
            (x.name, "nothing inside them has a counterpart") for x in self._layers if x.merged > 1
        ]
        unjudged = [
            (x.name, x.outcome.detail) for x in self._layers if x.outcome.verdict == "unjudged"
        ]
        return _grouped({"several layers compared as one": merged, "not judged": unjudged})

    def _conclusion(self) -> str:
        if (first := self._first) is None:
            return f"verdict: {self.verdict}"
        culprit, cause = printable(self._passes[max(first.judgements)]), first.cause
        where = f"layer '{printable(first.name)}'" + f", sample {first.sample}" * (
            self._samples > 1
        )
        return (
            f"first wrong: {culprit}, in {where}: {first.outcome.detail}\n"
            + (f"cause: {cause.id}: {cause.explanation}" if cause else "cause unknown")
            + "\nverdict: wrong"
        )


def reproduction(report: Report) -> tuple[Evidence | None, Rerun | None, list[str]]:
    """The first wrong layer, what runs a smaller one in the same way, and the flags for that."""
    return report._evidence, report._rerun, report._flags  # pyright: ignore[reportPrivateUsage]


def _layer_json(layer: LayerReport) -> dict[str, Any]:
    return {
        "name": layer.name,
        "verdict": layer.outcome.verdict,
        "mismatches": layer.outcome.mismatches,
        "elements": layer.elements,
        "cause": layer.cause and layer.cause.id,
        "detail": layer.outcome.detail or None,
        "own_error": layer.own_error,
        "inherited_error": layer.inherited_error,
    }


def _rows(layers: list[LayerReport], most: int = 40) -> list[tuple[str | int, ...]]:
    """In a long table, the exact layers of each op share a row. In a longer one, so do others."""
    shared = ("exact",) * (len(layers) > most)
    if sum(layer.outcome.verdict == "rounding" for layer in layers) > 2 * most:
        shared += ("rounding",)
    rows: dict[object, list[LayerReport]] = {}
    for index, layer in enumerate(layers):
        verdict = layer.outcome.verdict
        rows.setdefault((layer.kind, verdict) if verdict in shared else index, []).append(layer)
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
        first.cause.id if first.cause else "unknown" * (verdict == "wrong"),
    )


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
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
