"""Lint's findings as one page."""

from ...reports.page import badge, document, escaped, table
from .findings import Findings


def page(findings: Findings, title: str) -> str:
    rows = [
        (badge(x["severity"]), escaped(x["name"]), x["id"], escaped(x["message"]))
        for x in findings.to_json()["findings"]
    ]
    listed = table(("severity", "where", "rule", "finding"), rows, "prose") if rows else ""
    return document(title, None, findings.summary(), {"Findings": listed})
