"""The residuals of a pass's result, where its bound is loose enough to hide a lean."""

import numpy as np

from ...numerics.arrays import Array, is_float
from ...numerics.distance import differs
from ..layers.split import Slice, Values
from ..layers.tiles import tiles
from ..layers.unroll import needs_unrolling
from .arithmetic import FLOAT32, Arithmetic, peer_arithmetic
from .peer_reference import PeerReference
from .residuals import FEWEST, Lean, Residuals
from .verdicts import Judgement, summarize


@np.errstate(all="ignore")
def unless_leaning(
    piece: Slice,
    written: Values,
    got: Array,
    arithmetic: Arithmetic,
    found: tuple[Judgement, Array],
) -> tuple[Judgement, Array]:
    """`found` is the judgement by the bound, with what is expected."""
    judgement, expected = found
    if judgement.verdict != "rounding" or judgement.mismatches < FEWEST or needs_unrolling(piece):
        return found
    is_narrow = any(peer_arithmetic(op).roundoff > FLOAT32 for op in piece.ops)
    if not (arithmetic.float_sums or is_narrow):
        return found
    parts = list(tiles(piece.ops, written, piece.output, got.shape))
    if parts and not any(_lean(piece, x, x.part(piece.output, got), arithmetic) for x in parts):
        return found
    if not (lean := _lean(piece, written, got, arithmetic)):
        return found
    wrong = lean.where & differs(got, expected)
    return summarize(got, expected, wrong, None, lean.sentence), expected


def _lean(piece: Slice, written: Values, got: Array, arithmetic: Arithmetic) -> Lean | None:
    # What the model gives as written is never a pass's fault.
    if np.count_nonzero(judged := differs(got, written[piece.output])) < FEWEST:
        return None
    reference = PeerReference(piece, written)
    if quant := reference.quant:
        formula = arithmetic.in_steps(np.zeros(()), reference.centred, quant)
        return Residuals(got, reference, judged, formula).lean()
    return Residuals(got, reference, judged).lean() if is_float(got.dtype) else None
