"""What a report is made of. All of it is plain text, which only a renderer marks up."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .plots import Figure, Tone


@dataclass(frozen=True)
class Span:
    """Text that a page sets off."""

    text: str
    tone: Tone | None = None
    link: str = ""
    """The id of a card."""
    tip: Sequence[str] = ()

    def __str__(self) -> str:
        return self.text


Line: TypeAlias = str | tuple[str | Span, ...]
Row: TypeAlias = Sequence[str | int | Span]


@dataclass(frozen=True)
class Prose:
    """A paragraph. Empty lines are left out."""

    lines: Sequence[Line]
    style: Literal["plain", "small", "verbatim"] = "plain"

    def __bool__(self) -> bool:
        return any(self.lines)


@dataclass(frozen=True)
class Table:
    """Without rows, only its footer shows."""

    columns: Sequence[str]
    rows: Sequence[Row]
    numeric: Collection[str] = ()
    """The columns that are aligned to the right."""
    footer: Sequence[str] = ()
    style: Literal["numbers", "prose", "terms", "matrix"] = "numbers"
    """In `terms` and in a `matrix`, the first cell is its row's heading."""

    def __bool__(self) -> bool:
        return bool(self.rows or self.footer)


@dataclass(frozen=True)
class Card:
    """A box about one layer or finding."""

    id: str
    title: str
    subtitle: Line
    prose: Sequence[Prose]
    figures: Sequence[Figure] = ()
    tone: Tone = "wrong"


@dataclass(frozen=True)
class Chapter:
    """It is left out if all of its sections are empty."""

    heading: str
    sections: Sequence["Section"]

    def __bool__(self) -> bool:
        return any(self.sections)


Section: TypeAlias = Table | Prose | Figure | Card | Chapter
