"""A comparison's report as one page."""

# pyright: reportPrivateUsage=false
# The page is another view of `Comparison`.

import math

import numpy as np

from ...reports.page import document, escaped, table
from ...reports.plots import HEIGHT, MARGIN, TOP, bar, figure, key, label, level, rect, ticks
from .advice import advice
from .losses import LayerLoss, Spread
from .report import COLUMNS, LEGEND, Comparison, cells, sqnr

_WIDTH = 900
_OWN_STYLE = ":is(th, td):nth-child(n+4) { text-align: right } .range { opacity: .15 }"


def _depth_plots(report: Comparison) -> str:
    layers, worst = report._layers, set(map(id, report._worst))
    levels = [-sqnr(powers) for x in layers for powers in (x.own, x.total)]
    top = 10 * math.floor(max(levels) / 10) + 10
    bottom = max(10 * math.ceil(min(levels) / 10) - 10, top - 80)
    pitch, most = min((_WIDTH - MARGIN) / len(layers), 60), max(x.gain for x in layers) or 1
    numbers = list(ticks(range(1, len(layers) + 1), pitch))
    errors = [level((x - bottom) / (top - bottom), x, _WIDTH) for x in range(bottom, top + 1, 10)]
    gains = [level(0, 0, _WIDTH), level(1, f"{most:.3g}", _WIDTH)]
    for index, layer in enumerate(layers):
        x, kind = MARGIN + index * pitch, "wrong" if id(layer) in worst else "rounding"
        for offset, what, colour, powers in (
            (0.1, "own", kind, layer.own),
            (0.5, "accumulated", "inherited", layer.total),
        ):
            tip = f"{layer.name}: {what} SQNR {sqnr(powers):.1f} dB"
            height = (-sqnr(powers) - bottom) / (top - bottom)
            errors.append(bar(x + offset * pitch, 0.4 * pitch, height, colour, tip))
        tip = f"{layer.name}: gain {layer.gain:.2f} dB"
        gains.append(bar(x + 0.1 * pitch, 0.8 * pitch, layer.gain / most, kind, tip))
    keys = (
        key("rounding", "own") + key("wrong", "own, of the worst") + key("inherited", "accumulated")
    )
    return figure(
        f"Error over signal in dB, by layer number{keys}", _WIDTH, errors + numbers
    ) + figure("Gain in dB if the layer stayed float", _WIDTH, gains + numbers)


def _histogram(spread: Spread) -> str:
    edges: list[float] = np.linspace(-spread.reach, spread.reach, len(spread.counts) + 1).tolist()
    filled, (first, last) = np.flatnonzero(spread.counts).tolist(), spread.limits
    low, high = min(edges[int(filled[0])], first), max(edges[int(filled[-1]) + 1], last)
    unit, peak = (_WIDTH - MARGIN) / (high - low), math.log1p(spread.counts.max())
    tip = f"range {first:.3g} to {last:.3g}"
    start = MARGIN + (first - low) * unit
    shapes = [
        rect(start, TOP, (last - first) * unit, HEIGHT, 'class="exact range"', tip),
        level(0, 0, _WIDTH),
        label(MARGIN, TOP + HEIGHT + 14, f"{low:.3g}", "start"),
        label(_WIDTH, TOP + HEIGHT + 14, f"{high:.3g}", "end"),
    ]
    for index in filled:
        left, right = edges[index : index + 2]
        kind = "wrong" if right < first or left > last else "rounding"
        height, tip = math.log1p(spread.counts[index]) / peak, f"{left:.3g} to {right:.3g}"
        shapes.append(bar(MARGIN + (left - low) * unit, (right - left) * unit, height, kind, tip))
    name = "widest range" if spread.is_dynamic else "range"
    keys = key("exact range", f"{name}, {first:.3g} to {last:.3g}") + key("wrong", "clipped")
    return figure(f"The values of its {spread.role}, on a logarithmic scale{keys}", _WIDTH, shapes)


def _section(number: int, layer: LayerLoss) -> str:
    spread = layer.worst_spread
    return (
        f'<section id="layer{number}"><h3>{number}. {escaped(layer.name)} '
        f"<small>{escaped(layer.kind)}, gain {layer.gain:.1f} dB</small></h3>"
        f"<p>{escaped(advice(layer))}</p>{_histogram(spread) if spread else ''}</section>"
    )


def page(report: Comparison, title: str) -> str:
    summary = [*report._summary().splitlines(), *filter(None, [report._gaps()])]
    if not report._layers:
        return document(title, None, [*summary, "No layer adds an error of its own."], {})
    numbers = {id(layer): number for number, layer in enumerate(report._layers, 1)}
    rows = ([numbers[id(x)], *map(escaped, cells(x))] for x in report._ranked)
    legend = f"<p><small>{'<br>'.join(LEGEND.splitlines())}</small></p>"
    parts = {
        "The worst layers": "\n".join(_section(numbers[id(x)], x) for x in report._worst),
        "Error along the depth": _depth_plots(report),
        "Layers": legend + table(["#", *COLUMNS], rows),
    }
    return document(title, None, summary, parts, _OWN_STYLE)
