"""Judging a product from its exact sums, and only at the elements that differ.

An element's bound lies between a floor and a ceiling that need no further product. Where those do
not decide, these functions give `None`, and the whole bound is computed.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ...dialects.onnx.constant import ConstantOp
from ...numerics.arrays import Array
from ...numerics.distance import distance, is_same, places_that_differ
from ..layers.products import ProductLayer, Rounded
from ..layers.split import Slice, Values
from .allowances import Allowances
from .arithmetic import Arithmetic
from .linear_rules import ROUNDINGS_PER_OP
from .peer_reference import peer_arithmetics
from .peer_verdicts import negligible_share
from .residuals import FEWEST
from .verdicts import Judgement, summarize

_MOST_ROUNDINGS = 32
"""Beside those of the sum, in all of a layer's ops together."""
_peer_arithmetics = WeakKeyDictionary[ProductLayer, dict[Allowances, tuple[Arithmetic, float]]]()


class _Differences:
    def __init__(self, exact: Rounded, got: Array) -> None:
        self._layer = layer = exact.layer
        quant = layer.quant
        self.places = places_that_differ(got, exact.codes)
        self._channels = self.places[layer.axis]
        product = exact.sums[self.places] * layer.gain[self._channels]
        self._parts = np.abs(product), np.abs(layer.bias[self._channels])
        unclamped = product + layer.bias[self._channels]
        self._steps = np.clip(unclamped, *layer.clamp)
        self._clamped_by = np.abs(unclamped - self._steps)
        self.unrounded = self._steps + quant.zero_point
        codes = got[self.places].astype(np.float64)
        gaps = np.abs(codes - exact.codes[self.places])
        self._is_next, self.largest = gaps == 1, float(gaps.max())
        self.excess = np.abs(codes - self.unrounded) - 0.5

    def are_within_floor(self, arithmetic: Arithmetic) -> Array:
        """Terms without their signs add up to no less than they do with them."""
        layer, step = self._layer, self._layer.quant.real_scale
        product, bias = (part * step for part in self._parts)
        arithmetic = replace(arithmetic, underflow=0)
        error = arithmetic.sum_error(product, product, layer.terms, ROUNDINGS_PER_OP)
        error += arithmetic.rounding_error(bias, ROUNDINGS_PER_OP)
        error = np.maximum(error - self._clamped_by * step, 0)
        floor = np.minimum(arithmetic.in_steps(error, self._steps, layer.quant), 0.5)
        return self._is_next & (self.excess + 2 * layer.margin < floor)

    def are_beyond(self, ceilings: Array) -> Array:
        return self.excess - 2 * self._layer.margin > ceilings[self._channels]


def _ceilings(layer: ProductLayer, x: Array, arithmetic: Arithmetic) -> Array:
    """For each channel."""
    sizes = layer.sizes(x)
    real = sizes * layer.quant.real_scale
    error = arithmetic.sum_error(real, real, layer.terms, _MOST_ROUNDINGS)
    clamped = np.maximum(sizes, np.abs(np.clip(0, *layer.clamp)))
    return 1.01 * arithmetic.in_steps(error, clamped, layer.quant)


def judge_stage_by_sums(exact: Rounded, got: Array, arithmetic: Arithmetic) -> Judgement | None:
    """Only for a result that is right."""
    if got.shape != exact.codes.shape:
        return None
    if is_same(got, exact.codes):
        return Judgement("exact", got.size)
    found = _Differences(exact, got)
    if not found.are_within_floor(arithmetic).all():
        return None
    return Judgement("rounding", got.size, found.excess.size, found.largest)


def judge_peer_by_sums(
    piece: Slice, written: Values, got: Array, allowances: Allowances
) -> tuple[Judgement, Array] | None:
    """It asks for the result as written only if an element differs."""
    if (layer := piece.product) is None:
        return None
    x = written[piece.inputs[layer.x]]
    if (exact := layer.rounded(x)) is None or got.shape != exact.codes.shape:
        return None
    if is_same(got, exact.codes):
        return Judgement("exact", got.size), exact.codes
    if is_same(got, result := written[piece.output]):
        return Judgement("exact", got.size), result
    known = _peer_arithmetics.setdefault(layer, {})
    if allowances not in known:  # Between bytes, it does not depend on the sample.
        ops = [op for op in piece.ops if not isinstance(op, ConstantOp)]
        found = peer_arithmetics(ops, written, {piece.output: layer.quant}, allowances)
        known[allowances] = found[ops[-1]], negligible_share(found)
    (arithmetic, share), differences = known[allowances], _Differences(exact, got)
    places, ceilings = differences.places, _ceilings(layer, x, arithmetic)
    judged = got[places] != result[places]
    is_wrong = judged & ~differences.are_within_floor(arithmetic)
    if not is_wrong.any():
        zero = np.broadcast_to(layer.quant.zero_point, got.shape)
        signal = max((distance(exact.codes, zero).error or 0) - 0.5, 1)
        excess = differences.excess[judged] + layer.margin
        notable = excess[excess > share * signal]
        # Many notable differences may lean one way, which only the whole layer can show.
        are_few = np.count_nonzero(notable > arithmetic.slack) < FEWEST
        if not notable.size or (are_few and ceilings.max() <= 0.5):
            return Judgement("rounding", got.size, judged.size, differences.largest), exact.codes
    elif not layer.has_float_bias and differences.are_beyond(ceilings)[is_wrong].all():
        wrong = np.zeros(got.shape, bool)
        wrong[places] = is_wrong
        first = np.ravel_multi_index(places, got.shape)[is_wrong].argmin()
        unrounded = np.broadcast_to(differences.unrounded[is_wrong][first], got.shape)
        return summarize(got, exact.codes, wrong, unrounded), exact.codes
    return None
