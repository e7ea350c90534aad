"""A peer is blamed only if none of the choices that are open to it explains its result."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from ...errors import Error
from ...numerics.arrays import Array
from ...numerics.distance import distance, is_same
from ..layers.split import Slice, Values
from ..layers.unroll import needs_unrolling
from .allowances import Allowances
from .open_choices import hidden_choices, settled
from .variants import variants
from .verdicts import VERDICTS, Judgement

Found: TypeAlias = tuple[Judgement, Array]
"""With what was expected."""


@np.errstate(all="ignore")
def judge_choices(
    judge: Callable[[Slice, Values, Array], Found],
    piece: Slice,
    written: Values,
    got: Array,
    allowances: Allowances,
    siblings: Mapping[SSAValue, Array],
) -> Found:
    """`judge` knows only the choices of the slice that it is given."""
    found = judge(piece, written, got)
    if _is_right(found) or got.dtype.hasobject or got.shape != written[piece.output].shape:
        return found
    if not is_same(chosen := settled(piece, written, got, siblings), got):
        found = min(found, _as_choice(judge(piece, written, chosen), got), key=_severity)
    if not _is_right(found) and not needs_unrolling(piece):
        with suppress(Error):  # NaN has no grid.
            for other, values in variants(piece, written, allowances):
                found = min(found, _as_choice(judge(other, values, got), got), key=_severity)
                if _is_right(found):
                    break
    if found[0].verdict == "wrong" and (op := next(hidden_choices(piece, written), None)):
        detail = f"{op.name} leaves its result open on these inputs, and it could not be seen"
        remedy = f"Make the result of {op.name} an output of the model, or give other inputs."
        doubt = replace(found[0], verdict="unjudged", index=None, wrong=None)
        return replace(doubt, detail=detail, remedy=remedy), found[1]
    return found


def _as_choice(found: Found, got: Array) -> Found:
    """Only the model's own choices are `exact`."""
    judgement, expected = found
    if judgement.verdict != "exact":
        return found
    gap = distance(got, expected)
    return Judgement("rounding", got.size, gap.mismatches, gap.largest), expected


def _is_right(found: Found) -> bool:
    return found[0].verdict in ("exact", "rounding")


def _severity(found: Found) -> tuple[int, float]:
    return VERDICTS.index(found[0].verdict), found[0].largest
