"""A check's report as one page."""

# pyright: reportPrivateUsage=false
# The page is another view of `Report`, whose fields are private only to the public API.

import math

import numpy as np

from ...analysis.judging.verdicts import VERDICTS
from ...numerics.arrays import Array
from ...reports.page import badge, document, escaped, preformatted, table
from ...reports.plots import HEIGHT, MARGIN, TOP, bar, figure, key, label, level, rect, ticks
from .report import Report, cause_ids
from .tally import LayerReport

_MOST_BARS, _MOST_CELLS, _MOST_DECADES = 256, 32, 8
_COLUMNS = ("#", "layer", "op", "verdict", "cause", "differ", "of", "up to", "own", "inherited")


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _error_plot(layers: dict[int, LayerReport], unit: str, width: int = 948) -> str:
    """Two bars for each layer, on a logarithmic scale."""
    errors = [e for x in layers.values() for e in (x.own_error, x.inherited_error) if e]
    # A lone inherited error, such as the final dequantize's, has nothing to stand beside.
    if len(errors) < 2 and not any(layer.own_error for layer in layers.values()):
        return ""
    top = math.floor(math.log10(max(errors))) + 1
    bottom = max(math.ceil(math.log10(min(errors))) - 1, top - _MOST_DECADES)
    pitch = min((width - MARGIN) / len(layers), 60)
    shapes = [
        level((power - bottom) / (top - bottom), f"{10.0**power:g}", width)
        for power in range(bottom, top + 1)
    ]
    for index, layer in enumerate(layers.values()):
        for offset, what, kind, error in (
            (0.1, "own", layer.outcome.verdict, layer.own_error),
            (0.5, "inherited", "inherited", layer.inherited_error),
        ):
            if error:
                fraction = (math.log10(error) - bottom) / (top - bottom)
                tip = f"{layer.name}: {what} error {_number(error)}"
                shapes.append(
                    bar(MARGIN + (index + offset) * pitch, 0.4 * pitch, fraction, kind, tip)
                )
    shown = {layer.outcome.verdict for layer in layers.values() if layer.own_error}
    keys = [(verdict, f"own, {verdict}") for verdict in VERDICTS if verdict in shown]
    legend = "".join(key(*pair) for pair in [*keys, ("inherited", "inherited")])
    caption = f"RMS error {unit}, by layer number{legend}"
    return figure(caption, width, [*shapes, *ticks(list(layers), pitch)])


def _binned(counts: Array, axis: int, most: int) -> tuple[Array, list[str], range]:
    """At most `most` sums of neighbours along `axis`, the indices in each, and their starts."""
    size = counts.shape[axis]
    starts = range(0, size, math.ceil(size / most))
    ends = [min(start + starts.step, size) - 1 for start in starts]
    names = [f"{a}" if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True)]
    return np.add.reduceat(counts, starts, axis), names, starts


def _histogram(counts: Array, noun: str, width: int) -> str:
    sums, names, starts = _binned(counts, 0, _MOST_BARS)
    pitch, peak = min((width - MARGIN) / len(sums), 40), int(sums.max())
    shapes = [level(0, 0, width), level(1, peak, width), *ticks(starts, pitch)]
    for index in np.flatnonzero(sums).tolist():
        tip = f"{noun} {names[index]}: {sums[index]} wrong"
        x = MARGIN + (index + 0.1) * pitch
        shapes.append(bar(x, 0.8 * pitch, sums[index] / peak, "wrong", tip))
    caption = f"Wrong elements by {noun}: in {np.count_nonzero(counts)} of {len(counts)}"
    return figure(caption, width, shapes)


