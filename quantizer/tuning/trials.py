"""Choices that are made by quantizing on trial, and measuring the model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.scores import centred
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.layers import MatMulOp
from ...dialects.program import body_ops
from ...interpreter.execution import at_once
from ...numerics.arrays import Array, is_float
from ...numerics.distance import Powers, decibels
from ..hooked_run import HookedRun, Sample, changing
from ..marks import activations, continued, is_marked, keep_float, mark_table
from ..ranges.grids import activation_grid, rounded
from ..ranges.observers import OBSERVERS, Range, Statistics
from ..weights.tables import row_grid, table_of

_TABLE_DB = 10
"""As for any op with weights, only a ruinous error is worth four times the space."""
_PRODUCTS_DB = 36
"""What all the products of two activations together must leave of the outputs."""
_CLIPPING_GAIN_DB = 3
"""Unseen data is clipped more than the samples are, so a small gain is none."""


def _powers(reference: Array, other: Array) -> Powers:
    if reference.shape != other.shape:
        return Powers(0, np.inf)
    kind = reference.dtype if is_float(reference.dtype) else np.float64
    finite = np.isfinite(reference)
    signal, other = (np.where(finite, x, 0).astype(kind, copy=False) for x in (reference, other))
    noise = np.square(signal - other, dtype=np.float64).sum()
    if signal.ndim and signal.shape[-1] > 8:  # What a row has in common can be most of its power.
        signal = centred(signal)
    return Powers(np.square(signal, dtype=np.float64).sum(), np.inf if np.isnan(noise) else noise)


class Trials:
    def __init__(self, function: FuncOp, samples: Sequence[Sample]) -> None:
        self._ops, self._run, self._samples = body_ops(function), HookedRun(function), samples

    @cached_property
    def _expected(self) -> list[list[Array]]:
        return at_once(self._run, self._samples)

    def _sqnr(
        self, changes: Mapping[SSAValue, Callable[[Array], Array]], count: int | None = None
    ) -> float:
        """The worst output's, on the first `count` samples."""
        hook = changing(changes)
        outputs = at_once(lambda sample: self._run(sample, hook), self._samples[:count])
        with np.errstate(all="ignore"):
            totals = [
                [
                    _powers(reference, other)
                    for reference, other in zip(expected, got, strict=True)
                    if reference.dtype.kind in "fiub"
                ]
                for got, expected in zip(outputs, self._expected, strict=False)
            ]
        return min((decibels(*total) for total in np.sum(totals, 0)), default=np.inf)

    def _with_ranges(self, ranges: Mapping[SSAValue, Range], count: int | None = None) -> float:
        changes = {x: partial(rounded, activation_grid(span)) for x, span in ranges.items()}
        return self._sqnr(changes, count)

    def mark_tables(self) -> None:
        def round_rows(picked: Array) -> Array:
            rows = picked.reshape(-1, picked.shape[-1])
            return rounded(row_grid(rows), rows).reshape(picked.shape) if rows.size else picked

        for op in self._ops:
            if (table := table_of(op)) is None:
                continue
            if not np.isfinite(table).all():
                keep_float(op, "its table is not finite")
            elif (left := self._sqnr({op.result: round_rows}, 2)) < _TABLE_DB:
                keep_float(op, f"8 bits for its table would leave an output {left:.0f} dB")
            else:
                mark_table(op)

    def spare_products(self, observed: Mapping[SSAValue, Statistics]) -> None:
        """A product without weights saves no space, so it stays float unless it is harmless."""
        ops = [
            op
            for op in self._ops
            if isinstance(op, MatMulOp) and is_marked(op)
            if all(constant_value(x) is None for x in op.operands)
        ]
        for op in ops:
            left = self._with_ranges({x: observed[x].range for x in op.operands}, 1)
            if left < _PRODUCTS_DB + 10 * np.log10(len(ops)):
                keep_float(op, f"it has no weights, and would leave an output {left:.0f} dB")

    def ranges(
        self, observed: Mapping[SSAValue, Statistics], settled: Mapping[SSAValue, object]
    ) -> dict[SSAValue, Range]:
        """For the tensors to quantize: the ranges of least error, if the outputs gain by them."""
        values = [
            x
            for op in self._ops
            if is_marked(op) and not continued(op)
            for x in activations(op)
            if x not in settled and x in observed and constant_value(x) is None
        ]
        whole = {x: observed[x].range for x in values}
        clipped = {x: OBSERVERS["histogram"](observed[x]) for x in whole}
        if whole == clipped:
            return whole
        gain = self._with_ranges(clipped) - self._with_ranges(whole)
        return clipped if gain > _CLIPPING_GAIN_DB else whole
