"""What a check found, as data and as a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..dialects.locations import printable
from .verdicts import VERDICTS, Judgement, Verdict

Notes = Sequence[tuple[str, str]]
"""Names of ops, each with a reason."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return VERDICTS[max(map(VERDICTS.index, verdicts), default=0)]


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    elements: int
    counts_steps: bool
    judgements: dict[int, Judgement]
    """By the index of each pass that changed the layer, up to the first wrong one."""

    @property
    def outcome(self) -> Judgement:
        return next(reversed(self.judgements.values()), Judgement("exact", self.elements))


class Report:
    """The result of `qopt.check`. `str(report)` is a table for people."""

    def __init__(
        self, passes: list[str], layers: list[LayerReport], floats: Notes, unverified: Notes
    ) -> None:
        self._passes, self._layers = passes, layers
        self._floats, self._unverified = floats, unverified

    @property
    def verdict(self) -> Verdict:
        """The worst layer's verdict: "exact", "rounding" or "wrong"."""
        return worst(layer.outcome.verdict for layer in self._layers)

    def _first_wrong(self) -> LayerReport | None:
        wrong = (layer for layer in self._layers if layer.outcome.verdict == "wrong")
        return min(wrong, key=lambda layer: max(layer.judgements), default=None)

    def to_json(self) -> dict[str, Any]:
        """What `qopt check --json` writes."""
        first = self._first_wrong()
        return {
            "verdict": self.verdict,
            "layers": [
                {
                    "name": layer.name,
                    "verdict": layer.outcome.verdict,
                    "mismatches": layer.outcome.mismatches,
                    "elements": layer.elements,
                }
                for layer in self._layers
            ],
            "first_wrong": first
            and {
                "name": first.name,
                "pass": self._passes[max(first.judgements)],
                "index": first.outcome.index,
                "cause": None,
            },
            "float_ops": [{"name": name, "reason": reason} for name, reason in self._floats],
            "unverified": [{"name": name, "reason": reason} for name, reason in self._unverified],
        }

    def __str__(self) -> str:
        changed = [layer for layer in self._layers if layer.judgements]
        layers = table(("layer", "op", "verdict", "differ", "of", "by up to"), _rows(changed))
        if unchanged := len(self._layers) - len(changed):
            layers += f"\n({unchanged} of {len(self._layers)} layers are changed by no pass)"
        passes = table(("pass", "verdict", "layers changed"), self._pass_rows())
        parts = [layers, passes, describe_notes(self._floats, self._unverified), self._conclusion()]
        return "\n\n".join(filter(None, parts))

    def _pass_rows(self) -> Iterable[tuple[str | int, ...]]:
        for index, name in enumerate(self._passes):
            judged = [x.judgements[index] for x in self._layers if index in x.judgements]
            yield name, worst(judgement.verdict for judgement in judged), len(judged)

    def _conclusion(self) -> str:
        if (first := self._first_wrong()) is None:
            return f"verdict: {self.verdict}"
        culprit = self._passes[max(first.judgements)]
        return (
            f"first wrong: {culprit}, in layer '{printable(first.name)}': {first.outcome.detail}\n"
            "verdict: wrong"
        )


def _rows(layers: list[LayerReport], most: int = 40) -> list[tuple[str | int, ...]]:
    """In a long table, the exact layers of each op share a row."""
    rows: dict[str | int, list[LayerReport]] = {}
    for index, layer in enumerate(layers):
        shares = len(layers) > most and layer.outcome.verdict == "exact"
        rows.setdefault(layer.kind if shares else index, []).append(layer)
    return [
        (f"({len(same)} layers)", same[0].kind, "exact", 0, sum(x.elements for x in same), "")
        if len(same) > 1
        else _row(same[0])
        for same in rows.values()
    ]


def _row(layer: LayerReport) -> tuple[str | int, ...]:
    outcome = layer.outcome
    unit = " step" + "s" * (outcome.largest != 1) if layer.counts_steps else ""
    largest = f"{outcome.largest:.6g}{unit}" if outcome.mismatches else ""
    name = printable(layer.name, 80)
    return name, layer.kind, outcome.verdict, outcome.mismatches, layer.elements, largest


def table(header: Sequence[str], rows: Iterable[Sequence[str | int]]) -> str:
    """Columns of text, with numbers aligned to the right."""
    lines = [header, *rows]
    widths = [max(len(str(line[column])) for line in lines) for column in range(len(header))]
    sides = [">" if isinstance(cell, int) else "<" for cell in lines[-1]]
    return "\n".join(
        "  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in lines
    )


def describe_notes(floats: Notes, unverified: Notes, most: int = 5) -> str:
    """What stayed float and what may differ from the back end, grouped by reason."""
    names: dict[tuple[str, str], list[str]] = {}
    for heading, notes in (("stays float", floats), ("may differ from the back end", unverified)):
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
