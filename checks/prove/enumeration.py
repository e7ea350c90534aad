"""Layers that work element by element are tried on every code, or every pair of codes."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from ...analysis.inputs.directed.thresholds import thresholds
from ...analysis.judging.arithmetic import Arithmetic
from ...analysis.judging.reference import Reference
from ...analysis.judging.verdicts import judge
from ...dialects import qint, torch
from ...dialects.interfaces import Clamps
from ...numerics.arrays import Array, all_codes, finite_range, is_float, is_integer
from ...numerics.distance import differs
from .formulas import Apply, Case, Free, Node, Unprovable, as_slice, evaluate, own_ties
from .tracing import variables
from .trials import UNCONFIRMED, Claim, Expectation, Trials

_MOST_POINTS, _POINTS_AT_ONCE = 2**26, 2**18


class _Points:
    """One channel and one value of each variable, many times over."""

    def __init__(self, case: Case, chosen: Array, values: list[Array]) -> None:
        self.case, self.chosen, self.values = case, chosen, values
        self.groups = variables(case.nodes, chosen[:1])
        self.given: dict[Node, Array] = {
            node: array for group, array in zip(self.groups, values, strict=True) for node in group
        }

    def got(self) -> Array:
        return evaluate(self.case.lowered, self.chosen, self.given)

    def source(self) -> tuple[Array, Reference]:
        """As written, and its real value."""
        piece, inputs = as_slice(self.case.source, self.chosen, self.given)
        written = piece.trace(inputs)
        return written[piece.output], Reference(piece, written, set())

    def expectation(self, trials: Trials, at: int, got: Array, *claims: Array) -> Expectation:
        ids = np.array([group[0].ids[self.chosen[at]] for group in self.groups], np.int64)
        codes = np.array([values[at] for values in self.values], np.float64)
        element = int(self.case.elements[self.chosen[at]])
        steps, is_wrong = (claim[at].item() for claim in claims)
        return Expectation(
            trials.inputs.holding(ids, codes, True), element, got[at], steps, is_wrong
        )


def enumerate_case(case: Case, arithmetic: Arithmetic, is_fused: bool, trials: Trials) -> Claim:
    frees = [group[0] for group in variables(case.nodes)]
    has_floats = any(is_float(free.dtype) for free in frees)
    batches = _beside_thresholds(case, frees) if has_floats else _all_points(case, frees)
    claim, is_as_written = Claim(), not is_fused
    worst: list[Expectation] = []
    for points in batches:
        got, (written, reference) = points.got(), points.source()
        is_as_written = is_as_written and not differs(got, written).any()
        ties = partial(own_ties, case.lowered, points.chosen, points.given, got)
        judgement = judge(got, reference, written, arithmetic, ties)
        claim.tried += got.size
        claim.differing += judgement.mismatches
        if not judgement.mismatches:
            continue
        claim.most = max(claim.most, math.inf if is_float(got.dtype) else judgement.largest)
        gaps = np.abs(got.astype(float) - reference.expected.astype(float))
        gaps = np.where(differs(got, reference.expected), np.nan_to_num(gaps, nan=np.inf), 0)
        wrong = np.zeros(got.shape, bool) if judgement.wrong is None else judgement.wrong
        claim.doubt = UNCONFIRMED if wrong.any() else claim.doubt
        at = int(np.argmax(gaps * wrong if wrong.any() else gaps))
        worst.append(points.expectation(trials, at, got, gaps, wrong))
        worst = [max(worst, key=lambda found: (found.is_wrong, found.steps))]
    if is_as_written:
        return Claim(tried=0 if has_floats else claim.tried)
    for expectation in worst:
        trials.confirm(expectation)
    return Claim(claim.most, doubt=claim.doubt) if has_floats else claim


def _all_points(case: Case, frees: list[Free]) -> Iterator[_Points]:
    for free in frees:
        if free.dtype != bool and not (is_integer(free.dtype) and free.dtype.itemsize <= 2):
            raise Unprovable(f"it reads {free.dtype}, which has too many values to try")
    domains = [np.array([False, True]) if x.dtype == bool else all_codes(x.dtype) for x in frees]
    shape = (len(case.channels), *map(len, domains))
    if (count := math.prod(shape)) > _MOST_POINTS:
        raise Unprovable("its channels and codes make more than 2^26 combinations")
    for start in range(0, count, _POINTS_AT_ONCE):
        flat = np.arange(start, min(start + _POINTS_AT_ONCE, count))
        channel, *indices = np.unravel_index(flat, shape)
        values = [domain[index] for domain, index in zip(domains, indices, strict=True)]
        yield _Points(case, case.channels[channel], values)


def _beside_thresholds(case: Case, frees: list[Free]) -> Iterable[_Points]:
    """A quantize never turns back, so the floats on both sides of its steps stand for all."""
    kinds = [node.kind for node in case.nodes if isinstance(node, Apply)]
    steps = (torch.QuantizeOp, qint.QuantizeOp)
    is_quantize = all(kind in steps or issubclass(kind, Clamps) for kind in kinds)
    dtype, result = frees[0].dtype, case.source.dtype
    if len(frees) > 1 or not is_quantize or not is_integer(result):
        raise Unprovable("it reads floats, and does more than quantize them")
    if dtype.itemsize > 4 or result.itemsize > 2:
        raise Unprovable(f"it quantizes {dtype} to {result}, which is too wide")
    codes, bits = all_codes(result).astype(np.int64), np.dtype(f"i{dtype.itemsize}")
    if len(case.channels) * len(codes) > _POINTS_AT_ONCE:
        raise Unprovable("its channels have more than 2^18 codes in all")
    chosen, levels = case.channels.repeat(len(codes)), np.tile(codes, len(case.channels))
    last = np.full(chosen.shape, np.array(finite_range(dtype)[1], dtype).view(bits), np.int64)

    def at(ranks: Array) -> _Points:
        """The bits of positive floats rise with them."""
        sizes = np.abs(ranks).astype(bits).view(dtype)
        return _Points(case, chosen, [np.where(ranks < 0, -sizes, sizes)])

    def search(side: Callable[[_Points], Array]) -> Array:
        way = np.where(side(at(last)) < side(at(-last)), -1, 1)
        return thresholds(lambda ranks: way * side(at(ranks)), way * levels, -last, last)

    sides: list[Callable[[_Points], Array]] = [
        _Points.got,
        lambda x: x.source()[0],
        lambda x: x.source()[1].expected,
    ]
    found = [search(side) for side in sides]
    return [at(np.clip(ranks - back, -last, last)) for ranks in found for back in (0, 1)]
