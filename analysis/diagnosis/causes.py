"""Why a layer is wrong: the known fault, or the target's arithmetic, that gives the same result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.program import body_ops, entry
from ...errors import Error
from ...interpreter import Interpreter
from ...numerics.arrays import Array, is_float
from ...numerics.distance import differs
from ...numerics.targets import TARGETS, Target
from ...passes.convert_torch_to_qint import ConvertTorchToQint
from ...passes.pipelines import lowering_passes, run_pass
from ...passes.rewriting import Builder, Decline, sweep
from ..judging.layer import judge_module
from ..layers.extract import Evidence
from .crop import Cropper
from .faults import FAULTS, PAIR_SATURATION, Fault, Site

FaultInjection = Callable[[Evidence, int], tuple[ModuleOp, str]]
"""A fused layer with a fault put in, and what that does to the element of this flat index."""
Candidate = tuple[str, FaultInjection]
_LARGE = 2**12


@dataclass(frozen=True)
class Cause:
    id: str
    explanation: str
    injection: FaultInjection | None = field(default=None, compare=False, repr=False)
    also: tuple["Cause", ...] = ()
    """The further causes that are needed together with this one to reproduce the output."""


def find_cause(evidence: Evidence) -> Cause | None:
    """The cause that reproduces `evidence.got`, up to rounding, with the fewest differences."""
    got = evidence.got
    if got.shape != evidence.expected.shape or not differs(got, evidence.expected).any():
        return None
    with suppress(Error), np.errstate(all="ignore"):
        fused, wrong = _fused(evidence), wrong_elements(evidence)
        faults = [(fault.id, partial(_with_fault, fault)) for fault in FAULTS]
        return _best(_screened(faults, fused, wrong), fused, wrong) or _best(
            _targets(), fused, wrong
        )
    return None


def _best(candidates: Iterable[Candidate], fused: Evidence, wrong: Array) -> Cause | None:
    best, fewest = None, np.inf
    for id, injection in candidates:
        with suppress(Error, Decline):
            faulty, explanation = injection(fused, int(wrong.argmax()))
            if (misses := _misses(faulty, fused, wrong)) < fewest:
                best, fewest = Cause(id, explanation, injection), misses
        if not fewest:
            break
    return best


def _screened(
    candidates: Sequence[Candidate], fused: Evidence, wrong: Array
) -> Iterable[Candidate]:
    """Of a large layer's candidates, those that explain a few pixels at the first wrong element."""
    with suppress(Error):
        if wrong.size > _LARGE:
            cropper = Cropper(fused.module, fused.inputs)
            box = cropper.around(int(wrong.argmax()), channels=wrong.size, pixels=4)
            part = cropper.results(box)
            few = Evidence(*cropper.crop(box), fused.got.take(part), fused.expected.take(part))
            return (s for s in candidates if _best([s], few, wrong.take(part)))
    return candidates


def with_cause(cause: Cause, module: ModuleOp, inputs: dict[str, Array]) -> ModuleOp | None:
    """Another layer with the same fault put in, unless the fault cannot occur there."""
    with suppress(Error, Decline), np.errstate(all="ignore"):
        if cause.injection:
            result = result_of(module, inputs)
            return cause.injection(_fused(Evidence(module, inputs, result, result)), 0)[0]
    return None


def wrong_elements(evidence: Evidence) -> Array:
    """qopt's own passes are judged more strictly than a peer, so any difference may be meant."""
    wrong = judge_module(evidence.module, evidence.inputs, evidence.got)[0].wrong
    return differs(evidence.got, evidence.expected) if wrong is None else wrong


def result_of(module: ModuleOp, inputs: dict[str, Array]) -> Array:
    return next(iter(Interpreter(module, "numpy").run(inputs).values()))


def _misses(faulty: ModuleOp, evidence: Evidence, wrong: Array) -> float:
    """How many elements differ by rounding from what `faulty` gives. Infinite if any is wrong."""
    got, predicted = evidence.got, result_of(faulty, evidence.inputs)
    if not (misses := int(differs(predicted, got).sum())):
        return 0
    seen, faulty_values, right = (x.astype(np.float64) for x in (got, predicted, evidence.expected))
    # The fault itself must account for the wrong elements, not a looser bound around it.
    if (np.abs(seen - faulty_values) < np.abs(seen - right))[wrong].mean() <= 0.5:
        return np.inf
    if not is_float(got.dtype) and np.abs(seen - faulty_values).max() > 1:
        return np.inf
    verdict = judge_module(faulty, evidence.inputs, got)[0].verdict
    return misses if verdict in ("exact", "rounding") else np.inf


def _after(module: ModuleOp, passes: list[ModulePass]) -> ModuleOp:
    module = module.clone()
    for step in passes:
        run_pass(step, module)
    return module


def _fused(evidence: Evidence) -> Evidence:
    passes = lowering_passes()
    end = [type(step) for step in passes].index(ConvertTorchToQint)
    return replace(evidence, module=_after(evidence.module, passes[:end]))


def _targets() -> Iterator[Candidate]:
    for target in TARGETS.values():
        if not target.name.endswith("-avx2"):
            yield "rounding-mode", partial(_with_target, replace(target, pair_saturation="none"))
    for target in TARGETS.values():
        if target.pair_saturation != "none":
            yield "pair-saturation", partial(_with_target, target)


def _with_fault(fault: Fault, fused: Evidence, index: int) -> tuple[ModuleOp, str]:
    faulty = replace(fused, module=fused.module.clone())
    explanations: list[str] = []

    def pattern(op: Op, builder: Builder) -> SSAValue | None:
        with suppress(Decline):
            value, explanation = fault.rewrite(Site(faulty, index, op, builder))
            explanations.append(explanation)
            return value

    sweep(faulty.module, dict.fromkeys(fault.kinds, pattern))
    if not explanations:
        raise Decline
    return faulty.module, explanations[-1]


def _with_target(target: Target, fused: Evidence, index: int) -> tuple[ModuleOp, str]:
    """A back end's arithmetic. Unless it saturates pairs, only its roundings may differ."""
    lowered = _after(fused.module, [ConvertTorchToQint(target)])
    result = result_of(lowered, fused.inputs)
    if target.pair_saturation != "none":
        explanation = PAIR_SATURATION
        exact = _after(fused.module, [ConvertTorchToQint(replace(target, pair_saturation="none"))])
        is_to_blame = differs(result, result_of(exact, fused.inputs)).any()
    else:
        twice = any(
            isinstance(op, qint.RescaleOp) and op.double_rounding for op in body_ops(entry(lowered))
        )
        explanation = (
            "the result was rounded twice" if twice else "the result was rounded another way"
        )
        distance = np.abs(result.astype(np.float64) - fused.expected)
        is_to_blame = not is_float(result.dtype) and distance.max(initial=0) == 1
    if not is_to_blame:
        raise Decline
    return lowered, (
        f"{explanation}; target {target.name} also gives {result.flat[index]!s} "
        f"for element {index}, not {fused.expected.flat[index]!s}"
    )
