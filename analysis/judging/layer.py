"""Judging what another stack made of one layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from types import MappingProxyType

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects.program import entry, output_ports
from ...interpreter import bind_inputs
from ...numerics.arrays import Array
from ...numerics.distance import differs, is_same
from ..layers.lowered import lowered_result
from ..layers.split import Layer, LiteRTKernels, Slice, Slicer, Values
from ..layers.unroll import TooLong, needs_unrolling, unrolled
from .allowances import Biases, rounded_biases
from .borrowed import judge_draws
from .exact_sums import judge_peer_by_sums
from .lstm import is_known_lstm
from .peer_reference import PeerReference, given_grid, root_mean_square, signal_of
from .peer_verdicts import Finding, assess
from .tiled import judge_in_tiles
from .verdicts import Judgement, misshapen, summarize

_MOST_BIAS_CHOICES = 7
_LITERT_TARGETS = ("tflite", "tflite-micro")


def judge_module(
    module: ModuleOp, inputs: Mapping[str, Array], got: Array, litert: LiteRTKernels | None = None
) -> tuple[Judgement, Array]:
    """Judge what a peer gave for a one-result module, as one layer. Also gives what is expected."""
    function = entry(module)
    cuts: dict[SSAValue, SSAValue] = {value: value for value in function.args}
    piece = Slicer(function, cuts).slice(output_ports(function)[0].value, cuts)
    piece = replace(piece, litert=litert)
    with np.errstate(all="ignore"):
        return judge_layer(Layer(piece, []), piece.trace(bind_inputs(function, inputs)), got)


def judge_layer(
    layer: Layer,
    written: Values,
    got: Array,
    siblings: Mapping[SSAValue, Array] = MappingProxyType({}),
) -> tuple[Judgement, Array]:
    """`written` is the source's trace on the peer's own inputs. Also gives what is expected.

    `siblings` are the peer's other results of the op that gives the layer's.
    """
    if found := judge_peer_by_sums(layer.source, written, got):
        return found
    judgement, expected = _judge_by_bounds(layer.source, written, got, siblings)
    if judgement.verdict == "unjudged" and layer.source.litert:
        # A bound grows loose over an LSTM's steps, but the kernels' own bits are known.
        known = (lowered_result(layer.source, written, target) for target in _LITERT_TARGETS)
        if any(result is not None and is_same(result, got) for result in known):
            judgement = replace(judgement, verdict="rounding", detail="")
    return judgement, expected


def _judge_by_bounds(
    piece: Slice, written: Values, got: Array, siblings: Mapping[SSAValue, Array]
) -> tuple[Judgement, Array]:
    result = written[piece.output]
    if peer_grid := given_grid(piece.output, siblings):
        result = peer_grid.quantize(written[piece.ops[-1].operands[0]])
    if drawn := judge_draws(piece, got, result):
        return drawn, got
    if got.shape != result.shape:
        return misshapen(got, result), result
    if is_same(got, result):
        return Judgement("exact", result.size), result
    if needs_unrolling(piece):
        try:
            piece, written = unrolled(piece, written)
        except TooLong:
            return _judge_by_size(got, result), result
        if is_known_lstm(piece, written, got):
            return summarize(got, result, np.zeros(got.shape, bool), None), result
    with np.errstate(all="ignore"):
        if found := judge_in_tiles(piece, written, got, partial(_expected_if_right, piece)):
            return found
        reference = PeerReference(piece, written, peer_grid, {})
        if got.shape != reference.expected.shape:
            return misshapen(got, reference.expected), reference.expected
        finding = assess(got, reference, result)
        if any(_severity(finding)):
            for biases in _choices(rounded_biases(piece, written, reference.grids)):
                other = assess(got, PeerReference(piece, written, peer_grid, biases), result)
                finding = min(finding, other, key=_severity)
                if not any(_severity(finding)):
                    break
        wrong = finding.wrong & differs(got, reference.expected)
        if finding.wrong.any() and not wrong.any():  # It rounded some of a bias, but not all.
            wrong = differs(got, reference.expected)
        judgement = summarize(got, reference.expected, wrong, reference.unrounded, finding.note)
    return judgement, reference.expected


def _expected_if_right(piece: Slice, written: Values, got: Array) -> Array | None:
    reference = PeerReference(piece, written, None, {})
    finding = assess(got, reference, written[piece.output])
    return None if any(_severity(finding)) else reference.expected


def _judge_by_size(got: Array, result: Array) -> Judgement:
    """With no bound at all, only an error of the signal's own size is beyond doubt."""
    real = result.astype(np.float64)
    gaps = np.where(differs(got, result), np.abs(got.astype(np.float64) - real), 0)
    if root_mean_square(gaps) <= signal_of(real) / 2:
        return summarize(got, result, np.zeros(got.shape, bool), None, "its loops run too long")
    return summarize(got, result, gaps != 0, None, "the error is as large as the values")


def _severity(finding: Finding) -> tuple[int, bool]:
    return int(finding.wrong.sum()), bool(finding.note)


def _choices(biases: Biases) -> Iterator[Biases]:
    """Sets of biases that the peer may have rounded, the largest first."""
    subsets = (ops for n in range(len(biases), 0, -1) for ops in combinations(biases, n))
    return ({op: biases[op] for op in ops} for ops in islice(subsets, _MOST_BIAS_CHOICES))
