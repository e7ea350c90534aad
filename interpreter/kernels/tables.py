"""Registering plain NumPy functions as kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...dialects.base import Op
from ...numerics.arrays import Array
from ..registry import Kernel, prepares


def double(x: Array) -> Array:
    """In float64, rounded once, a result does not depend on which of its loops NumPy picks."""
    return x.astype(np.float64, copy=False)


def in_double(function: Callable[[Array], Array]) -> Kernel:
    def compute(x: Array) -> Array:
        return function(double(x))

    return compute


def register(table: Mapping[type[Op], Kernel]) -> None:
    """Each function takes the operands alone, because its op has no attributes."""

    def look_up(op: Any) -> Kernel:
        return table[op.__class__]

    prepares(*table)(look_up)
