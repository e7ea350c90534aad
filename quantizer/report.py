"""What the quantizer says at the end: quality, size, the worst layers, and what to do next."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects.base import Op
from ..dialects.interfaces import Product
from ..dialects.locations import label
from ..dialects.onnx.constant import ConstantOp
from ..dialects.onnx.weight_only import WeightOnly
from ..dialects.program import all_ops, body_ops, entry
from ..dialects.tensors import dtype_of, shape_of
from ..numerics.arrays import Array, bit_width, is_integer
from ..numerics.distance import Powers, decibels, powers
from ..passes.list_float_ops import float_ops
from ..reports.sections import Prose, Section
from ..text import counted, first_few, grouped, printable
from .hooked_run import HookedRun
from .keeping import KEPT
from .marks import PRODUCTS
from .tuning.budget import SPARED, Outcome
from .tuning.copies import QuantizedCopy
from .tuning.fidelity import Fidelity

_WORST_LAYERS = 5
_POOR_DB, _GOOD_DB = 20, 30
_POOR_DIVERGENCE = math.log(1.05)
"""About 5% more perplexity."""


@dataclass(frozen=True)
class Summary:
    original: ModuleOp
    model: QuantizedCopy
    search: Outcome | None
    own_sqnr: dict[Op, float] = field(default_factory=dict[Op, float])
    fidelity: Fidelity | None = None
    """`None` without data, or without a quantized layer."""

    def sections(self) -> list[Section]:
        module = self.model.module
        lines = _left_in_float(module)
        size = f"Size of the weights: {_size(self.original)} before, {_size(module)} after"
        if not self.model.layers:
            lines.append(_why_nothing(module))
        elif self.fidelity is None:
            lines += [size, "The accuracy was not measured: give --calibration DATA to see it."]
        else:
            lines += _spared_layers(self.search) if self.search else []
            lines.append(f"Worst of {len(self.model.layers)} quantized layers, by their own error:")
            worst = sorted(self.own_sqnr, key=self.own_sqnr.__getitem__)[:_WORST_LAYERS]
            lines += [f"{self.own_sqnr[op]:7.1f} dB  {_named(op)}" for op in worst]
            lines += [size, *_quality(self.fidelity)]
        return [Prose(lines, "verbatim")]


def _left_in_float(module: ModuleOp) -> list[str]:
    """A line for each reason."""
    found = [(op, reason) for op, reason in float_ops(module) if reason != SPARED]
    names = grouped((reason, f"{op.name} '{printable(label(op))}'") for op, reason in found)
    return [f"left in float: {first_few(ops, 8)}: {reason}" for reason, ops in names.items()]


def _why_nothing(module: ModuleOp) -> str:
    """For a result without a quantized layer."""
    products = [op for op in body_ops(entry(module)) if isinstance(op, PRODUCTS)]
    reasons = dict(float_ops(module))
    ops = list(all_ops(module))
    types = {dtype_of(op.result).name for op in products}
    if products and all(reasons.get(op) == KEPT for op in products):
        why = "--keep-float names every convolution and matrix product"
    elif products and not types & {"float32", "float16"}:
        why = f"its products are in {' and '.join(sorted(types))}; export the model in float32"
    elif products:
        why = "every convolution and matrix product was left in float"
        why += ", for the reasons above" if reasons else ", since none has weights that suit"
    elif any(isinstance(op, Product | WeightOnly) and not isinstance(op, PRODUCTS) for op in ops):
        why = "the model is quantized already"
    elif any(isinstance(op, PRODUCTS) for op in ops):
        why = "its products are all inside If, Loop or Scan bodies, which stay float"
    else:
        why = "the model has no convolution or matrix product"
    return f"warning: No layer was quantized: {why}."


def _spared_layers(outcome: Outcome) -> list[str]:
    if not outcome.spared:
        return [f"--min-sqnr {outcome.budget:g} is met with no layer spared."]
    return [
        f"--min-sqnr {outcome.budget:g} is met, up from {outcome.before:.1f} dB, by giving:",
        *(f"{given:>10}  {_named(op)}" for op, given in outcome.spared.items()),
    ]


def own_sqnr(
    calibrated: ModuleOp, model: QuantizedCopy, samples: Iterable[list[Array]]
) -> dict[Op, float]:
    """Each layer's result is replaced by the float one, so that no layer inherits an error."""
    results = {layer.result: op for op, layer in model.layers.items()}
    wanted = {model.twins[value] for value in results}
    exact: dict[SSAValue, Array] = {}
    totals: dict[Op, Powers] = {}

    def remember(value: SSAValue, array: Array) -> Array:
        if value in wanted:
            exact[value] = array
        return array

    def replace(value: SSAValue, array: Array) -> Array:
        if value not in results:
            return array
        expected = exact.pop(model.twins[value])
        totals[results[value]] = totals.get(results[value], Powers()) + powers(expected, array)
        return expected if expected.shape == array.shape else array

    functions = entry(calibrated), entry(model.module)
    runs = [(HookedRun(f), f, hook) for f, hook in zip(functions, (remember, replace), strict=True)]
    for arguments in samples:
        for run, function, hook in runs:
            run(dict(zip(function.args, arguments, strict=True)), hook)
    return {op: decibels(*total) for op, total in totals.items()}


