"""Finding faults in a quantized model without data. docs/lint.md states each rule."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.locations import label
from ...dialects.program import all_ops, file_flaws
from ...errors import Error
from ...numerics.targets import TARGETS, Target, find_target
from ...passes.convert_torch_to_qint import ConvertTorchToQint
from ...passes.fuse_quantized_ops import FuseQuantizedOps
from ...passes.list_float_ops import float_ops
from ...passes.lowering import back_ends
from ...passes.pipelines import lowering_passes, run_pass
from ...passes.rewriting import Builder, Pattern, sweep
from ..report.borrowed import borrowed_ops
from .findings import Finding, Findings
from .ranges import destructive_ranges
from .scales import degenerate_scales, layer_scales
from .sums import accumulator_overflow, pair_saturation

_COMMONEST_SATURATING = TARGETS["onnxruntime-avx2"]


def lint(module: ModuleOp, target: str | Target = "integer") -> Findings:
    """Lower a copy of `module`, and apply each rule at the stage that shows its subject."""
    target, module = find_target(target), module.clone()
    found = [*_file_flaws(module)]
    saturating, paired = target, module
    with np.errstate(all="ignore"):
        for step in lowering_passes(target):
            if isinstance(step, FuseQuantizedOps):  # Fusion drops the scales that cancel.
                found += (x for op in _ops(module, Op) for x in degenerate_scales(op))
            if not isinstance(step, ConvertTorchToQint):
                run_pass(step, module)
                continue
            found += destructive_ranges(_ops(module, Op))
            found += (x for op in _ops(module, torch.Weighted) for x in layer_scales(op, target))
            if target.is_default:
                saturating, paired = _COMMONEST_SATURATING, module.clone()
                _lower(paired, saturating)
            found += _lower(module, target)
        pairing = [op for op in _ops(paired, qint.Accumulating) if op.pair_saturation]
        # The `integer` target moves a huge bias out of the accumulator, which back ends do not.
        elsewhere = {label(op): accumulator_overflow(op) for op in _ops(paired, qint.Accumulating)}
        sums = _ops(module, qint.Accumulating)
        proofs = {
            "accumulator-overflow": [
                accumulator_overflow(x) or elsewhere.get(label(x)) for x in sums
            ],
            "pair-saturation": [pair_saturation(op, saturating, target) for op in pairing],
        }
    found += (finding for results in proofs.values() for finding in results if finding)
    found += [*_float_ops(module), *_borrowed(module)]
    return Findings(found, {id: (x.count(None), len(x)) for id, x in proofs.items() if x})


def _ops(module: ModuleOp, kind: type[Op]) -> list[Any]:
    return [op for op in all_ops(module) if isinstance(op, kind)]


def _lower(module: ModuleOp, target: Target) -> list[Finding]:
    """The target's refusals. A refused op gets the `integer` arithmetic, so that lint goes on."""
    refusals: list[Finding] = []
    fallbacks = back_ends.patterns(TARGETS["integer"])
    advice = "Calibrate the op's output again, keep the op in float, or choose another target."

    def attempt(pattern: Pattern, fallback: Pattern, op: Op, builder: Builder) -> Any:
        try:
            return pattern(op, builder)
        except Error as refusal:
            result = fallback(op, builder)  # If this fails too, the target is not the cause.
            refusals.append(Finding("multiplier-range", "error", label(op), str(refusal), advice))
            return result

    patterns = back_ends.patterns(target)
    sweep(module, {k: partial(attempt, p, fallbacks.get(k, p)) for k, p in patterns.items()})
    return refusals


def _file_flaws(module: ModuleOp) -> Iterator[Finding]:
    advice = "A runtime may refuse the file. Convert the model again, or mend the field."
    for name, flaw in file_flaws(module):
        yield Finding("file-flaw", "warning", name, flaw, advice)


def _borrowed(module: ModuleOp) -> Iterator[Finding]:
    advice = "qopt neither lowers such an op nor vouches for it. The layers around it are examined."
    for entry in borrowed_ops(module):
        yield Finding("borrowed", "info", entry.name, entry.reason, advice)


def _float_ops(module: ModuleOp) -> Iterator[Finding]:
    advice = (
        "Such an op still runs, in float. For hardware without floats, give its inputs and its "
        "output constant scales, or replace it by an op that has an integer form."
    )
    for op, reason in float_ops(module):
        yield Finding("stays-float", "info", label(op), f"{op.name}: {reason}", advice)
