"""The places at which a result shows most about how it was computed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...numerics.arrays import Array

BANDS = ((3e-4, 8e-4), (4e-5, 3e-4), (8e-4, 4e-3))
"""Distances from a threshold, as shares of the result. A scale that is off by more takes the result
across. Right beside a threshold that would show nothing, since either code passes for rounding."""
_WORTH = np.float32([8, 8, 2, 2, 1, 1, 3, 3, 3, 3])
"""Of each aim in `Results.hits`."""


class Results(NamedTuple):
    steps: Array
    """From the zero point, before rounding. The first axis runs over candidate inputs."""
    low: Array
    high: Array
    """The steps at which they saturate."""

    def hits(self) -> Array:
        """On a new last axis: each band on both sides, a tie of each parity, and both ends."""
        steps, below = self.steps, np.floor(self.steps)
        is_inside = (steps > self.low) & (steps < self.high)
        share = np.where(is_inside, (steps - below - 0.5) / (below + 0.5), np.nan)
        near = [(a < side) & (side <= b) for a, b in BANDS for side in (share, -share)]
        ties = [(np.abs(share) < 2.0**-22) & (below % 2 == parity) for parity in (0, 1)]
        ends = [np.abs(beyond - 1) <= 0.5 for beyond in (steps - self.high, self.low - steps)]
        return np.stack([*near, *ties, *ends], -1)

    def cover(self) -> Iterator[int]:
        """Candidates, each of which hits the most that those before it have not."""
        hits = self.hits().reshape(len(self.steps), -1, len(_WORTH)).astype(np.float32)
        worth = np.tile(_WORTH, (hits.shape[1], 1))
        while (gains := np.tensordot(hits, worth)).any():
            yield (best := int(gains.argmax()))
            worth *= 1 - hits[best] * 0.9
            hits[best] = 0
