"""Whether an array fits a model's input, wherever the array comes from."""

from typing import Any

import numpy as np

from ..dialects.program import Port
from ..dialects.tensors import takes_sign
from ..errors import Error
from ..numerics.arrays import Array, DType, integer_range, is_float, is_integer
from ..text import printable


def as_input(given: Any, port: Port) -> Array:
    """In the input's element type. Floats are rounded, and integers must keep their values."""
    what, dtype = f"input '{printable(port.name)}'", port.dtype
    try:
        array: Array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{what} is not an array: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if takes_sign(port.value, array.dtype):
        return array.view(dtype)
    # Python's numbers have no type of their own. An array of integers for a float input is mostly
    # an image that was never scaled.
    is_untyped = type(given) in (list, tuple, int, float) and array.dtype.kind in "iuf"
    if not is_untyped and not _are_alike(array.dtype, dtype):
        raise Error(f"{what} must be {dtype}, not {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if is_float(dtype):
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            low, high = (0, 1) if dtype == np.bool_ else integer_range(dtype)
            plain = array if array.dtype.kind in "iuf" else array.astype(np.int64)
            lost = (plain < low) | (plain > high) | (plain != converted.astype(plain.dtype))
    if lost.any():
        raise Error(f"{what} must be {dtype}, which cannot hold {array[lost][0]}")
    return converted


def _are_alike(*dtypes: DType) -> bool:
    are_whole = all(is_integer(dtype) or dtype == np.bool_ for dtype in dtypes)
    return are_whole or all(map(is_float, dtypes))


def holds_nan(array: Array) -> bool:
    return is_float(array.dtype) and bool(np.isnan(array).any())
