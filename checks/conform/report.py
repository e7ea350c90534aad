"""What a conformance run found, as data and as text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ...analysis.judging.verdicts import VERDICTS, Verdict
from ...reports.json_form import json_report
from ...text import first_few, printable
from ..check.report import table, worst
from .cases.suite import RANDOM, Case
from .findings import Finding
from .identify.result import Identification
from .trial import OUTCOMES, RIGHT, Outcome, Result

_VERDICTS: dict[Outcome, Verdict] = {
    **{verdict: verdict for verdict in VERDICTS},
    "skipped": "exact",
    "refused": "unjudged",
    "crashed": "wrong",
    "malformed": "wrong",
}


@dataclass(frozen=True, repr=False)
class Conformance:
    """The result of `qopt.conform`. `str()` gives a table for people."""

    _peer: str
    _versions: dict[str, str]
    _results: Sequence[tuple[Case, Result]]
    _findings: Sequence[Finding]
    _arithmetic: Identification | None
    _has_baseline: bool
    _out: str | None
    _is_cut_short: bool

    @property
    def _is_judged(self) -> bool:
        if not self._results and self._arithmetic:
            return self._arithmetic.target is not None
        return any(result.outcome in (*RIGHT, "wrong") for _, result in self._results)

    @property
    def verdict(self) -> Verdict:
        """The worst of the cases'. A crash is wrong, and a refusal is unjudged."""
        found: list[Verdict] = [_VERDICTS[result.outcome] for _, result in self._results]
        return worst([*found, "exact" if self._is_judged and found else "unjudged"])

    @property
    def passed(self) -> bool:
        """The run came to its end, judged something, and found nothing that a baseline lacks."""
        is_known = not any(finding.is_new for finding in self._findings)
        return self._is_judged and is_known and not self._is_cut_short

    def to_json(self) -> dict[str, Any]:
        """What `qopt conform --json` writes."""
        found = self._arithmetic
        fields = {
            "peer": self._peer,
            "versions": self._versions,
            "verdict": self.verdict,
            "passed": self.passed,
            "findings": [finding.to_json() for finding in self._findings],
            "arithmetic": found
            and {
                "summary": found.summary,
                "built_in": found.built_in,
                "toml": found.toml,
                "families": list(map(asdict, found.families)),
            },
            "cases": [
                {"name": case.name, "outcome": result.outcome, "detail": result.detail or None}
                for case, result in self._results
            ],
        }
        return json_report("conform", fields)

    def _counts(self) -> list[str]:
        lines: list[str] = []
        for title, is_random in (("fixed suite", False), ("random graphs", True)):
            found = Counter(r.outcome for c, r in self._results if (c.op == RANDOM) == is_random)
            if found:
                counts = ", ".join(
                    f"{found[name]} {name}" for name in OUTCOMES[::-1] if found[name]
                )
                lines.append(f"{title}: {counts}")
        for outcome in ("unjudged", "skipped"):
            if cases := [(c.name, r.detail) for c, r in self._results if r.outcome == outcome]:
                lines.append(f"{outcome}, for example {cases[0][0]}: {printable(cases[0][1])}")
        return lines

    def _conclusion(self) -> list[str]:
        lines: list[str] = []
        if self._has_baseline:
            new = [finding.id for finding in self._findings if finding.is_new]
            lines.append(f"not in the baseline: {', '.join(new) or 'none'}")
        if self._findings and self._out is None:
            lines.append("--out DIR writes a reproducer and a bug report for each finding")
        elif lost := [finding.id for finding in self._findings if not finding.reproducer]:
            lines.append(f"no script reproduced: {', '.join(lost)}")
        if self._is_cut_short:
            lines.append("the run was cut short, since the peer kept running out of time")
        if not self._is_judged:
            lines.append("no case could be judged")
        return lines

    def __str__(self) -> str:
        numbers = [x for x in self._findings if x.result.outcome == "wrong"]
        rows = [(x.id, len(x.cases), first_few(x.ops, 3)) for x in numbers]
        parts = [table(("wrong numbers", "cases", "in"), rows)] if rows else []
        parts.append(
            "\n".join(
                f"{x.id}: {len(x.cases)} in {first_few(x.ops, 3)}\n  {printable(x.result.detail)}"
                for x in self._findings[len(numbers) :]
            )
        )
        if found := self._arithmetic:
            rows = [(x.family, x.formula or x.status) for x in found.families]
            parts.append(f"{table(('ops', 'formula'), rows)}\narithmetic: {found.summary}")
        lines = [*self._counts(), *self._conclusion(), f"verdict: {self.verdict}"]
        return "\n\n".join(filter(None, [*parts, "\n".join(lines)]))
