"""What was proved, as data and as text."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill
from typing import Any

from ...analysis.judging.verdicts import VERDICTS, Verdict
from ...reports.json_form import json_report
from ...text import first_few, printable
from ..check.report import describe_notes, table, worst
from .witnesses import Witness, write_witnesses

FREE_INPUTS = (
    "Each layer's inputs are taken as free, so the earlier layers may never produce the codes on "
    "which it differs."
)
COLUMNS = ("layer", "verdict", "max steps", "share that differs")
_MOST_ROWS, _MOST_REASONS = 60, 10


@dataclass(frozen=True)
class LayerProof:
    name: str
    verdict: Verdict
    max_steps: int | None = None
    is_complete: bool = False
    """Whether `max_steps` holds for every input, and is not just the largest that was seen."""
    share: float | None = None
    reason: str = ""
    is_arithmetic: bool = True
    """False for a layer that only moves values or counts, and that no pass has changed."""
    witness: Witness | None = field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "verdict": self.verdict,
            "max_steps": self.max_steps,
            "complete": self.is_complete,
            "share": self.share,
            "witness_steps": self.witness and whole_steps(self.witness.steps),
            "reason": self.reason or None,
        }

    def row(self) -> tuple[str, ...]:
        steps = "" if self.max_steps is None else str(self.max_steps)
        if steps and not self.is_complete:
            steps = f"at least {steps}"
        elif self.max_steps and self.max_steps != (self.witness and self.witness.steps):
            steps = f"at most {steps}"
        share = f"{self.share:.2g}" if self.share else ""
        return printable(self.name, 60), self.verdict, steps, share


def whole_steps(steps: float | None) -> int | None:
    return int(steps) if steps is not None and math.isfinite(steps) else None


class Proof:
    """The verdict of each layer for every input that it can be given."""

    def __init__(self, target: str, layers: list[LayerProof], unverified: list[tuple[str, str]]):
        self._target, self._layers, self._unverified = target, layers, unverified

    @property
    def _proves_nothing(self) -> bool:
        return not any(x.is_arithmetic and x.verdict != "unjudged" for x in self._layers)

    @property
    def verdict(self) -> Verdict:
        found = "unjudged" if self._proves_nothing else worst(x.verdict for x in self._layers)
        return "unjudged" if self._unverified and found != "wrong" else found

    def to_json(self) -> dict[str, Any]:
        """What `qopt prove --json` writes."""
        fields = {
            "verdict": self.verdict,
            "target": self._target,
            "layers": [layer.to_json() for layer in self._layers],
            "unverified": [{"name": name, "reason": reason} for name, reason in self._unverified],
        }
        return json_report("prove", fields)

    def write_witnesses(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write a folder with `model.onnx` and `inputs.npz` for each layer that can differ."""
        found = [(i, x.name, x.witness) for i, x in enumerate(self._layers) if x.witness]
        return write_witnesses(Path(folder), found)

    def _unjudged(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for layer in self._layers:
            if layer.verdict == "unjudged":
                names.setdefault(layer.reason, []).append(f"'{printable(layer.name, 60)}'")
        return [f"unjudged: {first_few(x, 3)}: {printable(reason)}" for reason, x in names.items()]

    def __str__(self) -> str:
        listed = [x for x in self._layers if x.verdict in ("rounding", "wrong")]
        kept = {id(x) for x in sorted(listed, key=lambda x: x.verdict != "wrong")[:_MOST_ROWS]}
        parts: list[str] = []
        if listed:
            rows = [layer.row() for layer in listed if id(layer) in kept]
            parts.append(table(COLUMNS, rows))
            if rest := len(listed) - len(rows):
                parts[-1] += f"\nand {rest} more, which --json lists"
        wrong = [layer for layer in listed if layer.verdict == "wrong"][:_MOST_REASONS]
        notes = [f"wrong: '{printable(x.name, 80)}': {printable(x.reason, 300)}" for x in wrong]
        notes += [*self._unjudged(), describe_notes([], self._unverified)]
        parts += ["\n".join(filter(None, notes)), fill(FREE_INPUTS, 100) if listed else ""]
        return "\n\n".join(filter(None, [*parts, self._summary()]))

    def _summary(self) -> str:
        counts = Counter(layer.verdict for layer in self._layers)
        summary = ", ".join(
            f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict]
        )
        if self._proves_nothing:
            summary = "no layer of integer arithmetic was proved"
        return f"{self.verdict} under {printable(self._target, 80)}: {summary}"
