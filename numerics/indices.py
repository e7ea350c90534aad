"""Checked reading of the axes, sizes and indices that ops take as operands."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import Error
from .arrays import Array, format_shape, normalize_axis


def scalar(values: Array, name: str) -> Any:
    if values.size != 1:
        raise Error(f"{name} has one element, not shape {format_shape(values.shape)}")
    return values.item()


def vector(values: Array, name: str) -> list[int]:
    if values.ndim > 1:
        raise Error(f"{name} must be a vector, not of shape {format_shape(values.shape)}")
    return values.reshape(-1).tolist()


def distinct_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normalized)) != len(normalized):
        raise Error(f"axes {list(normalized)} name one axis twice")
    return normalized


def checked_indices(indices: Array, size: int) -> Array:
    """`indices` into an axis of `size`, where negative ones count from the end."""
    if (wrong := indices[(indices < np.int64(-size)) | (indices >= np.int64(size))]).size:
        raise Error(f"index {wrong[0]} is out of range for an axis of size {size}")
    return indices
