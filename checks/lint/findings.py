"""What lint found, as data and as text."""

from collections import Counter
from dataclasses import dataclass
from textwrap import fill
from typing import Any, Literal, TypeAlias

import numpy as np

from ...numerics.arrays import Array
from ...reports.json_form import json_report
from ...text import counted, printable

Severity: TypeAlias = Literal["error", "warning", "info"]
_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_MOST_LINES = 3


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    name: str
    detail: str
    advice: str
    """The same for every finding of its kind, so that they can be grouped."""


@dataclass(frozen=True)
class Findings:
    found: list[Finding]
    ruled_out: dict[str, tuple[int, int]]
    """For an id, in how many layers it is impossible, and how many it concerns."""

    def has(self, severity: Severity) -> bool:
        return any(finding.severity == severity for finding in self.found)

    def _ordered(self) -> list[Finding]:
        return sorted(self.found, key=lambda finding: _SEVERITIES.index(finding.severity))

    def to_json(self) -> dict[str, Any]:
        fields = {
            "findings": [
                {
                    "id": x.id,
                    "severity": x.severity,
                    "name": x.name,
                    "message": f"{x.detail}. {x.advice}",
                }
                for x in self._ordered()
            ],
            "ruled_out": [
                {"id": id, "layers": safe, "of": total}
                for id, (safe, total) in self.ruled_out.items()
            ],
        }
        return json_report("lint", fields)

    def __str__(self) -> str:
        groups: dict[tuple[str, str, str], list[Finding]] = {}
        for finding in self._ordered():
            groups.setdefault((finding.severity, finding.id, finding.advice), []).append(finding)
        return "\n\n".join([*map(_paragraph, groups.values()), "\n".join(self.summary())])

    def summary(self) -> list[str]:
        counts = Counter(finding.severity for finding in self.found)
        summary = [
            f"{id}: proved impossible in {safe} of {counted(total, 'layer')}"
            for id, (safe, total) in self.ruled_out.items()
        ]
        summary.append(
            f"{counted(counts['error'], 'error')}, {counted(counts['warning'], 'warning')}, "
            f"{counts['info']} for information"
        )
        return summary


def _paragraph(group: list[Finding]) -> str:
    first = group[0]
    shown = group if first.severity == "error" or first.id == "borrowed" else group[:_MOST_LINES]
    lines = [f"{first.severity}: {first.id}" + f" ({len(group)} times)" * (len(group) > 1)]
    lines += [f"  '{printable(x.name, 80)}': {printable(x.detail, 400)}" for x in shown]
    if rest := len(group) - len(shown):
        lines.append(f"  and {rest} more, which --json lists")
    return "\n".join([*lines, fill(first.advice, 100, initial_indent="  ", subsequent_indent="  ")])


def worst_of(severity: Array, *arrays: Array) -> tuple[str, list[Any]]:
    """Where `severity` is largest, as "channel 4: " or nothing, and each array's value there."""
    severity, *spread = np.broadcast_arrays(severity, *arrays)
    index = int(np.argmax(severity))
    noun = "channel" if severity.size == max(severity.shape, default=1) else "element"
    return f"{noun} {index}: " * (severity.size > 1), [x.item(index) for x in spread]
