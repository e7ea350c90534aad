"""Judging a large layer tile by tile."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ...numerics.arrays import Array
from ..layers.split import Slice, Values
from ..layers.tiles import tiles
from .verdicts import Judgement, summarize

JudgeTile: TypeAlias = Callable[[Values, Array], Array | None]
"""From a tile's values and results to what is expected there, if the results are right."""


def judge_in_tiles(
    piece: Slice, written: Values, got: Array, expected_if_right: JudgeTile
) -> tuple[Judgement, Array] | None:
    """Only for a large result that is right. A fault is described from the whole layer."""
    expected = None
    if got.shape != written[piece.output].shape:
        return None
    for tile in tiles(piece.ops, written, piece.output, got.shape):
        if (found := expected_if_right(tile, tile.part(piece.output, got))) is None:
            return None
        expected = np.empty_like(got, found.dtype) if expected is None else expected
        tile.part(piece.output, expected)[...] = found
    if expected is None:
        return None
    return summarize(got, expected, np.array(False), None), expected
