"""What the back ends' formulas share: their disclaimers, and the rescale."""

from typing import Any

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from ....dialects import qint, torch
from ....dialects.base import Op
from ....errors import Error
from ....numerics import fixed_point
from ....numerics.arrays import Array, collapse
from ....numerics.quantization import Quantization
from ....numerics.rounding import round_float
from ....numerics.targets import Target
from ...rewriting import UNVERIFIED, Builder
from ..exact.fused import output_settings

NOT_DELEGATED = "with these scales LiteRT runs the op on a kernel of its own"


class Unknown(Exception):
    """The back end has no such op, or its arithmetic is not known. The message says which."""


def f32(values: Array | float) -> Array:
    return np.asarray(values, np.float32)


def mark(value: SSAValue, target: Target, reason: str) -> SSAValue:
    if isinstance(op := value.owner, Op):
        op.attributes[UNVERIFIED] = StringAttr(f"{target.name}: {reason}")
    return value


def result_grid(op: torch.Fused) -> Quantization:
    if op.y_quant is None:
        raise Unknown("it has no such op with a float result")
    return op.y_quant


def fixed_multipliers(
    target: Target, real: Array, bits: int, max_shift: int | None
) -> tuple[Array, Array]:
    """`(whole, shift)` of at most `bits` bits, or the nearest powers of two."""
    if target.multipliers == "power-of-two":
        bits = 1
    whole, shift = fixed_point.split_multiplier(real, bits)
    if max_shift is not None and (shift > max_shift).any():
        shorter = round_float(np.asarray(np.ldexp(real, max_shift)), "half_away")
        if (lost := (shift > max_shift) & (shorter == 0) & (whole != 0)).any():
            raise Error(
                f"{target.name} refuses a multiplier of {np.abs(real[lost]).min():.6g}, "
                f"which is 0 with max_shift = {target.max_shift}"
            )
        whole, shift = np.where(shift > max_shift, shorter, whole), np.minimum(shift, max_shift)
    return np.asarray(whole, np.int32), np.asarray(shift, np.int32)


def fixed_settings(
    target: Target, formula: str, multiplier: Array, spare_shift: int = 0
) -> dict[str, Any]:
    """The caller takes `spare_shift` off the shift, so that much may exceed its limit."""
    twice, bits = formula == "fixed-twice", target.multiplier_bits
    is_shift = target.multipliers == "power-of-two"
    padding = 31 - (1 if is_shift else bits) if twice else 0  # The first rounding is at bit 31.
    limit = None if target.max_shift is None else target.max_shift + spare_shift - padding
    whole, shift = fixed_multipliers(target, multiplier, bits, limit)
    whole, shift = whole << padding, shift + padding
    if is_shift and not twice:  # The multiplier is all that can shift left.
        is_too_large = (shift <= -bits).any()
        whole, shift = whole << np.clip(-shift, 0, bits - 1), np.maximum(shift, 0)
    else:
        is_too_large = (shift < (2 if limit is None else min(2, max(limit, 0)))).any()
    if is_too_large:
        raise Error(f"{target.name} refuses a multiplier of {np.abs(multiplier).max():.6g}")
    rounding = "half_away" if twice else target.rounding
    settings = {"multiplier": collapse(whole), "shift": collapse(shift), "rounding": rounding}
    return settings | {"double_rounding": twice}


def wraps_shift(target: Target, formula: str) -> bool:
    """C++ leaves a long shift open, and an x86 reads five bits of its count."""
    is_usual = formula == "fixed-twice" and not target.has_own_widths
    return is_usual and target.mul_shift == "modulo-32"


def rescale(
    target: Target,
    formula: str,
    op: torch.Fused,
    builder: Builder,
    x: SSAValue,
    scales: tuple[Array, Array],
    **settings: Any,
) -> SSAValue:
    """The codes of `x * scales[0] * scales[1]`."""
    quant = result_grid(op)
    settings |= output_settings(quant, op.min, op.max)
    first, second, out = f32(scales[0]), f32(scales[1]), f32(quant.scale)
    real = first.astype(np.float64) * second / out
    if formula == "fixed-float32":
        real = (first * second / out).astype(np.float64)
    if not np.isfinite(real).all():
        raise Error(f"{target.name} refuses a multiplier that is not finite")
    if isinstance(op, torch.MulOp) and wraps_shift(target, formula):
        whole, shift = fixed_point.split_multiplier(np.asarray(real), 31)
        settings |= {"multiplier": whole, "shift": np.where(shift < 0, shift % 32, shift)}
        settings |= {"rounding": "half_away", "double_rounding": True}
        return builder.emit(qint.RescaleOp, [x], op.result.type, **settings)
    if formula.startswith("fixed"):
        settings |= fixed_settings(target, formula, np.asarray(real))
        return builder.emit(qint.RescaleOp, [x], op.result.type, **settings)
    multiplier = {"float64": real, "float32-reciprocal": first * second * (1 / out)}
    return builder.emit(
        qint.RescaleFloatOp,
        [x],
        op.result.type,
        multiplier=collapse(np.asarray(multiplier.get(formula, first * second / out))),
        rounding="half_away" if formula == "float64" else "half_even",
        zero_point_inside=formula in ("float32-inside", "float32-fma"),
        fused=formula == "float32-fma",
        overflows=target.overflow == "lowest" or formula == "float32-inside",
        **settings,
    )
