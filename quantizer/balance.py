"""How to share a linear layer's range between its input and its weights, and where to clip.

Dividing an input channel by a factor, and multiplying its weights by it, changes no result. The
other channels get finer steps, and the other weights coarser ones. The idea is SmoothQuant's.
"""

from collections.abc import Sequence

import numpy as np

from ..numerics.arrays import Array
from .grids import activation_grid, rounded
from .observers import Range
from .rows import Rows

_MOST_COLUMNS = 1024
_LEVELS = 6
_CLIPS = 2.0 ** -np.arange(0.5, 4, 0.5)
_CLIP_GAIN = 1.1
"""Unseen data is clipped more than the samples are, so a small gain is none."""


class Balance:
    """The relative error of `x @ weight` on the drawn rows. Each weight is `[inputs, outputs]`."""

    def __init__(self, rows: Rows, weights: Sequence[Array], is_table: bool) -> None:
        self._rows, self._is_table = rows, is_table
        self._x, counts = rows.drawn()
        self._outputs = sum(w.shape[1] for w in weights)
        stride = -(-self._outputs // _MOST_COLUMNS)
        self._columns = np.abs(np.concatenate([w[:, ::stride] for w in weights], 1))
        self._gains = np.sum([np.einsum("ij,ij->i", w, w, dtype=np.float64) for w in weights], 0)
        # What all rows have in common tells nothing, so it does not count as signal.
        signal = (self._x - counts @ self._x / counts.sum()) ** 2 @ self._gains
        # Each row's error counts against its own size, or a few huge rows would decide alone.
        self._shares = counts / counts.sum() / (signal + np.median(signal))
        self._powers = self._shares @ np.square(self._x, dtype=np.float64)

    def span(self, factors: Array) -> Range:
        return float((self._rows.low / factors).min()), float((self._rows.high / factors).max())

    def _input_error(self, factors: Array, span: Range) -> float:
        grid, x = activation_grid(span), self._x / factors
        error = np.square(rounded(grid, x) - x, dtype=np.float64)
        return float(self._shares @ error @ (self._gains * factors**2))

    def _weight_error(self, factors: Array) -> float:
        steps = (self._columns * factors[:, None]).max(0).astype(np.float64) / 127
        noise = (steps**2).mean() / 12 * self._outputs / factors**2
        looked_up = noise.sum() / self._gains.sum() if self._is_table else 0
        return float(self._powers @ noise + looked_up)

    def factors(self, least_gain: float) -> Array:
        """For each channel. All are 1 unless others divide the error by `least_gain`."""
        peaks = np.maximum(-self._rows.low, self._rows.high)
        candidates = [np.ones_like(peaks)]
        if peaks.any():
            levels = np.geomspace(np.median(peaks[peaks > 0]), peaks.max(), _LEVELS, False)
            for excess in (np.maximum(peaks / np.float32(level), 1) for level in levels):
                candidates += [excess, np.sqrt(excess)]
        errors = [self._input_error(f, self.span(f)) + self._weight_error(f) for f in candidates]
        best = int(np.argmin(errors))
        return candidates[best if errors[best] * least_gain < errors[0] else 0]

    def clipped(self, factors: Array) -> Range:
        """The range of the divided input that has the least error."""
        low, high = best = self.span(factors)
        least = self._input_error(factors, best) / _CLIP_GAIN
        for limit in max(-low, high) * _CLIPS:
            span = max(low, -float(limit)), min(high, float(limit))
            if (error := self._input_error(factors, span)) < least:
                best, least = span, error
        return best
