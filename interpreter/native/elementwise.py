"""The formulas of elementwise ops on codes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, integer_range
from . import fixed_point
from .floats import float_formula
from .windows import BYTES, WORDS


def _output_parameters(op: qint.Rounded, dtype: DTypeLike) -> list[Array]:
    """The zero point, and the lowest and highest code."""
    low, high = integer_range(dtype_of(op.result))
    given = op.zero_point, low if op.min is None else op.min, high if op.max is None else op.max
    return [np.asarray(values, dtype) for values in given]


def formula(op: Op) -> tuple[Any, ...] | None:
    """The op as nested `(function, *arguments)` of operands and arrays, if it has that form."""
    if not op.operands or len(op.results) > 1:
        return None
    x, dtype = op.operands[0], dtype_of(op.result)
    if isinstance(op, qint.QuantizeOp):
        is_plain = op.rounding == "half_even" and op.formula in ("divide", "reciprocal")
        if not (
            is_plain and dtype in BYTES + WORDS and dtype_of(x) == op.scale.dtype == np.float32
        ):
            return None
        steps = ("divide", x, op.scale) if op.formula == "divide" else ("multiply", x, 1 / op.scale)
        return ("quantize", steps, *_output_parameters(op, np.float32))
    if fixed_point.is_fixed_point(op):
        return fixed_point.formula(op)
    if dtype != np.float32:
        return None
    return _dequantized(op) if isinstance(op, qint.DequantizeOp) else float_formula(op)


def _dequantized(op: qint.DequantizeOp) -> tuple[Any, ...] | None:
    wide, codes = op.scale.dtype, dtype_of(op.x)
    is_plain = op.settings().keys() <= {"scale", "zero_point"} and wide.name in (
        "float32",
        "float64",
    )
    if not is_plain or codes not in (*BYTES, *WORDS, np.int32, np.int64):
        return None
    widen = "float" if wide == np.float32 else "double"
    if not op.zero_point.any():
        return ("multiply", (widen, op.x), op.scale)
    centred = ("subtract", (widen, op.x), op.zero_point.astype(wide))
    return ("multiply", centred, op.scale) if codes.itemsize <= 2 else None
