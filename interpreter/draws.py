"""Counts how often each random op has drawn in one run, so that a loop's iterations differ."""

from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

from ..dialects.base import Op

_counts = ContextVar[Counter[Op] | None]("draws", default=None)


@contextmanager
def counting_draws() -> Generator[None]:
    """Start from nothing, unless this is inside another run."""
    outer = _counts.get()
    token = _counts.set(Counter() if outer is None else outer)
    try:
        yield
    finally:
        _counts.reset(token)


def next_draw(op: Op) -> int:
    if (counts := _counts.get()) is None:
        return 0
    counts[op] += 1
    return counts[op] - 1
