"""Where a function of integers that never falls, such as a rescale, steps up."""

from collections.abc import Callable

import numpy as np

from ....numerics.arrays import Array


def thresholds(function: Callable[[Array], Array], levels: Array, low: Array, high: Array) -> Array:
    """The least `x` in `low..high` with `function(x) >= levels`, or `high + 1` if there is none.

    The three arrays broadcast to the shape of the result. `function` works element by element on
    int64 arrays of that shape, and is only asked about `low..high`. Negate one that falls.
    """
    shape = np.broadcast_shapes(np.shape(levels), np.shape(low), np.shape(high))
    last = np.broadcast_to(high, shape).astype(np.int64)
    start, end = np.broadcast_to(low, shape).astype(np.int64), last + 1
    while (is_open := start < end).any():
        middle = np.minimum(start + (end - start >> 1), last)
        is_reached = function(middle) >= levels
        start = np.where(is_open & ~is_reached, middle + 1, start)
        end = np.where(is_open & is_reached, middle, end)
    return start
