"""Why a layer is wrong: the known fault, or the target's arithmetic, that gives the same result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...analysis.judging.evidence import Evidence
from ...analysis.judging.layer import judge_module
from ...dialects import qint
from ...dialects.interfaces import Product
from ...dialects.onnx.constant import ConstantOp
from ...dialects.onnx.movement import Reshaping, TransposeOp
from ...dialects.onnx.quantized import LinearMap
from ...dialects.program import body_ops, entry
from ...errors import Error
from ...numerics.arrays import Array, is_float
from ...numerics.distance import differs
from ...numerics.targets import TARGETS, Target
from ...passes.convert_torch_to_qint import ConvertTorchToQint
from ...passes.pipelines import lowering_passes, run_pass
from ...passes.rewriting import Decline
from .crop import Cropper
from .faults import FAULTS, PAIR_SATURATION, injected
from .faulty_layer import Candidate, FaultInjection, FaultyLayer, result_of
from .misreadings import misread_grids, own_quantizations, pool_divisors
from .omissions import omissions
from .parameters import is_dynamic_parameter, wrong_parameters
from .swaps import swaps
from .widths import short_accumulators, short_multipliers

_LARGE = 2**12
_MISFITS = (Error, Decline, ValueError)
"""What a fault raises in a layer that it does not fit. NumPy's is about shapes."""
_ENOUGH_FOR_A_NUMBER = 3
_ENOUGH_FOR_TWO_CAUSES = 12
"""Distinct wrong elements. Fewer could be reproduced by chance."""


@dataclass(frozen=True)
class Cause:
    id: str
    explanation: str
    injection: FaultInjection | None = field(default=None, compare=False, repr=False)
    """Puts in this cause, and those in `also`."""
    also: tuple["Cause", ...] = ()
    """The further causes that are needed together with this one to reproduce the output."""
    is_local: bool = field(default=False, compare=False, repr=False)
    """The injection fits this very layer, and no crop of it."""


def find_cause(evidence: Evidence) -> Cause | None:
    """The most specific cause that reproduces `evidence.got` up to rounding, or else two."""
    got, expected = evidence.got, evidence.expected
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return None
    with suppress(Error), np.errstate(all="ignore"):
        if differs(got, expected).any():
            search = _Search(evidence)
            return search.one_cause() or search.two_causes()
    return None


class _Lead(NamedTuple):
    """A cause that explains a part of the error."""

    share_left: float
    cause: Cause
    rest: Evidence


class _Crop(NamedTuple):
    evidence: Evidence
    wrong: Array


