"""Bar charts, as shapes in pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

HEIGHT, MARGIN, TOP = 120, 48, 8
BOTTOM = TOP + HEIGHT
AXIS = BOTTOM + 14
"""Where the labels under a chart stand."""

Tone: TypeAlias = Literal[
    "exact", "rounding", "unjudged", "wrong", "strong", "dim", "faint", "shaded", "frame"
]
"""A colour of the style sheet."""


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    tone: Tone
    tip: str = ""
    opacity: float = 1


class Label(NamedTuple):
    x: float
    y: float
    text: str | int
    anchor: Literal["start", "middle", "end"] = "middle"


@dataclass
class Figure:
    caption: str
    width: int
    legend: Sequence[tuple[Tone, str]] = ()
    rects: list[Rect] = field(default_factory=list[Rect])
    labels: list[Label] = field(default_factory=list[Label])
    levels: list[float] = field(default_factory=list[float])
    """The y of each horizontal line."""

    def add_bar(self, x: float, width: float, fraction: float, tone: Tone, tip: str) -> None:
        height = max(fraction * HEIGHT, 1.5)
        self.rects.append(Rect(x, BOTTOM - height, width, height, tone, tip))

    def add_level(self, fraction: float, text: str | int) -> None:
        self.levels.append(y := BOTTOM - HEIGHT * fraction)
        self.labels.append(Label(MARGIN - 6, y + 4, text, "end"))

    def add_columns(self, names: Sequence[int], widest: int = 60) -> float:
        """Share the width among columns, label those that have room, and give their pitch."""
        pitch = min((self.width - MARGIN) / len(names), widest)
        for index in range(0, len(names), math.ceil(36 / pitch)):
            self.labels.append(Label(MARGIN + (index + 0.5) * pitch, AXIS, names[index]))
        return pitch