def _heat_map(counts: Array) -> str:
    """Over the last two axes."""
    image = counts.reshape(-1, *counts.shape[-2:]).sum(0)
    sums, rows, _ = _binned(image, 0, _MOST_CELLS)
    sums, columns, _ = _binned(sums, 1, _MOST_CELLS)
    across, down, peak = HEIGHT / len(columns), HEIGHT / len(rows), sums.max()
    shapes = [
        f'<rect class="frame" x="{MARGIN}" y="{TOP}" width="{HEIGHT}" height="{HEIGHT}"/>',
        label(MARGIN - 6, TOP + 9, 0, "end"),
        label(MARGIN - 6, TOP + HEIGHT, image.shape[0] - 1, "end"),
        label(MARGIN, TOP + HEIGHT + 14, 0, "start"),
        label(MARGIN + HEIGHT, TOP + HEIGHT + 14, image.shape[1] - 1, "end"),
    ]
    for row, column in np.argwhere(sums).tolist():
        shade = f'class="wrong" opacity="{0.15 + 0.85 * sums[row, column] / peak:.2f}"'
        tip = f"row {rows[row]}, column {columns[column]}: {sums[row, column]} wrong"
        shapes.append(rect(MARGIN + column * across, TOP + row * down, across, down, shade, tip))
    return figure("By row and column", MARGIN + HEIGHT, shapes)


def _wrong_layer(number: int, layer: LayerReport, culprit: str) -> str:
    channels, positions, plots = layer.errors_by_channel, layer.errors_by_position, ""
    if channels is not None and positions is not None and channels.any():
        if positions.ndim > 1:
            plots = _histogram(channels, "channel", 680) + _heat_map(positions)
        else:
            plots = _histogram(channels, "channel", 435) + _histogram(positions, "position", 435)
    causes = [f"<b>{escaped(cause.id)}</b>: {escaped(cause.explanation)}" for cause in layer.causes]
    why = "<br>".join(causes) or "Cause unknown"
    return (
        f'<section id="layer{number}"><h3>{number}. {escaped(layer.name)} '
        f"<small>{escaped(layer.kind)}, wrong in {escaped(culprit)}</small></h3><p>{why}</p>"
        f"<p><small>{escaped(layer.outcome.detail)}</small></p><div>{plots}</div></section>"
    )


def _row(number: int, layer: LayerReport) -> list[int | str]:
    outcome, name, cause = layer.outcome, escaped(layer.name), escaped(cause_ids(layer))
    if outcome.verdict == "wrong":
        name = f'<a href="#layer{number}">{name}</a>'
    numbers = outcome.largest or None, layer.own_error, layer.inherited_error
    cells = [number, name, escaped(layer.kind), badge(outcome.verdict), cause]
    cells += [f"{outcome.mismatches:,}", f"{layer.elements:,}", *map(_number, numbers)]
    return cells


def page(report: Report, title: str) -> str:
    layers = dict(enumerate(report._layers, 1))
    wrong = {
        number: _wrong_layer(number, layer, report._passes[max(layer.judgements)])
        for number, layer in layers.items()
        if layer.outcome.verdict == "wrong"
    }
    first = [wrong.pop(number) for number, layer in layers.items() if layer is report._first]
    plots = "".join(
        _error_plot({n: x for n, x in layers.items() if x.counts_steps == in_steps}, unit)
        for in_steps, unit in ((True, "in steps"), (False, "of floats, relative to their RMS"))
    )
    parts = {
        "First wrong layer": "".join(first),
        "The pass to blame": preformatted("\n".join(report._blame()))
        + preformatted(report._excerpts()),
        "Own and inherited error": plots
        and "<p>Own: what the layer adds to the error of its inputs. "
        f"Inherited: its whole distance from the model as written.</p>{plots}",
        "Layers": table(_COLUMNS, (_row(*pair) for pair in layers.items())),
        "Other wrong layers": "\n".join(wrong.values()),
        "Notes": preformatted(report._whole_text()) + preformatted(report._notes()),
    }
    counts = map(str.capitalize, report._counts().splitlines())
    return document(title, report.verdict, counts, parts, caveat=report._caveat())