class _Search:
    """Writes each known fault into a copy of the layer, and compares that with the wrong result."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._wrong = evidence, wrong_elements(evidence)
        self._index = int(self._wrong.argmax())
        self._leads: list[_Lead] = []
        seen = (x[self._wrong][:_LARGE].tolist() for x in (evidence.got, evidence.expected))
        self._distinct = len(set(zip(*seen, strict=True)))

    def one_cause(self) -> Cause | None:
        """Faults with no free number come first, and a scale, which can mimic many, last."""
        steps: list[Callable[[], Cause | None]] = [
            lambda: self._best(self._screened(map(injected, FAULTS)), is_fused=True),
            lambda: self._best(_targets(), is_fused=True),
            lambda: self._first(omissions(self._layer)),
            lambda: self._first(pool_divisors(self._layer)),
            lambda: self._first(misread_grids(self._layer)),
            lambda: self._first(self._misread_operators(), is_fused=True),
            lambda: self._first(own_quantizations(self._layer)),
            lambda: self._first(swaps(self._layer, self._wrong)),
            lambda: self._first(
                short_accumulators(FaultyLayer(self._fused), self._wrong), is_fused=True
            ),
            self._short_multiplier,
            self._wrong_parameter,
        ]
        for step in steps:
            with suppress(*_MISFITS):
                if cause := step():
                    return cause
        return None

    def two_causes(self) -> Cause | None:
        """The causes that came nearest, each followed by one for what it leaves."""
        if self._distinct < _ENOUGH_FOR_TWO_CAUSES:
            return None
        for _, first, rest in self._leads:
            with suppress(*_MISFITS):
                second = _Search(rest).one_cause()
                if second and second.id != first.id:
                    return replace(
                        first,
                        injection=partial(_with_both, first, second),
                        also=(*first.also, replace(second, also=()), *second.also),
                        is_local=first.is_local or second.is_local,
                    )
        return None

    @cached_property
    def _layer(self) -> FaultyLayer:
        return FaultyLayer(self._evidence)

    @cached_property
    def _fused(self) -> Evidence:
        return _fused(self._evidence)

    def _misread_operators(self) -> Iterable[Candidate]:
        """QOperator layers fix their axes and types, which their fused form does not."""
        return () if self._layer.find(LinearMap) else misread_grids(FaultyLayer(self._fused))

    def _short_multiplier(self) -> Cause | None:
        if self._distinct < _ENOUGH_FOR_A_NUMBER:
            return None
        candidates = self._screened(short_multipliers(FaultyLayer(self._fused)), channels=16)
        return self._first(candidates, is_fused=True)

    def _wrong_parameter(self) -> Cause | None:
        needed = 2 if is_float(self._evidence.got.dtype) else _ENOUGH_FOR_A_NUMBER
        if self._distinct < needed and not is_dynamic_parameter(self._layer):
            return None
        crop = self._crop(self._evidence, channels=16)
        products = len(self._layer.find(Product))
        if not crop and products > 1 and self._wrong.size > 16 * _LARGE:
            return None  # Fitting every scale of a large window would take minutes.
        return self._first(wrong_parameters(self._layer, self._wrong, crop and crop.evidence))

    def _first(self, candidates: Iterable[Candidate], is_fused: bool = False) -> Cause | None:
        return next((cause for _, cause in self._confirmed(candidates, is_fused)), None)

    def _best(self, candidates: Iterable[Candidate], is_fused: bool) -> Cause | None:
        """The one with the fewest differences."""
        best, fewest = None, np.inf
        for misses, cause in self._confirmed(candidates, is_fused):
            if misses < fewest:
                best, fewest = cause, misses
            if not fewest:
                break
        return best

    def _confirmed(
        self, candidates: Iterable[Candidate], is_fused: bool
    ) -> Iterator[tuple[float, Cause]]:
        evidence = self._fused if is_fused else self._evidence
        for candidate in candidates:
            with suppress(*_MISFITS):
                faulty, explanation = candidate.injection(evidence, self._index)
                predicted = result_of(faulty, evidence.inputs)
                if predicted.shape != evidence.got.shape:
                    continue
                injection = candidate.injection
                if is_fused:
                    injection = partial(_after_fusing, injection)
                cause = Cause(candidate.id, explanation, injection, is_local=candidate.is_local)
                misses = _misses(faulty, predicted, evidence, self._wrong)
                if misses == np.inf and not candidate.parts:
                    self._note(cause, replace(evidence, module=faulty, expected=predicted))
                elif misses < np.inf:
                    if candidate.parts:
                        first, *others = (_alone(part, evidence) for part in candidate.parts)
                        cause = replace(cause, explanation=first.explanation, also=tuple(others))
                    yield misses, cause

    def _note(self, cause: Cause, rest: Evidence) -> None:
        if (share := _share_left(rest.expected, self._evidence)) < 0.9:
            leads = [*self._leads, _Lead(share, cause, rest)]
            self._leads = sorted(leads, key=lambda lead: lead.share_left)[:3]

    def _crop(self, evidence: Evidence, channels: int) -> _Crop | None:
        """A few pixels of a large layer at its first wrong element, and which of them are wrong."""
        with suppress(*_MISFITS):
            if self._wrong.size > _LARGE:
                cropper = Cropper(evidence.module, evidence.inputs)
                box = cropper.around(self._index, channels, pixels=4)
                part, (module, inputs) = cropper.results(box), cropper.crop(box)
                if _computing_ops(module) >= _computing_ops(evidence.module):
                    results = evidence.got.take(part), evidence.expected.take(part)
                    return _Crop(Evidence(module, inputs, *results), self._wrong.take(part))
        return None

    def _screened(self, candidates: Iterable[Candidate], channels: int = 0) -> Iterator[Candidate]:
        """Those that bring a crop of the fused layer nearer to the wrong result."""
        candidates = list(candidates)
        crop = self._crop(self._fused, channels or self._wrong.size) if candidates else None
        if not crop:
            yield from candidates
            return
        few, wrong = crop
        for candidate in candidates:
            with suppress(*_MISFITS):
                faulty = candidate.injection(few, int(wrong.argmax()))[0]
                predicted = result_of(faulty, few.inputs)
                is_lead = not channels and _share_left(predicted, few) < 0.7
                if is_lead or _misses(faulty, predicted, few, wrong) < np.inf:
                    yield candidate


def _computing_ops(module: ModuleOp) -> int:
    ops = body_ops(entry(module))
    return sum(not isinstance(op, ConstantOp | Reshaping | TransposeOp) for op in ops)


def _alone(part: Candidate, evidence: Evidence) -> Cause:
    """One of two joined faults, explained where it shows most."""
    result = result_of(part.injection(evidence, 0)[0], evidence.inputs)
    index = int(gaps(result, evidence.expected).argmax())
    return Cause(part.id, part.injection(evidence, index)[1])


def _after_fusing(
    injection: FaultInjection, evidence: Evidence, index: int
) -> tuple[ModuleOp, str]:
    return injection(_fused(evidence), index)


def _with_both(first: Cause, second: Cause, evidence: Evidence, index: int) -> tuple[ModuleOp, str]:
    assert first.injection and second.injection
    module, explanation = first.injection(evidence, index)
    return second.injection(replace(evidence, module=module), index)[0], explanation


def with_cause(cause: Cause, module: ModuleOp, inputs: dict[str, Array]) -> ModuleOp | None:
    """Another layer with the same fault put in, unless the fault cannot occur there."""
    with suppress(*_MISFITS), np.errstate(all="ignore"):
        if cause.injection:
            result = result_of(module, inputs)
            return cause.injection(Evidence(module, inputs, result, result), 0)[0]
    return None


def wrong_elements(evidence: Evidence) -> Array:
    """qopt's own passes are judged more strictly than a peer, so any difference may be meant."""
    wrong = judge_module(evidence.module, evidence.inputs, evidence.got, evidence.allowances)[
        0
    ].wrong
    return np.asarray(differs(evidence.got, evidence.expected) if wrong is None else wrong)


