"""A comparison's report as one page that needs no script and no other file."""

# pyright: reportPrivateUsage=false
# The page is another view of `Comparison`, drawn with the parts of the checker's page.

import math

import numpy as np

from .advice import advice
from .comparison import COLUMNS, LEGEND, Comparison, cells, sqnr
from .html import (
    _HEIGHT,
    _MARGIN,
    _STYLE,
    _TOP,
    _bar,
    _figure,
    _label,
    _level,
    _rect,
    _text,
    _ticks,
)
from .losses import LayerLoss, Spread

_WIDTH = 900
_OWN_STYLE = ":is(th, td):nth-child(n+4) { text-align: right } .range { opacity: .15 }"


def _key(kind: str, text: str) -> str:
    return f' &emsp;<span class="{kind}">&#9632;</span> {text}'


def _depth_plots(report: Comparison) -> str:
    layers, worst = report._layers, set(map(id, report._worst))
    levels = [-sqnr(powers) for x in layers for powers in (x.own, x.total)]
    top = 10 * math.floor(max(levels) / 10) + 10
    bottom = max(10 * math.ceil(min(levels) / 10) - 10, top - 80)
    pitch, most = min((_WIDTH - _MARGIN) / len(layers), 60), max(x.gain for x in layers) or 1
    ticks = list(_ticks(range(1, len(layers) + 1), pitch))
    errors = [_level((x - bottom) / (top - bottom), x, _WIDTH) for x in range(bottom, top + 1, 10)]
    gains = [_level(0, 0, _WIDTH), _level(1, f"{most:.3g}", _WIDTH)]
    for index, layer in enumerate(layers):
        x, kind = _MARGIN + index * pitch, "wrong" if id(layer) in worst else "rounding"
        for offset, what, colour, powers in (
            (0.1, "own", kind, layer.own),
            (0.5, "accumulated", "inherited", layer.total),
        ):
            tip = f"{layer.name}: {what} SQNR {sqnr(powers):.1f} dB"
            height = (-sqnr(powers) - bottom) / (top - bottom)
            errors.append(_bar(x + offset * pitch, 0.4 * pitch, height, colour, tip))
        tip = f"{layer.name}: gain {layer.gain:.2f} dB"
        gains.append(_bar(x + 0.1 * pitch, 0.8 * pitch, layer.gain / most, kind, tip))
    keys = (
        _key("rounding", "own")
        + _key("wrong", "own, of the worst")
        + _key("inherited", "accumulated")
    )
    return _figure(
        f"Error over signal in dB, by layer number{keys}", _WIDTH, errors + ticks
    ) + _figure("Gain in dB if the layer stayed float", _WIDTH, gains + ticks)


def _histogram(spread: Spread) -> str:
    edges: list[float] = np.linspace(-spread.reach, spread.reach, len(spread.counts) + 1).tolist()
    filled, (first, last) = np.flatnonzero(spread.counts).tolist(), spread.limits
    low, high = min(edges[int(filled[0])], first), max(edges[int(filled[-1]) + 1], last)
    unit, peak = (_WIDTH - _MARGIN) / (high - low), math.log1p(spread.counts.max())
    tip = f"range {first:.3g} to {last:.3g}"
    start = _MARGIN + (first - low) * unit
    shapes = [
        _rect(start, _TOP, (last - first) * unit, _HEIGHT, 'class="exact range"', tip),
        _level(0, 0, _WIDTH),
        _label(_MARGIN, _TOP + _HEIGHT + 14, f"{low:.3g}", "start"),
        _label(_WIDTH, _TOP + _HEIGHT + 14, f"{high:.3g}", "end"),
    ]
    for index in filled:
        left, right = edges[index : index + 2]
        kind = "wrong" if right < first or left > last else "rounding"
        height, tip = math.log1p(spread.counts[index]) / peak, f"{left:.3g} to {right:.3g}"
        shapes.append(_bar(_MARGIN + (left - low) * unit, (right - left) * unit, height, kind, tip))
    name = "widest range" if spread.is_dynamic else "range"
    keys = _key("exact range", f"{name}, {first:.3g} to {last:.3g}") + _key("wrong", "clipped")
    return _figure(f"The values of its {spread.role}, on a logarithmic scale{keys}", _WIDTH, shapes)


def _section(number: int, layer: LayerLoss) -> str:
    spread = layer.worst_spread
    return (
        f'<section id="layer{number}"><h3>{number}. {_text(layer.name)} '
        f"<small>{_text(layer.kind)}, gain {layer.gain:.1f} dB</small></h3>"
        f"<p>{_text(advice(layer))}</p>{_histogram(spread) if spread else ''}</section>"
    )


def _row(tag: str, texts: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts) + "</tr>\n"


def page(report: Comparison, title: str) -> str:
    numbers = {id(layer): number for number, layer in enumerate(report._layers, 1)}
    summary = "<br>".join(map(_text, report._summary().splitlines()))
    body = "<p>No layer adds an error of its own.</p>"
    if report._layers:
        rows = "".join(_row("td", [str(numbers[id(x)]), *cells(x)]) for x in report._ranked)
        body = (
            "<h2>The worst layers</h2>"
            + "\n".join(_section(numbers[id(layer)], layer) for layer in report._worst)
            + f"<h2>Error along the depth</h2>{_depth_plots(report)}\n<h2>Layers</h2>"
            + f"<p><small>{'<br>'.join(LEGEND.splitlines())}</small></p>"
            + f'<div class="scroll"><table>{_row("th", ["#", *COLUMNS])}{rows}</table></div>'
        )
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}</title><style>{_STYLE}{_OWN_STYLE}</style></head><body>\n"
        f"<h1>{_text(title)}</h1><p>{summary}</p><p>{_text(report._gaps())}</p>\n"
        f"{body}</body></html>\n"
    )