def _size(module: ModuleOp) -> str:
    size = 0.0
    for op in all_ops(module):
        if isinstance(op, ConstantOp):
            dtype = dtype_of(op.result)
            width = bit_width(dtype) / 8 if is_integer(dtype) else dtype.itemsize
            size += width * math.prod(n or 0 for n in shape_of(op.result))
    if size < 1e3:
        return f"{size:.0f} bytes"
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"


def _quality(fidelity: Fidelity) -> list[str]:
    """The worst outputs, and a warning if one is poor."""
    ratios, count = fidelity.by_output, len(fidelity.powers)
    names = sorted(ratios, key=lambda name: (name not in fidelity.scores, ratios[name]))
    shown = [name for name in names if name in names[:3] or ratios[name] == fidelity.sqnr][:4]
    lines: list[str] = []
    for name in shown:
        lines.append(
            f"Output '{printable(name)}': SQNR {ratios[name]:.1f} dB against float, "
            f"on {counted(count, 'calibration sample')}"
        )
        if scores := fidelity.scores.get(name):
            lines.append(
                f"  read as class or token scores: the same top choice in {scores.agreeing} "
                f"of {scores.rows} rows, KL divergence {scores.divergence:.2g}"
            )
    if len(names) > len(shown):
        lines.append(
            f"  {len(names) - len(shown)} more outputs have {fidelity.sqnr:.1f} dB or more"
        )
    return lines + _warning(fidelity)


def _warning(fidelity: Fidelity) -> list[str]:
    ratios = fidelity.by_output
    faults = [
        (f"'{printable(name)}' has under {_POOR_DB} dB", _GOOD_DB)
        for name, ratio in ratios.items()
        if ratio < _POOR_DB
    ]
    for name, scores in fidelity.scores.items():
        # Large values that are not scores at all have a softmax that any noise upsets.
        if not scores.divergence <= _POOR_DIVERGENCE and decibels(*scores.centred) < _GOOD_DB:
            harm = min(np.nan_to_num(scores.divergence, nan=10), 10)
            # The divergence grows with the noise's power. Aim at half of what is poor.
            needed = ratios[name] + decibels(harm, _POOR_DIVERGENCE / 2)
            fault = (
                f"if '{printable(name)}' holds class or token scores, "
                f"expect about {math.expm1(harm):.0%} more perplexity"
            )
            faults.append((fault, math.ceil(max(needed, _POOR_DB))))
    if not faults:
        return []
    return [
        f"warning: the result is poor: {first_few([fault for fault, _ in faults], 2, '; ')}.",
        "  `qopt compare FLOAT QUANTIZED --data DATA` shows where the accuracy went, and "
        f"`--min-sqnr {max(needed for _, needed in faults)}` wins it back.",
    ]


def _named(op: Op) -> str:
    return f"{printable(label(op))} ({op.name})"