def gaps(first: Array, second: Array) -> Array:
    apart = np.abs(first.astype(np.float64) - second.astype(np.float64))
    return np.where(differs(first, second), np.where(np.isnan(apart), np.inf, apart), 0)


def _share_left(predicted: Array, evidence: Evidence) -> float:
    """How much of the error a prediction leaves: of its sum, or of the elements that it touches."""
    after, before = gaps(predicted, evidence.got), gaps(evidence.expected, evidence.got)
    noise = before.max() / 1000 if is_float(predicted.dtype) else 0
    return min(after.sum() / before.sum(), (after > noise).sum() / max((before > noise).sum(), 1))


def _misses(faulty: ModuleOp, predicted: Array, evidence: Evidence, wrong: Array) -> float:
    """How many elements differ by rounding from what `faulty` gives. Infinite if any is wrong."""
    got = evidence.got
    if not (misses := int(differs(predicted, got).sum())):
        return 0
    after, before = gaps(predicted, got), gaps(evidence.expected, got)
    # The fault itself must account for the wrong elements, not a looser bound around it.
    if (after < before)[wrong].mean() <= 0.5:
        return np.inf
    if not after.max() <= (before.max() / 4 if is_float(got.dtype) else 1):
        return np.inf
    verdict = judge_module(faulty, evidence.inputs, got, evidence.allowances)[0].verdict
    # Codes that wrap around have no small bound, but a few ties do not refute their cause.
    are_ties = verdict == "unjudged" and not is_float(got.dtype) and misses <= wrong.sum() / 100
    return misses if verdict in ("exact", "rounding") or are_ties else np.inf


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
        if target.pair_saturation in ("none", "depthwise"):
            unsaturated = replace(target, pair_saturation="none")
            yield Candidate("rounding-mode", partial(_with_target, unsaturated))
    for target in TARGETS.values():
        if target.pair_saturation != "none":
            yield Candidate("pair-saturation", partial(_with_target, target))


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
