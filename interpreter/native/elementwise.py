"""Elementwise ops on codes: their formulas, and tables for those that have none."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, integer_range, largest_magnitude
from ..kernels.qint_float import FBGEMM_VECTOR
from ..registry import prepare
from .chains import prefers_channels_last
from .floats import float_formula
from .jit import Reach
from .layers import BYTES
from .plan import Plan, Unsuitable
from .rows import ELEMENTS_PER_TASK, write_lookup

_BY_TABLE = (qint.AddFloatOp, qint.RescaleOp, qint.RescaleFloatOp, qint.LookupOp)
_LEAST_FOR_PAIR_TABLE = 2**13
"""With fewer elements, filling the table would cost more than it saves."""


def _output_parameters(op: qint.Rounded, dtype: DTypeLike) -> list[Array]:
    """The zero point, and the lowest and highest code."""
    low, high = integer_range(dtype_of(op.result))
    given = op.zero_point, low if op.min is None else op.min, high if op.max is None else op.max
    return [np.asarray(values, dtype) for values in given]


def _fixed_sum(op: qint.AddOp) -> tuple[Any, ...] | None:
    terms = (op.a, op.a_zero_point, op.a_multiplier), (op.b, op.b_zero_point, op.b_multiplier)
    largest = sum((255 + largest_magnitude(z)) * largest_magnitude(m) for _, z, m in terms)
    is_raw = dtype_of(op.result) == np.int64  # What an add with a float result leaves.
    are_bytes = all(dtype_of(x) in BYTES for x in (op.a, op.b, *op.results[is_raw:]))
    if not are_bytes or largest >= 2**61 or largest_magnitude(op.shift) > 61:
        return None
    # Below 2^53 float64 is exact too, and AVX2 has more instructions for it.
    is_short = largest < 2**52 and op.rounding == "half_even" and not is_raw
    wide, unit = (np.float64, 0.5 ** op.shift.astype(np.float64)) if is_short else (np.int64, 1)
    factors = [np.asarray(m.astype(wide) * unit) for _, _, m in terms]
    products = [
        ("multiply", ("double" if is_short else "long", x), factor)
        for (x, _, _), factor in zip(terms, factors, strict=True)
    ]
    offset = np.asarray(
        sum(z.astype(wide) * f for (_, z, _), f in zip(terms, factors, strict=True))
    )
    total = ("subtract", ("add", *products), offset)
    zero_point, low, high = _output_parameters(op, wide)
    if is_short:
        return ("quantize", total, zero_point, low, high)
    return ("clamp", ("add", (op.rounding, total, op.shift.astype(wide)), zero_point), low, high)


def formula(op: Op) -> tuple[Any, ...] | None:
    """The op as nested `(function, *arguments)` of operands and arrays, if it has that form."""
    if not op.operands or len(op.results) > 1:
        return None
    x, dtype = op.operands[0], dtype_of(op.result)
    if isinstance(op, qint.QuantizeOp):
        is_plain = op.rounding == "half_even" and op.formula in ("divide", "reciprocal")
        if not (is_plain and dtype in BYTES and dtype_of(x) == op.scale.dtype == np.float32):
            return None
        steps = ("divide", x, op.scale) if op.formula == "divide" else ("multiply", x, 1 / op.scale)
        return ("quantize", steps, *_output_parameters(op, np.float32))
    if isinstance(op, qint.AddOp):
        return _fixed_sum(op)
    if dtype != np.float32:
        return None
    return _dequantized(op) if isinstance(op, qint.DequantizeOp) else float_formula(op)


def _dequantized(op: qint.DequantizeOp) -> tuple[Any, ...] | None:
    wide, codes = op.scale.dtype, dtype_of(op.x)
    is_plain = op.settings().keys() <= {"scale", "zero_point"} and wide.name in (
        "float32",
        "float64",
    )
    if not is_plain or codes not in (*BYTES, np.int16, np.uint16, np.int32, np.int64):
        return None
    widen = "float" if wide == np.float32 else "double"
    if not op.zero_point.any():
        return ("multiply", (widen, op.x), op.scale)
    centred = ("subtract", (widen, op.x), op.zero_point.astype(wide))
    return ("multiply", centred, op.scale) if codes.itemsize <= 2 else None


def is_tabular(op: Op) -> bool:
    """Whether the op maps one or two bytes to a byte, in the same way everywhere."""
    is_uniform = all(np.size(value) == 1 for value in op.settings().values())
    has_table = not isinstance(op, qint.LookupOp) or constant_value(op.table) is not None
    are_bytes = all(dtype_of(value) in BYTES for value in (*op.operands, op.result))
    return isinstance(op, _BY_TABLE) and is_uniform and has_table and are_bytes


def by_table(plan: Plan, op: Op) -> None:
    """The NumPy kernel fills the table, so every target's arithmetic is covered."""
    table = [constant_value(op.table)] if isinstance(op, qint.LookupOp) else []
    operands, shape = op.operands[: len(op.operands) - len(table)], plan.shapes[op.result]
    count = math.prod(shape)
    has_tail = isinstance(op, qint.AddFloatOp) and op.formula == "fbgemm" and count % FBGEMM_VECTOR
    is_small = count < (_LEAST_FOR_PAIR_TABLE if len(operands) > 1 else 256)
    if has_tail or is_small or any(plan.shapes[value] != shape for value in operands):
        raise Unsuitable
    grids = np.indices((256,) * len(operands)).astype(np.uint8)
    codes = (grid.ravel().view(dtype_of(x)) for grid, x in zip(grids, operands, strict=True))
    channels_last = prefers_channels_last(plan, operands, shape)
    job = plan.kernel(write_lookup, len(operands)).bind(
        -(-count // ELEMENTS_PER_TASK),
        count=count,
        table=Reach(np.ascontiguousarray(prepare(op)(*codes, *table)), 256 ** len(operands)),
        **{
            name: Reach(plan.operand(x, channels_last), count)
            for name, x in zip("ab", operands, strict=False)
        },
        y=Reach(plan.result(op.result, channels_last), count),
    )
    plan.actions.append(job)
