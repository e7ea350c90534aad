"""The pixels that LiteRT's nearest resize takes."""

import numpy as np

from .arrays import Array


def places(new: int, is_centred: bool) -> Array:
    return np.arange(new, dtype=np.float32) + np.float32(0.5 * is_centred)


def kernel_rows(old: int, new: int, is_aligned: bool, is_centred: bool) -> Array:
    """The rows that a nearest resize takes. The kernels find them in float32."""
    ends = int(is_aligned and new > 1)
    found = places(new, is_centred) * (np.float32(old - ends) / np.float32(new - ends))
    return np.minimum(found.astype(np.float64) + 0.5 * is_aligned, old - 1).astype(np.int64)


def is_exact(old: int | None, new: int, is_aligned: bool, is_centred: bool) -> bool:
    """Whether those are the rows that ONNX's Resize takes."""
    if old is None or (is_aligned and is_centred):
        return False
    rows, steps = 2 * np.arange(new), max(new - 1, 1)
    if is_aligned:
        exact = (rows * (old - 1) + steps) // (2 * steps)
    else:
        exact = (rows + is_centred) * old // (2 * new)
    return np.array_equal(exact, kernel_rows(old, new, is_aligned, is_centred))
