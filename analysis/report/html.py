"""A check's report as one page that needs no script and no other file."""

# pyright: reportPrivateUsage=false
# The page is another view of `Report`, whose fields are private only to the public API.

import math
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from ...numerics.arrays import Array
from ...text import printable
from ..judging.verdicts import VERDICTS
from .results import LayerReport
from .text import Report, cause_ids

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
.exact { color: var(--exact) } .rounding { color: var(--rounding) } .wrong { color: var(--wrong) }
.unjudged { color: var(--unjudged) } .inherited { color: var(--carried) }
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
"""
_MOST_BARS, _MOST_CELLS, _MOST_DECADES = 256, 32, 8
_HEIGHT, _MARGIN, _TOP = 120, 48, 8
_COLUMNS = ("#", "layer", "op", "verdict", "cause", "differ", "of", "up to", "own", "inherited")


def _text(text: str) -> str:
    return escape(printable(text, 1000))


def _preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>" if text else ""


def _badge(verdict: str) -> str:
    return f'<b class="{verdict}">{verdict}</b>'


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _label(x: float, y: float, text: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _rect(x: float, y: float, width: float, height: float, attributes: str, tip: str) -> str:
    box = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f"<rect {box} {attributes}><title>{_text(tip)}</title></rect>"


def _bar(x: float, width: float, fraction: float, kind: str, tip: str) -> str:
    height = max(fraction * _HEIGHT, 1.5)
    return _rect(x, _TOP + _HEIGHT - height, width, height, f'class="{kind}"', tip)


def _level(fraction: float, text: object, width: int) -> str:
    y = _TOP + _HEIGHT * (1 - fraction)
    line = f'<line x1="{_MARGIN}" x2="{width}" y1="{y:.1f}" y2="{y:.1f}"/>'
    return line + _label(_MARGIN - 6, y + 4, text, "end")


def _ticks(labels: Sequence[int], pitch: float) -> Iterator[str]:
    for index in range(0, len(labels), math.ceil(36 / pitch)):
        yield _label(_MARGIN + (index + 0.5) * pitch, _TOP + _HEIGHT + 14, labels[index])


def _figure(caption: str, width: float, shapes: Sequence[str]) -> str:
    width, height = math.ceil(width) + 12, _TOP + _HEIGHT + 18
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    svg = f'<svg {size} role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def _error_plot(layers: dict[int, LayerReport], unit: str, width: int = 948) -> str:
    """Two bars for each layer, on a logarithmic scale."""
    errors = [e for x in layers.values() for e in (x.own_error, x.inherited_error) if e]
    # A lone inherited error, such as the final dequantize's, has nothing to stand beside.
    if len(errors) < 2 and not any(layer.own_error for layer in layers.values()):
        return ""
    top = math.floor(math.log10(max(errors))) + 1
    bottom = max(math.ceil(math.log10(min(errors))) - 1, top - _MOST_DECADES)
    pitch = min((width - _MARGIN) / len(layers), 60)
    shapes = [
        _level((power - bottom) / (top - bottom), f"{10.0**power:g}", width)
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
                    _bar(_MARGIN + (index + offset) * pitch, 0.4 * pitch, fraction, kind, tip)
                )
    shown = {layer.outcome.verdict for layer in layers.values() if layer.own_error}
    keys = [(verdict, f"own, {verdict}") for verdict in VERDICTS if verdict in shown]
    legend = "".join(
        f' &emsp;<span class="{kind}">&#9632;</span> {text}'
        for kind, text in [*keys, ("inherited", "inherited")]
    )
    caption = f"RMS error {unit}, by layer number{legend}"
    return _figure(caption, width, [*shapes, *_ticks(list(layers), pitch)])


def _binned(counts: Array, axis: int, most: int) -> tuple[Array, list[str], range]:
    """At most `most` sums of neighbours along `axis`, the indices in each, and their starts."""
    size = counts.shape[axis]
    starts = range(0, size, math.ceil(size / most))
    ends = [min(start + starts.step, size) - 1 for start in starts]
    names = [f"{a}" if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True)]
    return np.add.reduceat(counts, starts, axis), names, starts


def _histogram(counts: Array, noun: str, width: int) -> str:
    sums, names, starts = _binned(counts, 0, _MOST_BARS)
    pitch, peak = min((width - _MARGIN) / len(sums), 40), int(sums.max())
    shapes = [_level(0, 0, width), _level(1, peak, width), *_ticks(starts, pitch)]
    for index in np.flatnonzero(sums).tolist():
        tip = f"{noun} {names[index]}: {sums[index]} wrong"
        x = _MARGIN + (index + 0.1) * pitch
        shapes.append(_bar(x, 0.8 * pitch, sums[index] / peak, "wrong", tip))
    caption = f"Wrong elements by {noun}: in {np.count_nonzero(counts)} of {len(counts)}"
    return _figure(caption, width, shapes)


def _heat_map(counts: Array) -> str:
    """Over the last two axes."""
    image = counts.reshape(-1, *counts.shape[-2:]).sum(0)
    sums, rows, _ = _binned(image, 0, _MOST_CELLS)
    sums, columns, _ = _binned(sums, 1, _MOST_CELLS)
    across, down, peak = _HEIGHT / len(columns), _HEIGHT / len(rows), sums.max()
    shapes = [
        f'<rect class="frame" x="{_MARGIN}" y="{_TOP}" width="{_HEIGHT}" height="{_HEIGHT}"/>',
        _label(_MARGIN - 6, _TOP + 9, 0, "end"),
        _label(_MARGIN - 6, _TOP + _HEIGHT, image.shape[0] - 1, "end"),
        _label(_MARGIN, _TOP + _HEIGHT + 14, 0, "start"),
        _label(_MARGIN + _HEIGHT, _TOP + _HEIGHT + 14, image.shape[1] - 1, "end"),
    ]
    for row, column in np.argwhere(sums).tolist():
        shade = f'class="wrong" opacity="{0.15 + 0.85 * sums[row, column] / peak:.2f}"'
        tip = f"row {rows[row]}, column {columns[column]}: {sums[row, column]} wrong"
        shapes.append(_rect(_MARGIN + column * across, _TOP + row * down, across, down, shade, tip))
    return _figure("By row and column", _MARGIN + _HEIGHT, shapes)


def _wrong_layer(number: int, layer: LayerReport, culprit: str) -> str:
    channels, positions, plots = layer.errors_by_channel, layer.errors_by_position, ""
    if channels is not None and positions is not None and channels.any():
        if positions.ndim > 1:
            plots = _histogram(channels, "channel", 680) + _heat_map(positions)
        else:
            plots = _histogram(channels, "channel", 435) + _histogram(positions, "position", 435)
    causes = [f"<b>{_text(cause.id)}</b>: {_text(cause.explanation)}" for cause in layer.causes]
    why = "<br>".join(causes) or "Cause unknown"
    return (
        f'<section id="layer{number}"><h3>{number}. {_text(layer.name)} '
        f"<small>{_text(layer.kind)}, wrong in {_text(culprit)}</small></h3><p>{why}</p>"
        f"<p><small>{_text(layer.outcome.detail)}</small></p><div>{plots}</div></section>"
    )


def _row(number: int, layer: LayerReport) -> str:
    outcome, name, cause = layer.outcome, _text(layer.name), _text(cause_ids(layer))
    if outcome.verdict == "wrong":
        name = f'<a href="#layer{number}">{name}</a>'
    numbers = outcome.largest or None, layer.own_error, layer.inherited_error
    cells = [number, name, _text(layer.kind), _badge(outcome.verdict), cause]
    cells += [f"{outcome.mismatches:,}", f"{layer.elements:,}", *map(_number, numbers)]
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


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
        "The pass to blame": _preformatted("\n".join(report._blame()))
        + _preformatted(report._excerpts()),
        "Own and inherited error": plots
        and "<p>Own: what the layer adds to the error of its inputs. "
        f"Inherited: its whole distance from the model as written.</p>{plots}",
        "Layers": '<div class="scroll"><table><tr>'
        + "".join(f"<th>{column}</th>" for column in _COLUMNS)
        + "</tr>\n"
        + "\n".join(_row(number, layer) for number, layer in layers.items())
        + "</table></div>",
        "Other wrong layers": "\n".join(wrong.values()),
        "Notes": _preformatted(report._whole_text()) + _preformatted(report._notes()),
    }
    counts = "<br>".join(_text(line.capitalize()) for line in report._counts().splitlines())
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}: {report.verdict}</title><style>{_STYLE}</style></head><body>\n"
        f"<h1>{_text(title)}: {_badge(report.verdict)}{report._caveat()}</h1><p>{counts}</p>\n"
        + "".join(f"<h2>{heading}</h2>{body}\n" for heading, body in parts.items() if body)
        + "</body></html>\n"
    )
