"""The frame of every report's page, which needs no script and no other file."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ..text import printable

_STYLE = """
:root { color-scheme: light dark; --ink: #1f2430; --dim: #626b7a; --line: #dde1e8; --paper: #fff;
  --exact: #1a7f4b; --rounding: #2563b8; --unjudged: #946200; --wrong: #c92a2a; --carried: #b9c2d0 }
@media (prefers-color-scheme: dark) { :root { --ink: #e3e6ec; --dim: #9aa3b2; --line: #353b47;
  --paper: #171a21; --exact: #4cc38a; --rounding: #6ea8fe; --unjudged: #e0b341; --wrong: #ff6b6b;
  --carried: #4a5364 } }
body { font: 14px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 960px; margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 24px 0 6px }
h3 { font-size: 14px; margin: 0 } h3 small { font-weight: normal }
p { margin: 4px 0 } a { color: inherit }
pre { white-space: pre-wrap } figure { margin: 6px 0; max-width: 100% }
small, figcaption, th { color: var(--dim); font-size: 12px }
.exact { color: var(--exact) } .rounding, .info { color: var(--rounding) }
.wrong, .error { color: var(--wrong) }
.unjudged, .warning { color: var(--unjudged) } .inherited { color: var(--carried) }
section { border: 1px solid var(--line); border-left: 4px solid var(--wrong); border-radius: 6px;
  padding: 10px 14px; margin: 12px 0 }
section div { display: flex; flex-wrap: wrap; gap: 0 24px }
svg { display: block; max-width: 100%; height: auto; fill: currentColor }
svg text { fill: var(--dim); font-size: 11px } svg line { stroke: var(--line) }
svg .frame { fill: none; stroke: var(--line) }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 12px }
th, td { text-align: left; padding: 3px 6px; border-bottom: 1px solid var(--line) }
th, td:not(:nth-child(2)) { white-space: nowrap } td:nth-child(2) { min-width: 10em }
:is(th, td):is(:first-child, :nth-child(n+6)) { text-align: right }
.prose :is(th, td):nth-child(n) { text-align: left; vertical-align: top; overflow-wrap: normal }
.prose td:last-child { white-space: normal; overflow-wrap: anywhere }
.prose td:nth-child(2) { overflow-wrap: anywhere }
"""


def escaped(text: str) -> str:
    return escape(printable(text, 1000))


def preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>" if text else ""


def badge(verdict: str) -> str:
    return f'<b class="{verdict}">{verdict}</b>'


def paragraph(lines: Iterable[str]) -> str:
    return f"<p>{'<br>'.join(map(escaped, lines))}</p>"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> str:
    """The cells are HTML already. A table of the kind `prose` has long texts, not numbers."""
    lines = ["".join(f"<th>{column}</th>" for column in columns)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="scroll {kind}"><table>{body}</table></div>'


def document(
    title: str,
    verdict: str | None,
    summary: Iterable[str],
    parts: Mapping[str, str],
    style: str = "",
    caveat: str = "",
) -> str:
    """`parts` is HTML by heading, and those that are empty are left out."""
    plain, marked = (f": {verdict}", f": {badge(verdict)}") if verdict else ("", "")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escaped(title)}{plain}</title><style>{_STYLE}{style}</style></head><body>\n"
        f"<h1>{escaped(title)}{marked}{caveat}</h1>{paragraph(summary)}\n"
        + "".join(f"<h2>{heading}</h2>{body}\n" for heading, body in parts.items() if body)
        + "</body></html>\n"
    )
