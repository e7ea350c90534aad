"""A conformance run as one page: a matrix of ops and features, and the findings."""

# pyright: reportPrivateUsage=false
# The page is another view of `Conformance`.

from collections.abc import Sequence

from ...reports.page import badge, document, escaped, paragraph, preformatted
from ...text import first_few
from .cases.suite import FEATURES, Case
from .findings import Finding
from .report import Conformance
from .trial import FAULTS, OUTCOMES, Outcome, Result

_OWN_STYLE = """
.refused { color: var(--unjudged) } .crashed, .malformed { color: var(--wrong) }
.skipped { color: var(--dim) } section.refusal { border-left-color: var(--unjudged) }
#matrix :is(th, td) { text-align: center; min-width: 0; padding: 2px 4px; white-space: nowrap }
#matrix th:first-child { text-align: left; color: var(--ink); font-weight: normal }
#matrix thead th { vertical-align: bottom }
#matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
#matrix td[class] { background: color-mix(in srgb, currentColor 16%, transparent);
  border: 2px solid var(--paper); font-weight: bold }
#matrix a { display: block; text-decoration: none }
#arithmetic :is(th, td) { text-align: left; white-space: normal; overflow-wrap: normal }
"""
_MARKS: dict[Outcome, str] = dict(zip(OUTCOMES, "-=≈?RCM✗", strict=True))
_Results = Sequence[tuple[Case, Result]]


def _cell(results: _Results) -> str:
    """It shows the worst of its cases."""
    if not results:
        return "<td></td>"
    worst = max((result for _, result in results), key=lambda x: OUTCOMES.index(x.outcome))
    count = sum(result.outcome == worst.outcome for _, result in results)
    mark = _MARKS[worst.outcome]
    if worst.outcome in FAULTS:
        mark = f'<a href="#{worst.finding}">{mark} {count}/{len(results)}</a>'
    tip = "&#10;".join(escaped(f"{case.name}: {result.outcome}") for case, result in results)
    return f'<td class="{worst.outcome}" title="{tip}">{mark}</td>'


def _matrix(results: _Results) -> str:
    rows: dict[str, dict[str, list[tuple[Case, Result]]]] = {}
    for case, result in results:
        if case.feature:
            rows.setdefault(case.op, {}).setdefault(case.feature, []).append((case, result))
    features = [name for name in FEATURES if any(name in row for row in rows.values())]
    head = "".join(f"<th><span>{name}</span></th>" for name in features)
    body = "\n".join(
        f"<tr><th>{op}</th>{''.join(_cell(row.get(name, [])) for name in features)}</tr>"
        for op, row in rows.items()
    )
    legend = " &emsp;".join(f'<b class="{k}">{mark}</b>&nbsp;{k}' for k, mark in _MARKS.items())
    return body and (
        f"<p><small>{legend}. Each cell shows the worst of its cases.</small></p>"
        f'<div class="scroll"><table id="matrix"><thead><tr><th></th>{head}</tr></thead>\n'
        f"{body}</table></div>"
    )


def _section(finding: Finding, has_baseline: bool) -> str:
    case, result = finding.cases[0]
    lines = [f"{case.name}: {result.detail}"]
    lines += [f"Cause: {result.cause.id}: {result.cause.explanation}"] if result.cause else []
    lines += [f"Optimizer: {result.peer_pass}"] if result.peer_pass else []
    lines += [f"Reproducer: {finding.reproducer}"] if finding.reproducer else []
    age = ("new" if finding.is_new else "in the baseline") if has_baseline else ""
    cases = first_few([case.name for case, _ in finding.cases], 12)
    kind = ' class="refusal"' * (result.outcome == "refused")
    return (
        f'<section id="{finding.id}"{kind}><h3>{finding.id} <small>{badge(result.outcome)} {age}'
        f"</small></h3>{paragraph(lines)}<p><small>{escaped(cases)}</small></p></section>"
    )


def _arithmetic(report: Conformance) -> str:
    if not (found := report._arithmetic):
        return ""
    rows = "".join(
        f"<tr><th>{escaped(x.family)}</th><td>{escaped(x.formula or x.status)}</td>"
        f"<td>{escaped(x.detail)}</td></tr>"
        for x in found.families
    )
    table = f'<div class="scroll"><table id="arithmetic">{rows}</table></div>'
    return paragraph([found.summary]) + table + preformatted(found.toml or "")


def page(report: Conformance, title: str) -> str:
    parts = {
        "Ops and features": _matrix(report._results),
        "Findings": "\n".join(_section(x, report._has_baseline) for x in report._findings),
        "Arithmetic": _arithmetic(report),
        "Versions": paragraph(f"{name} {value}" for name, value in report._versions.items()),
    }
    summary = [*report._counts(), *report._conclusion()]
    return document(title, report.verdict, summary, parts, _OWN_STYLE)
