"""Which of a peer's elements are wrong: by the bound, and where that is loose, by the spread."""

from typing import NamedTuple

import numpy as np

from ...dialects.interfaces import Product
from ...dialects.onnx.borrowed import borrowed_in
from ...dialects.onnx.normalization import AlongAxis, ByChannel
from ...dialects.onnx.reductions import Cumulative, EinsumOp, Reduction
from ...numerics.arrays import Array, float_info, is_float
from ...numerics.distance import differs
from .peer_reference import PeerReference, ordinary, root_mean_square, signal_of

NEGLIGIBLE = 2.0**-16
"""Of the signal: a difference that needs no more than its bound to excuse it."""
SMALL = 0.1
"""Of the signal: a bound that still says something."""
_FAR = 3
"""Times the spread: where no right execution lands."""
_SUMS = (AlongAxis, ByChannel, Cumulative, EinsumOp, Product, Reduction)


class Finding(NamedTuple):
    wrong: Array
    note: str = ""
    """With wrong elements, how they were found. With none, why the rest is not proved right."""


def assess(got: Array, reference: PeerReference, written: Array) -> Finding:
    real, quant = reference.real, reference.quant
    # What the model gives as written is never a fault, however inexact its floats are.
    differing = differs(got, reference.expected) & differs(got, written)
    if not differing.any():
        return Finding(differing)
    wide, bound = got.astype(np.float64), reference.bound()
    excess = np.abs(wide - real)
    if quant:  # Half a step is the rounding itself.
        excess = np.maximum(excess - 0.5, 0)
    excess = np.where(differing, excess, 0)
    wrong = differing & (~np.isfinite(excess) | (excess > bound) | (bound == 0))
    if wrong.any():
        return Finding(wrong)

    signal = (
        max(signal_of(real - quant.zero_point.astype(np.float64)), 1) if quant else signal_of(real)
    )
    counted = ordinary(real)
    # The model as written is a right execution too, whose ties may fall the other way.
    nearest = np.fmin(excess, np.abs(wide - written.astype(np.float64)))
    doubt = ""
    if borrowed := borrowed_in(*reference.ops):
        # It has no rule, so only what is negligible in the result's own type passes for rounding.
        share = max(NEGLIGIBLE, 4 * float(float_info(got.dtype).eps)) if is_float(got.dtype) else 0
        allowed = NEGLIGIBLE * signal if quant else share * (signal + np.abs(real))
        if (nearest <= allowed)[differing].all():
            return Finding(wrong)
        doubt = f"no error bound is known for {borrowed[0].title}, which is borrowed"
    elif reference.without_rule:
        doubt = f"no error bound is known for {reference.without_rule.name} here"
    elif quant and (np.abs(wide - reference.expected.astype(np.float64))[differing] > 1).any():
        doubt = "its error bound allows more than one step"
    elif (nearest <= NEGLIGIBLE * (signal + (0 if quant else np.abs(real))))[differing].all():
        return Finding(wrong)
    elif root_mean_square(bound[counted]) > SMALL * signal:
        doubt = "its error bound is not small beside its values"
    sums = sum(isinstance(op, _SUMS) for op in reference.ops)
    if not doubt and sums < 2 and not reference.rounds_inside:
        return Finding(wrong)

    spread = reference.spread()
    if spread is None:  # Only an error of the signal's own size is then beyond doubt.
        is_far = root_mean_square(excess[counted]) > signal / 2
        if is_far:
            return Finding(excess > signal / 2, "the error is as large as the values")
        return Finding(wrong, doubt)
    reach = _FAR * spread
    wrong = counted & (excess > reach[counted].max(initial=0))
    if not wrong.any() and root_mean_square(excess[counted]) > root_mean_square(reach[counted]):
        wrong = counted & (excess > reach)
    return Finding(wrong, "far outside the spread of right executions" if wrong.any() else doubt)
