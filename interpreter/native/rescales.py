"""What a product kernel does to a vector of accumulators before it stores them.

Each rescale has one parameter of each kind for every output channel. The formulas are those of
`qint.rescale` and `qint.rescale_float`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ...dialects import qint
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, integer_range, largest_magnitude
from ...numerics.rounding import DIRECTED
from .ir import Value

Load: TypeAlias = Callable[[str, DTypeLike], Value]
RescaleEmitter: TypeAlias = Callable[[Value], Value]
"""From int32 sums to bytes."""
_ROUNDER = 1.5 * 2**23
"""Adding it to a float32 leaves the nearest integer in the low bits."""


def shift_right(total: Value, shift: Value, rounding: str) -> Value:
    if rounding == "floor":
        return total >> shift
    if rounding == "truncate":
        sign = total >> 63
        return (total + (sign - (sign << shift))) >> shift
    rounds = shift.at_most(1)
    half = rounds << shift - rounds
    if rounding == "half_even":
        return (total + (half - rounds) + (total >> shift & rounds)) >> shift
    return (
        total + half - (total >> 63 & rounds) if rounding == "half_away" else total + half
    ) >> shift


@dataclass(frozen=True)
class Fixed:
    """64-bit lanes are slow, so float32 decides each vector that has no value near a tie."""

    rounding: str
    twice: bool

    def prepare(self, load: Load) -> RescaleEmitter:
        factor, addend, clear = (load(name, np.float32) for name in ("factor", "addend", "clear"))
        low, high = (load(name, np.int32).to(np.float32) for name in ("low", "high"))
        rounder = load("zero_point", np.int32).to(np.float32) + _ROUNDER

        def rescale(sums: Value) -> Value:
            steps = sums.to(np.float32).call("fmuladd", factor, addend).at_least(low).at_most(high)
            shifted = steps + rounder
            codes = sums.code.variable(shifted.view(np.int32).to(np.uint8))
            is_close = (steps - (shifted - rounder)).call("fabs") >= clear
            with sums.code.when(is_close.any(), likely=False):
                codes.set(self._exact(load, sums).to(np.uint8))
            return codes.value

        return rescale

    def _exact(self, load: Load, sums: Value) -> Value:
        multiplier, shift, low, high = (
            load(name, np.int32).to(np.int64) for name in ("multiplier", "shift", "low", "high")
        )
        if self.twice:
            sums = sums << load("left", np.int32)
        total = sums.to(np.int64) * multiplier + load("offset", np.int64)
        if self.twice:
            total = (total + 2**30) >> 31
        steps = shift_right(total, shift, self.rounding)
        return steps.at_least(low).at_most(high).to(np.int32) + load("zero_point", np.int32)


def _estimate(op: qint.RescaleOp, reach: Array) -> dict[str, Array]:
    """The rescale in float32, and how far from an integer its result surely rounds to that.

    Five roundings move a result of at most `reach` steps by under `2^-22 (reach + |addend|)`.
    """
    shift = op.shift.astype(np.float64)
    factor, addend = (np.float64(v) / 2**shift for v in (op.multiplier, op.offset))
    error = 2.0**-21 * (reach + np.abs(addend))
    if op.double_rounding:
        error = error + 2 ** (30 - shift)
    # The estimate is rounded to the nearest integer, so it decides nothing for a floor.
    clear = 0 if op.rounding in DIRECTED else 0.5 - error
    estimate = {"factor": factor, "addend": addend, "clear": clear}
    return {name: np.asarray(values, np.float32) for name, values in estimate.items()}


@dataclass(frozen=True)
class Float:
    overflows: bool

    def prepare(self, load: Load) -> RescaleEmitter:
        multiplier, offset = load("multiplier", np.float32), load("offset", np.float32)
        low, high = (load(name, np.int32).to(np.float32) for name in ("low", "high"))
        zero_point = load("zero_point", np.int32)

        def rescale(sums: Value) -> Value:
            steps = (sums.to(np.float32) + offset) * multiplier
            if self.overflows:
                steps = steps.where(steps < 2.0**31, low)
            steps = steps.at_least(low).at_most(high).call("roundeven")
            return (steps.to(np.int32) + zero_point).to(np.uint8)

        return rescale


def describe(
    op: qint.RescaleOp | qint.RescaleFloatOp,
) -> tuple[Fixed | Float, dict[str, Array]] | None:
    """The variant and its parameters, unless the op needs more than 64 bits or float32."""
    dtype = dtype_of(op.result)
    if dtype.name not in ("int8", "uint8") or op.x_zero_point.any():
        return None
    zero_point, (smallest, largest) = op.zero_point.astype(np.int32), integer_range(dtype)
    parameters = {
        "zero_point": zero_point,
        "low": (smallest if op.min is None else op.min.astype(np.int32)) - zero_point,
        "high": (largest if op.max is None else op.max.astype(np.int32)) - zero_point,
    }
    if isinstance(op, qint.RescaleFloatOp):
        offset = np.zeros((), np.float32) if op.offset is None else op.offset
        is_plain = op.rounding == "half_even" and not op.zero_point_inside
        if not (is_plain and op.multiplier.dtype == offset.dtype == np.float32):
            return None
        return Float(op.overflows), parameters | {"multiplier": op.multiplier, "offset": offset}
    limits = (op.multiplier, 2**31), (op.offset, 2**61), (op.shift, 63)
    if any(largest_magnitude(values) >= limit for values, limit in limits):
        return None
    shift = op.shift.astype(np.int32)
    reach = np.maximum(*(np.abs(parameters[end]) for end in ("low", "high"))) + 1.0
    parameters |= _estimate(op, reach + np.abs(zero_point))
    return Fixed(op.rounding, op.double_rounding), parameters | {
        "multiplier": op.multiplier.astype(np.int32),
        "offset": op.offset.astype(np.int64),
        "left": np.maximum(31 - shift, 0),
        "shift": np.maximum(shift - 31, 0) if op.double_rounding else shift,
    }
