"""Arithmetic with too few bits: in an accumulator, or in the multiplier that rescales it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.onnx.elementwise import AddOp, ClipOp, ModOp, SubOp
from ...dialects.onnx.quantized import ConvIntegerOp, MatMulIntegerOp
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, is_integer, largest_magnitude
from ...passes.rewriting import Builder, Decline
from .faults import Fault, Rewritten, Site, bias_steps, injected, requantized, sums_of
from .faulty_layer import Candidate, FaultyLayer, edit_op


def _narrowed(builder: Builder, sums: SSAValue, bits: int, wraps: bool) -> SSAValue:
    def number(value: int) -> SSAValue:
        return builder.constant(np.array(value, dtype_of(sums)))

    half = 2 ** (bits - 1)
    if not wraps:
        return builder.emit(ClipOp, [sums, number(-half), number(half - 1)])
    raised = builder.emit(AddOp, [sums, number(half)])
    return builder.emit(SubOp, [builder.emit(ModOp, [raised, number(2 * half)]), number(half)])


def _explained(right: Array, got: Array, bits: int, wraps: bool) -> str:
    if (right == got).all():
        raise Decline
    at = int((right != got).argmax())
    place = [int(i) for i in np.unravel_index(at, right.shape)]
    return (
        f"the accumulator {'wrapped' if wraps else 'saturated'} at {bits} bits, "
        f"so the sum at {place} is {got.flat[at]}, not {right.flat[at]}"
    )


def _widths(sums: Array, wrong: Array, most: int) -> range:
    """A wrong sum does not fit, which bounds the width. A saturated result may hide two bits."""
    if sums.shape != wrong.shape:
        top = largest_magnitude(sums).bit_length()
        return range(min(top, most), max(top - 8, 7), -1)
    top = int(np.abs(sums.astype(np.int64))[wrong].min()).bit_length()
    return range(min(top, most), max(top - 3, 7), -1)


def _short_integer_sum(faulty: FaultyLayer, op: Op, bits: int, wraps: bool) -> str:
    right, before = faulty.compute(op.result), next(iter(op.result.uses))
    faulty.follow(op.result, lambda after: _narrowed(after, op.result, bits, wraps))
    return _explained(right, faulty.compute(before.operation.operands[before.index]), bits, wraps)


def _short_sum(bits: int, wraps: bool, holds_bias: bool, site: Site) -> Rewritten:
    builder = site.builder
    sums = sums_of(site, holds_bias)
    short = _narrowed(builder, sums, bits, wraps)
    right, got = site.compute(sums, short)
    explanation = _explained(right, got, bits, wraps)
    if not holds_bias:
        short = builder.emit(AddOp, [short, bias_steps(site)])
        explanation += ", before the bias"
    return requantized(site, short, site.grid()), explanation


def short_accumulators(fused: FaultyLayer, wrong: Array) -> Iterator[Candidate]:
    for op in (*fused.find(MatMulIntegerOp), *fused.find(ConvIntegerOp)):
        for bits, wraps in product(_widths(fused.compute(op.result), wrong, 31), (True, False)):
            yield edit_op("accumulator-overflow", _short_integer_sum, fused, op, bits, wraps)
    for op in fused.find(torch.Weighted)[-1:]:
        site = Site(replace(fused.evidence, module=fused.module), 0, op, Builder(op))
        for holds_bias in (True, False) if op.bias else (True,):
            (sums,) = site.compute(sums_of(site, holds_bias))
            for bits, wraps in product(_widths(sums, wrong, 61), (True, False)):
                rewrite = partial(_short_sum, bits, wraps, holds_bias)
                yield injected(Fault("accumulator-overflow", (torch.Weighted,), rewrite))


def _short_multiplier(bits: int, is_fraction: bool, verb: str, site: Site) -> Rewritten:
    op = site.op
    if not op.y_quant:
        raise Decline
    step = op.y_quant.real_scale

    def shortened(scale: Array) -> tuple[Array, str]:
        right = np.asarray(scale / step)
        shift = bits if is_fraction else bits - np.frexp(right)[1]
        whole = np.rint if verb == "rounded" else np.trunc
        short = np.asarray(np.ldexp(whole(np.ldexp(right, shift)), -shift))
        if not short.all():
            raise Decline
        kept = "fractional" if is_fraction else "significant"
        return np.asarray(short * step), (
            f"the multiplier was {verb} to {bits} {kept} bits: "
            f"{site.at(short):.9g}, not {site.at(right):.9g}"
        )

    if isinstance(op, torch.Weighted):
        grid, explanation = shortened(site.grid())
        return requantized(site, sums_of(site, True), grid), explanation
    settings: dict[str, Any] = op.settings()
    is_product, explanation = isinstance(op, torch.MulOp), ""
    for name in ("a_quant",) if is_product else ("b_quant", "a_quant", "x_quant"):
        if quant := settings.get(name):
            other: Any = op.b_quant.real_scale if is_product else 1
            scale, explanation = shortened(quant.real_scale * other)
            settings[name] = replace(quant, scale=np.asarray(scale / other))
    kind: type[Op] = site.builder.anchor.__class__
    return site.builder.emit(kind, op.inputs, op.result.type, **settings), explanation


def short_multipliers(fused: FaultyLayer) -> Iterator[Candidate]:
    got, expected = fused.evidence.got, fused.evidence.expected
    if not is_integer(got.dtype) or not fused.find(torch.Fused):
        return
    right = expected.astype(np.float64)
    if np.abs(got - right).max() > 1 + np.ptp(right) / 8:  # More than four bits could lose.
        return
    ways = [*product(range(4, 17), [False]), *product((7, 8, 12, 15, 16, 20, 23, 24), [True])]
    for (bits, is_fraction), verb in product(ways, ("rounded", "truncated")):
        rewrite = partial(_short_multiplier, bits, is_fraction, verb)
        yield injected(Fault("short-multiplier", (torch.Fused,), rewrite))
