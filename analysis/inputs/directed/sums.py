"""Input codes that give a wanted sum of products, and where a layer's input holds them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....dialects import qint
from ....numerics.arrays import Array
from ....numerics.windows import output_major

_WIDEST_SEARCH = 2**19
"""Enough for weights of 9 bits."""


class Reached(NamedTuple):
    codes: Array
    total: int
    """Their sum. If it is not the wanted one, it is the nearest that was found."""


def reach_sum(
    weights: Array,
    code_range: tuple[int, int],
    zero_point: int | Array,
    wanted: int,
    start: Array | None = None,
) -> Reached:
    """int64 codes near `start` for which `sum((codes - zero_point) * weights)` is `wanted`.

    `weights` is a vector, less its zero point. If they have up to 9 bits, a miss means that no
    codes give that sum.
    """
    weights, (low, high) = weights.astype(np.int64), code_range
    zero = np.broadcast_to(np.asarray(zero_point, np.int64), weights.shape)
    codes = np.clip(zero if start is None else start.astype(np.int64), low, high)
    sizes, signs = np.abs(weights), np.sign(weights)

    def missing() -> int:
        return wanted - int((codes - zero) @ weights)

    def room(direction: int) -> Array:
        """How many steps each code can take that move the sum this way."""
        return np.where(signs * direction > 0, high - codes, codes - low) * np.abs(signs)

    direction = 1 if missing() > 0 else -1
    most = int(room(direction) @ sizes)
    if abs(missing()) >= most:
        codes += direction * signs * room(direction)
        return Reached(codes, wanted - missing())
    codes += direction * signs * (room(direction) * (abs(missing()) / most)).astype(np.int64)
    codes += direction * signs * _share_out(abs(missing()), room(direction), sizes)
    for size, steps in _corrections(missing(), sizes, room(1), room(-1)):
        direction = 1 if steps > 0 else -1
        free = room(direction) * (sizes == size)
        codes += direction * signs * _share_out(abs(steps) * size, free, sizes)
    return Reached(codes, wanted - missing())


def _share_out(amount: int, room: Array, sizes: Array) -> Array:
    """Steps within `room`, the first ones first, whose `sizes` add up to at most `amount`."""
    before = np.cumsum(room * sizes) - room * sizes
    return np.clip((amount - before) // np.maximum(sizes, 1), 0, room)


def _corrections(missing: int, sizes: Array, up: Array, down: Array) -> Iterator[tuple[int, int]]:
    """Signed numbers of steps, by the size of the weight, that come nearest to `missing`.

    `missing` is less than the largest weight, so twice that many steps are enough: a longer walk
    can be ordered to pass some partial sum twice. Bit `middle + n` of a set stands for a sum `n`.
    """
    largest = int(sizes.max())
    middle = max(min(2 * largest**2, _WIDEST_SEARCH), largest)
    mask, goal = (1 << 2 * middle + 1) - 1, middle + missing
    moves: list[tuple[int, int]] = []
    sets = [1 << middle]
    for size, steps in _moves(sizes, up, down, 2 * largest):
        if sets[-1] >> goal & 1:
            break
        change = size * steps
        if abs(change) <= middle:
            moves.append((size, steps))
            sets.append(
                sets[-1] | (sets[-1] << change if change > 0 else sets[-1] >> -change) & mask
            )
    nearby = (goal + way * gap for gap in range(abs(missing) + 1) for way in (1, -1))
    at = next(bit for bit in nearby if bit >= 0 and sets[-1] >> bit & 1)
    for (size, steps), earlier in zip(reversed(moves), reversed(sets[:-1]), strict=True):
        if not earlier >> at & 1:
            at -= size * steps
            yield size, steps


def _moves(sizes: Array, up: Array, down: Array, most: int) -> Iterator[tuple[int, int]]:
    """Bundles of 1, 2, 4... steps, of which every possible number is a sum. Small ones first."""
    distinct, groups = np.unique(sizes, return_inverse=True)
    left = {
        (int(size), way): min(int(count), most)
        for way, room in ((1, up), (-1, down))
        for size, count in zip(distinct[:512], np.bincount(groups, room), strict=False)
    }
    for power in range(most.bit_length()):
        for size, way in sorted(left):
            if steps := min(2**power, left[size, way]):
                left[size, way] -= steps
                yield size, way * steps


class Terms(NamedTuple):
    """What one element of an accumulator sums. Padding is left out."""

    places: Array
    """Flat indices into `x`, all different: `x.flat[places] = codes` puts codes there."""
    weights: Array
    """Less their zero point."""
    zero_points: Array


def terms_of(
    op: qint.Accumulating,
    x_shape: Sequence[int],
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    element: Sequence[int],
) -> Terms:
    """For the result's element at this index, of a convolution or a matrix product."""
    x_zero, w_zero = (
        np.asarray(0 if z is None else z, np.int64) for z in (x_zero_point, w_zero_point)
    )
    if isinstance(op, qint.ConvOp):
        index, weights = _window(op, x_shape, w, element)
        weights = weights - w_zero.flat[element[1] % w_zero.size]
        x_zero = x_zero.reshape(-1, *[1] * (len(x_shape) - 2))
    else:
        index, column = _row_and_column(x_shape, w.shape, element)
        weights = w[column].astype(np.int64) - np.broadcast_to(w_zero, w.shape)[column]
    places = np.ravel_multi_index(index, tuple(x_shape))
    return Terms(np.ravel(places), weights.ravel(), np.broadcast_to(x_zero, x_shape)[index].ravel())


def _window(
    op: qint.ConvOp, x_shape: Sequence[int], w: Array, element: Sequence[int]
) -> tuple[tuple[Array, ...], Array]:
    batch, channel, *position = element
    filters = output_major(w, op.group, op.transposed)
    depth = np.arange(int(filters.shape[1]))
    taps: list[Any] = [depth]
    read: list[Any] = [[batch], depth + channel // (len(filters) // op.group) * len(depth)]
    for axis, at in zip(op.window.axes(tuple(x_shape[2:]), w.shape[2:]), position, strict=True):
        offsets = np.arange(axis.kernel) * axis.dilation - axis.before
        if op.transposed:
            places, between = np.divmod(at - offsets, axis.stride)
        else:
            places, between = at * axis.stride + offsets, 0
        is_read = (places >= 0) & (places < axis.size) & (between == 0)
        taps.append(np.flatnonzero(is_read))
        read.append(places[is_read])
    return np.ix_(*read), filters[channel][np.ix_(*taps)].astype(np.int64)


def _row_and_column(
    x_shape: Sequence[int], w_shape: Sequence[int], element: Sequence[int]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    batch = list(element)
    column = [batch.pop()] if len(w_shape) > 1 else []
    row = [batch.pop()] if len(x_shape) > 1 else []

    def within(shape: Sequence[int]) -> list[int]:
        sizes = shape[:-2]
        return [at % size for at, size in zip(batch[len(batch) - len(sizes) :], sizes, strict=True)]

    depth = np.arange(x_shape[-1])
    x_index, w_index = [*within(x_shape), *row, depth], [*within(w_shape), depth, *column]
    return tuple(map(np.asarray, x_index)), tuple(map(np.asarray, w_index))
