"""What calibration remembers of the vectors that a linear layer reads."""

import numpy as np

from ...numerics.arrays import Array

_TYPICAL, _EXTREME = 256, 32


class _Best:
    """The rows with the highest keys so far."""

    def __init__(self, count: int, width: int) -> None:
        self._count, self._keys = count, np.zeros(0)
        self.rows: Array = np.zeros((0, width), np.float32)

    def offer(self, rows: Array, keys: Array) -> None:
        offered = np.argsort(-keys)[: self._count]
        keys = np.concatenate([self._keys, keys[offered]])
        kept = np.argsort(-keys)[: self._count]
        self._keys, self.rows = keys[kept], np.concatenate([self.rows, rows[offered]])[kept]


class Rows:
    """Each channel's extremes, the largest rows, and a fair draw of the others, in fixed memory."""

    def __init__(self, width: int) -> None:
        # The two samples that reach furthest, down and up, in each channel.
        self._reaches: Array = np.zeros((0, 2, width), np.float32)
        self.sums: Array = np.zeros(width)
        self.count, self._random = 0, np.random.default_rng(0)
        self._typical, self._extreme = _Best(_TYPICAL, width), _Best(_EXTREME, width)

    def update(self, array: Array) -> None:
        if not array.size:
            return
        rows = array.reshape(-1, len(self.sums))
        reach = np.stack([-rows.min(0, initial=0), rows.max(0, initial=0)])
        self._reaches = np.sort(np.concatenate([self._reaches, reach[None]]), 0)[-2:]
        self.count += len(rows)
        self.sums += rows.sum(0, np.float64)
        self._typical.offer(rows, self._random.random(len(rows)))
        self._extreme.offer(rows, np.abs(rows).max(1))

    @property
    def reach(self) -> Array:
        """How far each channel goes below 0, and above."""
        return self._reaches[-1]

    @property
    def blind_reach(self) -> Array:
        """The same without the furthest sample, which then stands for data not seen yet."""
        return self._reaches[0]

    def drawn(self) -> tuple[Array, Array]:
        """Rows, and for how many of all the rows each one stands."""
        extreme, typical = self._extreme.rows, self._typical.rows
        typical = typical[np.abs(typical).max(1) < np.abs(extreme[-1]).max()]
        share = (self.count - len(extreme)) / max(len(typical), 1)
        counts = np.repeat([1, share], [len(extreme), len(typical)])
        return np.concatenate([extreme, typical]), counts
