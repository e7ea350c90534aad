"""Timing two or more sides in turns."""

import time
from collections.abc import Callable

import numpy as np


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(works: list[Callable[[], object]], rounds: int, warm: bool = True) -> list[float]:
    """The first side's median time, then each other side's median ratio to it.

    The sides take turns and a ratio is taken within one round, so that both meet the same load.
    """
    times = np.empty((len(works), rounds))
    for turn in range(rounds):
        for side, work in enumerate(works):
            if warm:
                work()
            times[side, turn] = seconds(work)
    return [np.median(times[0]), *np.median(times[1:] / times[0], axis=1)]
