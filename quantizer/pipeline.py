"""The quantizer's passes in a row, with progress and a report."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ..dialects.locations import label
from ..dialects.onnx.moves import is_move
from ..dialects.program import body_ops, entry, verify
from ..formats.data.datasets import sample_count, samples
from ..numerics.arrays import Array
from ..numerics.distance import decibels, powers
from ..numerics.targets import Target, find_target
from ..passes.clean_up import CleanUp
from ..passes.list_float_ops import float_ops
from ..passes.pipelines import run_pass
from ..text import printable
from .annotate import AnnotateQuantization
from .calibrate import calibrate, check_observer
from .fold_batch_norm import FoldBatchNorm
from .insert_qdq import insert_qdq
from .keeping import keep_named, kept_names
from .parameters import OpGroup
from .watching import Sample, Watcher

_MEASURED_SAMPLES = 8


def quantize(
    module: ModuleOp,
    data: Any,
    observer: str,
    target: str | Target,
    quiet: bool,
    *,
    keep_float: str | Iterable[str] = (),
) -> ModuleOp:
    from tqdm import tqdm

    check_observer(observer)
    target, module = find_target(target), module.clone()
    kept = kept_names(entry(module), keep_float)
    for step in (CleanUp(), FoldBatchNorm(), AnnotateQuantization()):
        run_pass(step, module)
    function = entry(module)
    keep_named(function, kept)
    first: list[list[Array]] = []

    def stream() -> Iterator[tuple[str, Sample]]:
        total = sample_count(data, function)
        for name, sample in tqdm(
            samples(data, function), "calibrating", total, disable=quiet, unit="sample"
        ):
            if len(first) < _MEASURED_SAMPLES:
                first.append([sample[argument].copy() for argument in function.args])
            yield name, sample

    calibrate(function, stream(), observer)
    original = function.clone()
    twins: dict[SSAValue, SSAValue] = {
        op.result: twin.result
        for op, twin in zip(body_ops(function), body_ops(original), strict=True)
    }
    layers = [layer for layer in insert_qdq(function, target) if not is_move(layer.main)]
    verify(module)
    if not quiet:
        ratios = _layer_sqnr(original, function, {x.result: twins[x.result] for x in layers}, first)
        print(_report(module, layers, ratios, len(first)), file=sys.stderr)
    return module


def _layer_sqnr(
    original: FuncOp, quantized: FuncOp, twins: dict[SSAValue, SSAValue], data: list[list[Array]]
) -> dict[SSAValue, float]:
    """Of each layer's result in the quantized model, inherited noise included."""
    totals = {value: np.zeros(2) for value in twins}
    wanted: dict[SSAValue, Array] = dict.fromkeys(twins.values(), np.zeros(0))

    def remember(value: SSAValue, array: Array) -> Array:
        if value in wanted:
            wanted[value] = array
        return array

    def compare(value: SSAValue, array: Array) -> Array:
        if value in twins:
            totals[value] += powers(wanted[twins[value]], array)
        return array

    runs = (Watcher(original), original, remember), (Watcher(quantized), quantized, compare)
    for arguments in data:
        for run, function, hook in runs:
            run(dict(zip(function.args, arguments, strict=True)), hook)
    return {value: decibels(*total) for value, total in totals.items()}


def _report(
    module: ModuleOp, layers: Sequence[OpGroup], ratios: dict[SSAValue, float], count: int
) -> str:
    lines = [
        f"left in float: {op.name} '{printable(label(op))}': {reason}"
        for op, reason in float_ops(module)
    ]
    if not layers:
        return "\n".join([*lines, "No layer was quantized."])
    lines.append(f"SQNR against float on the first {count} samples, worst first:")
    for layer in sorted(layers, key=lambda layer: ratios[layer.result]):
        lines.append(
            f"{ratios[layer.result]:7.1f} dB  {printable(label(layer.main))} ({layer.main.name})"
        )
    return "\n".join(lines)
