"""Faults, grouped by cause and optimizer, and those that an earlier report already has."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...errors import Error
from ...formats.files import read_bytes
from ...reports.reportable import heading
from ...text import grouped, printable, refuse_lfs_pointer
from .cases.suite import Case
from .trial import FAULTS, Result


@dataclass
class Finding:
    id: str
    cases: list[tuple[Case, Result]]
    is_new: bool = True
    reproducer: str | None = None
    """Its folder."""

    @property
    def result(self) -> Result:
        return self.cases[0][1]

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(case.op for case, _ in self.cases))

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.result.outcome,
            "cause": self.result.cause_id,
            "peer_pass": self.result.peer_pass,
            "detail": self.result.detail,
            "cases": [case.name for case, _ in self.cases],
            "new": self.is_new,
            "reproducer": self.reproducer,
        }


@dataclass(frozen=True)
class Baseline:
    findings: frozenset[str]
    outcomes: dict[str, str]
    """By the name of each case."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        name = printable(os.fspath(path), 1000)
        data = read_bytes(Path(path), name)
        try:
            refuse_lfs_pointer(data)
            report = json.loads(data)
            if all(report[key] == value for key, value in heading("conform").items()):
                outcomes = {case["name"]: case["outcome"] for case in report["cases"]}
                return cls(frozenset(finding["id"] for finding in report["findings"]), outcomes)
        except Error as error:
            raise Error(f"{name}: {error}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise Error(f"{name}: a baseline is a report that `qopt conform --json` wrote")

    def has(self, finding: Finding) -> bool:
        """A known fault must not hide a case that has changed."""
        return finding.id in self.findings and all(
            self.outcomes.get(case.name, result.outcome) == result.outcome
            for case, result in finding.cases
        )


def group(results: Iterable[tuple[Case, Result]], baseline: Baseline | None) -> list[Finding]:
    """Wrong numbers come first."""
    cases = grouped((x.finding, (case, x)) for case, x in results if x.outcome in FAULTS)
    findings = [Finding(name, found) for name, found in cases.items()]
    for finding in findings:
        finding.is_new = not (baseline and baseline.has(finding))
    return sorted(findings, key=lambda x: -FAULTS.index(x.result.outcome))
