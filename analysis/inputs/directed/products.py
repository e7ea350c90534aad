"""Directed codes for a convolution or a matrix product."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from ....dialects import qint
from ....numerics.arrays import Array, integer_range
from ...layers.split import Values
from .aims import BANDS, Focus, Results
from .sums import Terms, reach_sum, terms_of

Element: TypeAlias = tuple[int, ...]
Aim: TypeAlias = Callable[[Element, Terms], Array]
"""Gives the codes that an element of the accumulator should read."""

_MOST_AIMS, _MOST_TRIED = 48, 192
"""For each vector."""
_MOST_CHANNELS, _SEARCHES = 32, 5
_MANY_ELEMENTS = 2**13
_TARGETS, _DITHERS = 96, 32


def product_codes(
    op: qint.Accumulating, written: Values, most: int, focus: Focus | None
) -> Iterator[Array]:
    """Arrays for `op.x`. Elements that read different codes are aimed in the same array."""
    product = _Product(op, written, focus)
    aims = product.aims()
    for number in range(most):
        codes, is_taken = written[op.x].copy(), np.zeros(written[op.x].size, bool)
        for element in product.elements(number):
            terms = product.terms(element)
            if terms.weights.any() and not is_taken[terms.places].any():
                is_taken[terms.places] = True
                codes.flat[terms.places] = aims.pop(0)(element, terms)
            if not aims or is_taken.all():
                break
        if is_taken.any():
            yield codes
        # The last aims are not worth a further array, if one has held many.
        if not aims or len(aims) <= _MOST_AIMS - 2 * most:
            return


class _Product:
    def __init__(self, op: qint.Accumulating, written: Values, focus: Focus | None) -> None:
        self._op, self._shape = op, written[op.result].shape
        self._focus = focus
        if focus:  # The layer may reshape its accumulator.
            self._focus = focus._replace(elements=np.resize(focus.elements, self._shape))
        x, w, x_zero, w_zero, bias = (value and written[value] for value in op.inputs)
        assert x is not None and w is not None
        self.terms = partial(terms_of, op, x.shape, w, x_zero, w_zero)
        self._range, self._random = integer_range(x.dtype), np.random.default_rng(0)
        self._axis = 1 if isinstance(op, qint.ConvOp) else len(self._shape) - 1
        self._bias = self._spread(0 if bias is None else bias)
        self._covers: dict[bytes, Iterator[Array]] = {}
        users = (use.operation for use in op.result.uses)
        self._rescale = rescale = next((x for x in users if isinstance(x, qint.RescaleOp)), None)
        if rescale:
            unit, (low, high) = 0.5**rescale.shift, integer_range(written[rescale.result].dtype)
            self._gain = self._spread(rescale.multiplier * unit)
            self._offset = self._spread(rescale.offset * unit)
            zero = rescale.zero_point.astype(np.float64)
            self._low = self._spread((low if rescale.min is None else rescale.min) - zero)
            self._high = self._spread((high if rescale.max is None else rescale.max) - zero)

    def _spread(self, parameter: Array | int) -> Array:
        return np.broadcast_to(np.asarray(parameter, np.float64), self._shape)

    def elements(self, number: int) -> list[Element]:
        """Shuffled. The first two arrays start with the largest and the least bias."""
        size = self._bias.size
        flat: list[Any] = self._random.choice(size, min(size, _MOST_TRIED), replace=False).tolist()
        if self._focus:
            flat = np.flatnonzero(self._focus.elements)[:_MOST_AIMS].tolist() + flat
        elif number < 2 and np.ptp(self._bias):
            flat = [self._bias.argmax(), self._bias.argmin()][number:] + flat
        return [tuple(np.array(np.unravel_index(int(at), self._shape)).tolist()) for at in flat]

    def aims(self) -> list[Aim]:
        """The most telling ones come first."""
        aims: list[Aim] = [partial(self._extreme, way) for way in (1, -1)]
        if not self._rescale:
            return aims * 2
        if self._focus:
            return [self._searched] * _MOST_AIMS
        # With many elements, some are near a threshold anyway.
        aims += [self._searched] * _SEARCHES * (self._bias.size < _MANY_ELEMENTS)
        aims += [partial(self._tie, parity) for parity in (0, 1)]
        aims += [partial(self._end, way) for way in (1, -1)]
        shares = [0, *(sum(band) / 2 for band in BANDS)]
        beside = [partial(self._beside, share, way) for share in shares for way in (1, -1)]
        return (aims + (beside + aims[:2] + aims[-4:]) * 3)[:_MOST_AIMS]

    def _extreme(self, way: int, _: Element, terms: Terms) -> Array:
        return reach_sum(terms.weights, self._range, terms.zero_points, way * 2**62).codes

    def _steps(self, element: Element, sums: Array) -> Array:
        return (sums + self._bias[element]) * self._gain[element] + self._offset[element]

    def _sums(self, element: Element, steps: Array | float) -> Array:
        sums = (steps - self._offset[element]) / self._gain[element] - self._bias[element]
        return np.clip(np.nan_to_num(sums), -(2.0**62), 2.0**62)

    def _reach(self, terms: Terms, total: Array) -> Array:
        return reach_sum(terms.weights, self._range, terms.zero_points, int(total)).codes

    def _thresholds(self, element: Element, terms: Terms) -> Array:
        """In steps, those that the weights can reach, or else the lowest. Far ones come first."""
        ends = np.array([self._extreme(way, element, terms) for way in (1, -1)])
        reach = self._steps(element, (ends - terms.zero_points) @ terms.weights)
        low, high = max(self._low[element], reach.min()), min(self._high[element], reach.max())
        first = np.ceil(low - 0.5) + 0.5
        found: Array = first + np.arange(int(np.clip(np.ceil(high - first), 1, 2**16)))
        return found[np.argsort(-np.abs(found), kind="stable")]

    def _tie(self, parity: int, element: Element, terms: Terms) -> Array:
        """The threshold above an even or an odd step that a whole sum comes nearest to."""
        levels = self._thresholds(element, terms)
        sums = self._sums(element, levels := levels[len(levels) // 8 :])
        misses = np.abs(sums - np.rint(sums)) + (np.floor(levels) % 2 != parity)
        return self._reach(terms, np.rint(sums[misses.argmin()]))

    def _end(self, way: int, element: Element, terms: Terms) -> Array:
        end = (self._high if way > 0 else self._low)[element]
        return self._reach(terms, way * np.ceil(way * self._sums(element, end + way * 0.501)))

    def _beside(self, share: float, way: int, element: Element, terms: Terms) -> Array:
        """The nearest sum that is more than this share above or below a far threshold."""
        levels = self._thresholds(element, terms)
        level = self._random.choice(levels[: len(levels) // 4 + 1])
        total = self._sums(element, level + way * share * abs(level))
        return self._reach(terms, way * (np.floor(way * total) + 1))

    def _searched(self, element: Element, terms: Terms) -> Array:
        """Codes that bring many of the channels that read them near a threshold at once."""
        key = terms.places.tobytes()
        if key not in self._covers:
            self._covers[key] = self._search(element, terms)
        found = next(self._covers[key], None)
        return self._beside(sum(BANDS[0]) / 2, 1, element, terms) if found is None else found

    def _search(self, element: Element, terms: Terms) -> Iterator[Array]:
        random, axis, zero = self._random, self._axis, terms.zero_points
        channels = random.permutation(self._shape[axis])[:_MOST_TRIED] if element else ()
        row = [(*element[:axis], int(c), *element[axis + 1 :]) for c in channels] or [element]
        alike = ((x, t) for x in row if np.array_equal((t := self.terms(x)).places, terms.places))
        found = {element: terms} | dict(islice(alike, _MOST_CHANNELS))
        gain, start, low, high = np.array(
            [
                (self._gain[x], self._steps(x, np.zeros(())), self._low[x], self._high[x])
                for x in found
            ]
        ).T
        matrix: Array = np.array([own.weights for own in found.values()]).T * gain
        steps, candidate = self._candidates(matrix, zero, start, low, high)
        focus = self._focus
        focus = focus and focus._replace(elements=np.array([focus.elements[x] for x in found]))
        return map(candidate, Results(steps, low, high).cover(focus))

    def _candidates(
        self, matrix: Array, zero: Array, start: Array, low: Array, high: Array
    ) -> tuple[Array, Callable[[int], Array]]:
        """The values of `(codes - zero) @ matrix + start` for many codes, and how to get those."""
        random, shape = self._random, (_TARGETS, len(start))
        # Least squares bring the channels far out, where a scale matters most.
        ends: Array = np.where(random.random(shape) * (high**2 + low**2) < high**2, high, low)
        wanted: Array = ends * random.uniform(0.7, 1, shape) - start
        inverse: Array = np.linalg.pinv(matrix.T @ matrix, hermitian=True) @ matrix.T
        codes: Array = np.zeros((_TARGETS, 1)) + zero
        for _ in range(8):
            codes = np.rint(
                np.clip(codes + (wanted - (codes - zero) @ matrix) @ inverse, *self._range)
            )
        some = random.permutation(len(zero))[:24]
        before: Array = codes[:, some].repeat(_DITHERS, 0)
        reach = random.choice([1, 2, 2, 16], (len(before), 1))
        after: Array = np.clip(
            before + random.integers(-reach, reach + 1, before.shape), *self._range
        )

        def candidate(at: int) -> Array:
            chosen = codes[at // _DITHERS].astype(np.int64)
            chosen[some] = after[at]
            return chosen

        steps = ((codes - zero) @ matrix + start).repeat(_DITHERS, 0)
        return steps + (after - before) @ matrix[some], candidate
