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
from ....numerics.targets import Target
from ...rewriting import UNVERIFIED, Builder
from ..fused import output_settings

NOT_DELEGATED = "with these scales LiteRT runs the op on a kernel of its own"


class Unknown(Exception):
    """The back end has no such op, or its arithmetic is not known. The message says which."""


def f32(values: Array | float) -> Array:
    return np.asarray(values, np.float32)


def mark(value: SSAValue, target: Target, reason: str) -> SSAValue:
    if isinstance(op := value.owner, Op):
        op.attributes.setdefault(UNVERIFIED, StringAttr(f"{target.name}: {reason}"))
    return value


def result_grid(op: torch.Fused) -> Quantization:
    if op.y_quant is None:
        raise Unknown("it has no such op with a float result")
    return op.y_quant


def fixed_settings(target: Target, formula: str, multiplier: Array) -> dict[str, Any]:
    whole, shift = fixed_point.split_multiplier(multiplier, target.multiplier_bits)
    twice = formula == "fixed-twice"
    if twice:  # The first rounding is always at bit 31.
        whole, shift = whole << 31 - target.multiplier_bits, shift + 31 - target.multiplier_bits
    if (shift < 2).any():
        raise Error(f"{target.name} refuses a multiplier of {np.abs(multiplier).max():.6g}")
    rounding = "half_away" if twice else target.rounding
    settings = {"multiplier": collapse(whole), "shift": collapse(shift), "rounding": rounding}
    return settings | {"double_rounding": twice}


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
    if not np.isfinite(real).all():
        raise Error(f"{target.name} refuses a multiplier that is not finite")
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
        zero_point_inside=formula == "float32-inside",
        overflows=target.overflow == "lowest" or formula == "float32-inside",
        **settings,
    )
