"""The parts of a page's bar charts, in SVG."""

import math
from collections.abc import Iterator, Sequence

from .page import escaped

HEIGHT, MARGIN, TOP = 120, 48, 8


def label(x: float, y: float, text: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def rect(x: float, y: float, width: float, height: float, attributes: str, tip: str) -> str:
    box = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f"<rect {box} {attributes}><title>{escaped(tip)}</title></rect>"


def bar(x: float, width: float, fraction: float, kind: str, tip: str) -> str:
    height = max(fraction * HEIGHT, 1.5)
    return rect(x, TOP + HEIGHT - height, width, height, f'class="{kind}"', tip)


def level(fraction: float, text: object, width: int) -> str:
    y = TOP + HEIGHT * (1 - fraction)
    line = f'<line x1="{MARGIN}" x2="{width}" y1="{y:.1f}" y2="{y:.1f}"/>'
    return line + label(MARGIN - 6, y + 4, text, "end")


def ticks(labels: Sequence[int], pitch: float) -> Iterator[str]:
    for index in range(0, len(labels), math.ceil(36 / pitch)):
        yield label(MARGIN + (index + 0.5) * pitch, TOP + HEIGHT + 14, labels[index])


def figure(caption: str, width: float, shapes: Sequence[str]) -> str:
    width, height = math.ceil(width) + 12, TOP + HEIGHT + 18
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    svg = f'<svg {size} role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def key(kind: str, text: str) -> str:
    return f' &emsp;<span class="{kind}">&#9632;</span> {text}'
