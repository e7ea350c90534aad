"""What a product kernel does to a row of accumulators before it stores them.

Each rescale has one parameter of each kind for every output channel. The formulas are those of
`qint.rescale` and `qint.rescale_float`. They give unsigned codes: int8 ones count as 128 higher.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ...dialects import qint
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array, integer_range, largest_magnitude
from ...numerics.rounding import DIRECTED
from .ir import Value
from .vectors import truncated

Load: TypeAlias = Callable[[str, DTypeLike], Value]
"""Gives a parameter for one vector's channels."""
Narrow: TypeAlias = Callable[[list[Value]], Value]
"""Saturates a row's vectors to bytes, in the order of their channels."""
_FRACTION_BITS = 16


@dataclass(frozen=True)
class Emitters:
    """From the vectors of a row's sums to what is stored."""

    quick: Callable[[list[Value]], tuple[Value, Value | None]]
    """Also gives whether its result is in doubt."""
    exact: Callable[[list[Value]], Value] | None = None


def shift_right(total: Value, shift: Value, rounding: str) -> Value:
    if rounding == "floor":
        return total >> shift
    if rounding == "truncate":
        sign = total >> total.type.bits - 1
        return (total + (sign - (sign << shift))) >> shift
    rounds = shift.at_most(1)
    half = rounds << shift - rounds
    if rounding == "half_even":
        return (total + (half - rounds) + (total >> shift & rounds)) >> shift
    return (
        total + half - (total >> total.type.bits - 1 & rounds)
        if rounding == "half_away"
        else total + half
    ) >> shift


@dataclass(frozen=True)
class Fixed:
    """64-bit lanes are slow, so float32 decides each row that has no value near a tie."""

    rounding: str
    twice: bool

    def prepare(self, loads: list[Load], narrow: Narrow) -> Emitters:
        low, high = (
            narrow([load(end, np.int32) + load("zero_point", np.int32) for load in loads])
            for end in ("low", "high")
        )
        doubt = reduce(Value.at_least, (load("doubt", np.int32) for load in loads))

        def quick(row: list[Value]) -> tuple[Value, Value]:
            estimates = [*map(self._estimate, loads, row)]
            least = reduce(Value.at_most, (estimate.view(np.uint16) for estimate in estimates))
            codes = narrow([estimate >> _FRACTION_BITS for estimate in estimates])
            is_close = least.view(np.int32) & 2**_FRACTION_BITS - 1 < doubt
            return codes.at_least(low).at_most(high), is_close.any()

        return Emitters(quick, lambda row: narrow([*map(self._exact, loads, row)]))

    def _estimate(self, load: Load, sums: Value) -> Value:
        addend = load("addend", np.float32)
        if self.twice and self.rounding == "half_away":
            addend = load("negative_addend", np.float32).where(sums < 0, addend)
        return truncated(sums.to(np.float32).call("fmuladd", load("factor", np.float32), addend))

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


def _estimate(op: qint.RescaleOp, zero_point: Array) -> dict[str, Array]:
    """`factor * sum + addend` lies above the code plus a half, by less than `doubt`.

    All are in units of the fraction's last bit. So unless the estimate's fraction is below
    `doubt`, its whole part is the code. Each of the estimate's four roundings to float32 moves it
    by at most `2^-24 (260 + |addend|)` codes, or else it saturates all the same.
    """
    shift, unit = op.shift.astype(np.float64), 2.0**_FRACTION_BITS
    factor, addend = (np.float64(v) / 2**shift for v in (op.multiplier, op.offset))
    addend = addend + zero_point + 0.5
    error, nudge = 2.0**-22 * (262 + np.abs(addend)), np.zeros(())
    if op.double_rounding:
        # Rounding twice moves each tie by half a unit of the first rounding, as ties go.
        moved = np.where(shift > 31, 2 ** (30 - shift), 0)
        follows_sum = op.rounding == "half_away" and not op.offset.any() and (factor >= 0).all()
        if follows_sum or op.rounding == "half_up":
            nudge = moved
        else:
            error = error + moved
        error = np.where(shift < 31, 1, error)  # The left shift may wrap.
    error = np.ceil(unit * np.minimum(1 if op.rounding in DIRECTED else error, 1))
    estimate = {
        "factor": factor * unit,
        "addend": (addend + nudge) * unit + error,
        "negative_addend": (addend - nudge) * unit + error,
    }
    floats = {name: np.asarray(values, np.float32) for name, values in estimate.items()}
    return floats | {"doubt": np.asarray(2 * error, np.int32)}


@dataclass(frozen=True)
class Float:
    overflows: bool

    def prepare(self, loads: list[Load], narrow: Narrow) -> Emitters:
        return Emitters(lambda row: (narrow([*map(self._codes, loads, row)]), None))

    def _codes(self, load: Load, sums: Value) -> Value:
        low, high = (load(name, np.float32) for name in ("low", "high"))
        steps = (sums.to(np.float32) + load("offset", np.float32)) * load("multiplier", np.float32)
        if self.overflows:
            steps = steps.where(steps < 2.0**31, low)
        steps = steps.at_least(low).at_most(high).call("roundeven")
        return steps.to(np.int32) + load("zero_point", np.int32)


def describe(
    op: qint.RescaleOp | qint.RescaleFloatOp,
) -> tuple[Fixed | Float, dict[str, Array]] | None:
    """The variant and its parameters, unless the op needs more than 64 bits or float32."""
    dtype = dtype_of(op.result)
    if dtype.name not in ("int8", "uint8") or op.x_zero_point.any():
        return None
    zero_point, (smallest, largest) = op.zero_point.astype(np.int32), integer_range(dtype)
    parameters = {
        "zero_point": zero_point - smallest,
        "low": (smallest if op.min is None else op.min.astype(np.int32)) - zero_point,
        "high": (largest if op.max is None else op.max.astype(np.int32)) - zero_point,
    }
    if isinstance(op, qint.RescaleFloatOp):
        offset = np.zeros((), np.float32) if op.offset is None else op.offset
        is_plain = op.rounding == "half_even" and not op.zero_point_inside
        if not (is_plain and op.multiplier.dtype == offset.dtype == np.float32):
            return None
        parameters |= {end: parameters[end].astype(np.float32) for end in ("low", "high")}
        return Float(op.overflows), parameters | {"multiplier": op.multiplier, "offset": offset}
    limits = (op.multiplier, 2**31), (op.offset, 2**61), (op.shift, 63)
    if any(largest_magnitude(values) >= limit for values, limit in limits):
        return None
    shift = op.shift.astype(np.int32)
    parameters |= _estimate(op, parameters["zero_point"])
    return Fixed(op.rounding, op.double_rounding), parameters | {
        "multiplier": op.multiplier.astype(np.int32),
        "offset": op.offset.astype(np.int64),
        "left": np.maximum(31 - shift, 0),
        "shift": np.maximum(shift - 31, 0) if op.double_rounding else shift,
    }
