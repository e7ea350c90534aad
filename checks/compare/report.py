"""A comparison's report, as text and as JSON."""

from typing import Any

from ...numerics.arrays import Array
from ...numerics.distance import decibels
from ...reports.json_form import json_report
from ...text import counted, first_few, printable
from .advice import advice
from .losses import SHARES, LayerLoss

_MOST_ROWS, _MOST_ADVISED, _LEAST_GAIN, _MOST_DECIBELS = 10, 3, 0.1, 200.0
COLUMNS = ("layer", "op", "gain", "own", "inherited", "clipped", *SHARES)
LEGEND = (
    "gain: the dB that the output would win if the layer stayed float, estimated.\n"
    "own, inherited: the SQNR in dB of the layer alone, and of its inputs.\n"
    "weights, rounding, clipping: the shares of its own error."
)


def sqnr(powers: Array) -> float:
    """Bounded, since JSON has no infinity."""
    return max(-_MOST_DECIBELS, min(decibels(*powers), _MOST_DECIBELS))


def cells(layer: LayerLoss) -> list[str]:
    inherited = f"{sqnr(layer.inherited):.1f}" if layer.inherited[1] else "exact"
    numbers = [f"{layer.gain:.2f}", f"{sqnr(layer.own):.1f}", inherited, f"{layer.clipped:.2%}"]
    shares = [f"{share:.0%}" for share in layer.shares.values()]
    return [printable(layer.name), printable(layer.kind), *numbers, *shares]


class Comparison:
    """Where a quantized model lost accuracy. Print it, or ask for `to_json()`."""

    def __init__(
        self,
        layers: list[LayerLoss],
        outputs: dict[str, Array],
        centred: dict[str, Array],
        unmatched: list[str],
        samples: int,
    ) -> None:
        self._layers, self._unmatched, self._samples = layers, unmatched, samples
        self._outputs = {name: sqnr(powers) for name, powers in outputs.items()}
        self._centred = {name: sqnr(powers) for name, powers in centred.items()}
        self._ranked = sorted(layers, key=lambda layer: -layer.gain)
        self._worst = [x for x in self._ranked[:_MOST_ADVISED] if x.gain >= _LEAST_GAIN]
        self._worst = self._worst or self._ranked[:1]

    @property
    def output_sqnr(self) -> float:
        """Of the worst output, in dB."""
        return min(self._outputs.values())

    def to_json(self) -> dict[str, Any]:
        layers = [
            {
                "name": layer.name,
                "op": layer.kind,
                "nodes": layer.nodes,
                "gain": layer.gain,
                "own_sqnr": sqnr(layer.own),
                "inherited_sqnr": sqnr(layer.inherited),
                "sqnr": sqnr(layer.total),
                "clipped": layer.clipped,
                "shares": layer.shares,
                "advice": advice(layer) if any(layer is x for x in self._worst) else None,
            }
            for layer in self._ranked
        ]
        fields = {
            "output_sqnr": self.output_sqnr,
            "outputs": [
                {"name": name, "sqnr": x, "centred_sqnr": self._centred.get(name)}
                for name, x in self._outputs.items()
            ],
            "samples": self._samples,
            "layers": layers,
            "unmatched": self._unmatched,
        }
        return json_report("compare", fields)

    def _summary(self) -> str:
        name = printable(min(self._outputs, key=self._outputs.__getitem__))
        samples = counted(self._samples, "sample")
        if self.output_sqnr == _MOST_DECIBELS:
            return f"The outputs are the same on {samples}."
        worst = f", the worst of {len(self._outputs)}," if len(self._outputs) > 1 else ""
        lines = [f"Output '{name}'{worst} has an SQNR of {self.output_sqnr:.1f} dB on {samples}."]
        lines += [
            f"Most of '{printable(name)}' is an offset that softmax ignores. Without it, the SQNR "
            f"is {centred:.1f} dB, and gains refer to that."
            for name, centred in self._centred.items()
        ]
        return "\n".join(lines)

    def _gaps(self) -> str:
        if not self._unmatched:
            return ""
        names = first_few([printable(name) for name in self._unmatched], 8)
        return f"No counterpart was found for the results of {names}. They count with later layers."

    def _table(self) -> str:
        rows = [list(COLUMNS), *map(cells, self._ranked[:_MOST_ROWS])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if index < 2 else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        if len(self._ranked) > _MOST_ROWS:
            lines.append(f"and {len(self._ranked) - _MOST_ROWS} more, which --json and --html list")
        return "\n".join([*lines, "", LEGEND])

    def __str__(self) -> str:
        table = self._table() if self._layers else "No layer adds an error of its own."
        sentences = [f"{printable(layer.name)}: {advice(layer)}" for layer in self._worst]
        return "\n\n".join(filter(None, [self._summary(), table, *sentences, self._gaps()]))
