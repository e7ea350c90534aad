"""The progress line that every long job shows on stderr, and clears when it is done."""

from collections.abc import Iterable
from itertools import count
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")


def progress(
    items: Iterable[T],
    activity: str,
    unit: str,
    quiet: bool,
    total: int | None = None,
    delay: float = 0,
) -> "tqdm[T]":
    """Work that is over within `delay` seconds shows nothing."""
    from tqdm import tqdm

    return tqdm(items, activity, total, leave=False, unit=f" {unit}", disable=quiet, delay=delay)


def counter(activity: str, unit: str, quiet: bool) -> "tqdm[int]":
    """For work of unknown length. Use it in a `with`, and call `update` after each piece."""
    return progress(count(), activity, unit, quiet)
