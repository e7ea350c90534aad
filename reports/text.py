"""Sections as text for a terminal."""

from collections.abc import Iterable

from .plots import Figure
from .sections import Card, Chapter, Line, Prose, Section, Table


def as_text(sections: Iterable[Section]) -> str:
    return "\n\n".join(_section(section) for section in sections if section)


def _section(section: Section) -> str:
    match section:
        case Prose():
            return "\n".join(_line(line) for line in section.lines if line)
        case Table():
            return "\n".join([*(_rows(section) if section.rows else []), *section.footer])
        case Figure():
            return section.caption
        case Card():
            return f"{section.title}: {_line(section.subtitle)}\n{as_text(section.prose)}"
        case Chapter():
            return f"{section.heading}\n{as_text(section.sections)}"


def _line(line: Line) -> str:
    return line if isinstance(line, str) else "".join(map(str, line))


def _rows(table: Table) -> list[str]:
    rows = [list(map(str, row)) for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if column in table.numeric else "<" for column in table.columns]
    return ["  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows]
