"""The places at which a result shows most about how it was computed."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ....numerics.arrays import Array
from ....numerics.quantization import Quantization

BANDS = ((3e-4, 8e-4), (4e-5, 3e-4), (8e-4, 4e-3))
"""Distances from a threshold, as shares of the result. A scale that is off by more takes the result
across. Right beside a threshold that would show nothing, since either code passes for rounding."""
_WORTH = (24, 24, 2, 2, 1, 1, 3, 3, 3, 3)
"""Of each aim in `Results.hits`."""


class Focus(NamedTuple):
    """Where to look closer, after some results have crossed a threshold that they should not."""

    band: tuple[float, float]
    """The furthest share that crossed, and the nearest that did not."""
    elements: Array
    """Which have crossed, in the shape of one result."""


class Results(NamedTuple):
    steps: Array
    """From the zero point, before rounding. The first axis runs over candidate inputs."""
    low: Array
    high: Array
    """The steps at which they saturate."""

    @classmethod
    def of(cls, real: Array, quant: Quantization) -> Self:
        low, high = (end - quant.zero_point.astype(np.float64) for end in quant.code_range)
        return cls(real / quant.real_scale, low, high)

    def shares(self) -> Array:
        """How far each is past the nearest threshold, seen from zero. NaN if it saturates."""
        threshold = np.floor(self.steps) + 0.5
        is_inside = (self.steps > self.low) & (self.steps < self.high)
        return np.where(is_inside, self.steps / threshold - 1, np.nan)

    def hits(self, focus: Focus | None) -> Array:
        """On a new last axis: each band on both sides, a tie of each parity, and both ends.

        With a focus, they are as many parts of its band.
        """
        steps, share = self.steps, self.shares()
        if focus:
            edges = np.linspace(min(focus.band), max(focus.band), len(_WORTH) + 1)
            return np.stack([(a < share) & (share <= b) for a, b in pairwise(edges)], -1)
        near = [(a < side) & (side <= b) for a, b in BANDS for side in (share, -share)]
        ties = [(np.abs(share) < 2.0**-22) & (np.floor(steps) % 2 == odd) for odd in (0, 1)]
        ends = [np.abs(beyond - 1) <= 0.5 for beyond in (steps - self.high, self.low - steps)]
        return np.stack([*near, *ties, *ends], -1)

    def cover(self, focus: Focus | None) -> Iterator[int]:
        """Candidates, each of which hits the most that those before it have not."""
        hits = self.hits(focus).reshape(len(self.steps), -1, len(_WORTH)).astype(np.float32)
        worth = np.ones(hits.shape[1:], np.float32)
        worth *= 1 + 8 * focus.elements.reshape(-1, 1) if focus else np.array(_WORTH)
        while (gains := np.tensordot(hits, worth)).any():
            yield (best := int(gains.argmax()))
            worth *= 1 - hits[best] * 0.97
            hits[best] = 0

    def focus(self, is_moved: Array) -> Focus | None:
        """A wrong scale moves every result up to some share, on one side of the thresholds."""
        shares = self.shares()
        way = np.sign(np.nansum(np.sign(shares[is_moved])))
        shares, elements = shares * way, np.asarray(is_moved.any(0))
        if not (furthest := shares[is_moved & (shares > 0)].max(initial=0)):
            return None
        nearest = shares[elements & (shares > furthest)].min(initial=3 * furthest)
        # Some further results that cross are wanted too.
        return Focus((way * (furthest - (nearest - furthest) / 4), way * nearest), elements)
