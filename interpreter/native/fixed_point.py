"""The formulas of fixed-point rescales, adds and multiplications of integers of any width."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, integer_range, largest_magnitude
from . import tables
from .chains import Chain, Formula
from .plan import Plan, Unsuitable

_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "int64")
_LEAST_ELEMENTS = 256
"""Fewer are not worth compiling a kernel."""


def is_fixed_point(op: Op) -> bool:
    return isinstance(op, qint.RescaleOp | qint.AddOp | qint.MulOp) and all(
        dtype_of(value).name in _TYPES for value in (*op.operands, op.result)
    )


def _long(values: Any) -> Array:
    if largest_magnitude(np.asarray(values)) >= 2**63 and np.asarray(values).dtype != np.int64:
        raise Unsuitable
    return np.asarray(values, np.int64)


def _largest(x: SSAValue, zero_point: Array) -> int:
    return max(map(abs, integer_range(dtype_of(x)))) + largest_magnitude(zero_point)


def _centred(x: Any, zero_point: Array, cast: str) -> Formula:
    return ("subtract", (cast, x), (cast, _long(zero_point)))


def _cast_for(op: qint.FixedPoint, largest: int) -> str:
    """To 64 bits, or to 128 if a total of this magnitude could not be rounded in those."""
    largest += 2 ** largest_magnitude(op.shift) + largest_magnitude(op.zero_point)
    if largest >= 2**127:
        raise Unsuitable
    return "int64" if largest < 2**63 else "int128"


def rounded(op: qint.Rounded, total: Formula, shift: Array, cast: str) -> Formula:
    """Shifted right, with the zero point added, and saturated."""
    low, high = integer_range(dtype_of(op.result))
    ends = low if op.min is None else op.min, high if op.max is None else op.max
    places, zero_point, *bounds = ((cast, _long(v)) for v in (shift, op.zero_point, *ends))
    return ("clamp", ("add", (op.rounding, total, places), zero_point), *bounds)


def _rescale(op: qint.RescaleOp) -> Formula:
    largest = 2**31 if op.double_rounding else _largest(op.x, op.x_zero_point)
    cast = _cast_for(
        op, largest * largest_magnitude(op.multiplier) + largest_magnitude(op.offset) + 2**30
    )
    x, shift = _centred(op.x, op.x_zero_point, cast), _long(op.shift)
    if op.double_rounding:
        x = (cast, ("int32", ("multiply", x, (cast, _long(1 << np.maximum(31 - shift, 0))))))
    total: Formula = (
        "add",
        ("multiply", x, (cast, _long(op.multiplier))),
        (cast, _long(op.offset)),
    )
    if op.double_rounding:
        total, shift = ("half_up", total, (cast, _long(31))), np.maximum(shift - 31, 0)
    return rounded(op, total, shift, cast)


def _add(op: qint.AddOp) -> Formula:
    terms = (op.a, op.a_zero_point, op.a_multiplier), (op.b, op.b_zero_point, op.b_multiplier)
    cast = _cast_for(op, sum(_largest(x, z) * largest_magnitude(m) for x, z, m in terms))
    products = (("multiply", _centred(x, z, cast), (cast, _long(m))) for x, z, m in terms)
    return rounded(op, ("add", *products), op.shift, cast)


def formula(op: Op) -> Formula | None:
    with suppress(Unsuitable):
        return _formula(op)


def _formula(op: Op) -> Formula:
    if isinstance(op, qint.RescaleOp | qint.AddOp):
        return _rescale(op) if isinstance(op, qint.RescaleOp) else _add(op)
    assert isinstance(op, qint.MulOp)
    factors = (op.a, op.a_zero_point), (op.b, op.b_zero_point)
    # Zero points beyond the codes' own types would wrap in NumPy's narrower differences.
    if any((z.astype(dtype_of(x)) != z).any() for x, z in factors):
        raise Unsuitable
    product = ("multiply", *(_centred(x, z, "int64") for x, z in factors))
    return ("int32", product) if dtype_of(op.result) == np.int32 else product


def codes_of(op: Op) -> list[SSAValue]:
    """The bytes that the op reads and writes. Chains end there, so that a table can stand in."""
    values = (*op.operands, op.result) if is_fixed_point(op) else ()
    return [value for value in values if dtype_of(value).itemsize == 1]


def plan_chain(plan: Plan, ops: Sequence[Op], chain: Chain) -> None:
    if math.prod(plan.shapes[ops[-1].result]) < _LEAST_ELEMENTS:
        raise Unsuitable
    with suppress(Unsuitable):
        return tables.by_table(plan, ops)
    chain.plan(plan)
