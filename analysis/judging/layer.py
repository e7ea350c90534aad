"""Judging what another stack made of one layer."""

from collections.abc import Iterator, Mapping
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
from ..layers.split import Layer, Slice, Slicer, Values
from ..layers.unroll import TooLong, needs_unrolling, unrolled
from .allowances import USUAL, Allowances
from .borrowed import judge_draws
from .exact_sums import judge_peer_by_sums
from .integer_kernels import Biases, rounded_biases
from .peer_reference import PeerReference, given_grid, root_mean_square, signal_of
from .peer_verdicts import Finding, assess
from .tiled import judge_in_tiles
from .verdicts import Judgement, misshapen, summarize

_MOST_BIAS_CHOICES = 7


def judge_module(
    module: ModuleOp, inputs: Mapping[str, Array], got: Array, allowances: Allowances = USUAL
) -> tuple[Judgement, Array]:
    """Judge what a peer gave for a one-result module, as one layer. Also gives what is expected."""
    function = entry(module)
    cuts: dict[SSAValue, SSAValue] = {value: value for value in function.args}
    piece = Slicer(function, cuts).slice(output_ports(function)[0].value, cuts)
    with np.errstate(all="ignore"):
        written = piece.trace(bind_inputs(function, inputs))
        return judge_layer(Layer(piece, []), written, got, allowances)


def judge_layer(
    layer: Layer,
    written: Values,
    got: Array,
    allowances: Allowances = USUAL,
    siblings: Mapping[SSAValue, Array] = MappingProxyType({}),
) -> tuple[Judgement, Array]:
    """`written` is the source's trace on the peer's own inputs. Also gives what is expected.

    `siblings` are the peer's other results of the op that gives the layer's.
    """
    piece = layer.source
    if found := judge_peer_by_sums(piece, written, got, allowances):
        return found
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
        if allowances.recognizes(piece, written, got):
            return summarize(got, result, np.zeros(got.shape, bool), None), result
    with np.errstate(all="ignore"):
        if found := judge_in_tiles(
            piece, written, got, partial(_expected_if_right, piece, allowances)
        ):
            return found
        reference = PeerReference(piece, written, allowances, peer_grid)
        if got.shape != reference.expected.shape:
            return misshapen(got, reference.expected), reference.expected
        finding = assess(got, reference, result)
        if any(_severity(finding)):
            for biases in _choices(rounded_biases(piece, written, reference.grids)):
                other = PeerReference(piece, written, allowances, peer_grid, biases)
                finding = min(finding, assess(got, other, result), key=_severity)
                if not any(_severity(finding)):
                    break
        wrong = finding.wrong & differs(got, reference.expected)
        if finding.wrong.any() and not wrong.any():  # It rounded some of a bias, but not all.
            wrong = differs(got, reference.expected)
        judgement = summarize(got, reference.expected, wrong, reference.unrounded, finding.note)
    return judgement, reference.expected


def _expected_if_right(
    piece: Slice, allowances: Allowances, written: Values, got: Array
) -> Array | None:
    reference = PeerReference(piece, written, allowances)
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
