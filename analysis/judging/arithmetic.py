"""How inexact a layer's arithmetic is allowed to be. docs/correctness.md derives the figures."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.onnx import layers
from ...dialects.onnx.constant import ConstantOp
from ...dialects.onnx.resize import ResizeOp
from ...dialects.tensors import FLOATS, dtype_of
from ...numerics import fixed_point
from ...numerics.arrays import Array, bit_width, float_info, is_integer
from ...numerics.targets import Target
from ..layers.split import Slice

_FLOAT32 = 2.0**-24
_FLOAT_SUMS = (
    layers.FloatConvolution,
    layers.MatMulOp,
    layers.GemmOp,
    ResizeOp,
    layers.AveragePoolOp,
    layers.GlobalAveragePoolOp,
)


@dataclass(frozen=True)
class Arithmetic:
    roundoff: float
    """The relative error of one operation."""
    underflow: float = 0.0
    """The absolute error of one operation."""
    float_sums: bool = False
    """Whether every term of a sum is rounded, or only the sum."""
    slack: float = fixed_point.ABSOLUTE_ERROR
    """A further error, in steps of the result."""
    ties_to_even: bool = True

    def roundings_in_sum(self, terms: int) -> int:
        return terms if self.float_sums else 0


class PeerArithmetic(Arithmetic):
    def roundings_in_sum(self, terms: int) -> int:
        """A long sum's roundings do not all lean one way. See Hoeffding's inequality."""
        return min(terms, math.ceil(8 * math.sqrt(terms)))


def is_fused(piece: Slice) -> bool:
    """Whether the slice does more with integers than quantize, dequantize and look up."""
    kinds = (torch.Fused, qint.Accumulating, qint.Rounded)
    return any(isinstance(op, kinds) and not isinstance(op, qint.QuantizeOp) for op in piece.ops)


def arithmetic_of(piece: Slice, target: Target, unlowered: Slice) -> Arithmetic:
    """What the target and the kinds of op promise. `unlowered` is the last `torch` form."""
    values = {value for op in piece.ops for value in (*op.operands, *op.results)}
    dtypes = {dtype_of(value) for value in values if not isinstance(value.owner, ConstantOp)}
    if any(isinstance(op, qint.LookupOp) for op in piece.ops):
        dtypes.add(np.dtype(np.float32))
    floats = [float_info(dtype) for dtype in dtypes if FLOATS.accepts(dtype)]
    own = Arithmetic(
        roundoff=max([fixed_point.ROUNDOFF, *(float(info.eps) / 2 for info in floats)]),
        underflow=max([0.0, *(float(info.smallest_subnormal) for info in floats)]),
        float_sums=any(isinstance(op, _FLOAT_SUMS) for op in piece.ops),
    )
    if replace(target, name="") == Target(name=""):
        return own
    slack = sum(_slack(op, target) for op in piece.ops)
    slack += 0 if target.conv in ("exact", "float32-bias") else _bias_slack(unlowered)
    roundoff = max(own.roundoff, _FLOAT32, 2.0**-target.multiplier_bits)
    return replace(own, roundoff=roundoff, slack=own.slack + slack, ties_to_even=False)


def peer_arithmetic(source: Slice, fused: Slice) -> Arithmetic:
    """What any sound stack keeps to, in float32 or fixed point. `fused` is the `torch` form."""
    own = arithmetic_of(source, Target(name=""), fused)
    slack = own.slack + _bias_slack(fused)
    for op in fused.ops:
        if isinstance(op, torch.QuantizeOp | torch.Fused) and dtype_of(op.result).itemsize <= 2:
            slack += _float_slack(op) if is_integer(dtype_of(op.result)) else 0
    flushed = float(np.finfo(np.float32).smallest_normal)
    return PeerArithmetic(
        max(own.roundoff, _FLOAT32), max(own.underflow, flushed), True, slack, ties_to_even=False
    )


def _float_slack(op: Op) -> float:
    """Raw codes may be scaled in float32, before their zero points cancel."""
    gain = 0.0
    if isinstance(op, torch.Binary) and op.y_quant and op.a_quant and op.b_quant:
        gain = (_largest(op.a_quant.scale) + _largest(op.b_quant.scale)) * isinstance(
            op, torch.AddOp
        )
    elif isinstance(op, torch.Unary):
        gain = _largest(op.x_quant.scale)
    if isinstance(op, torch.Fused) and op.y_quant:
        gain *= _largest(1 / op.y_quant.real_scale)
    return (2 + 8 * gain) * _FLOAT32 * 2.0 ** bit_width(dtype_of(op.result))


def _largest(values: Array) -> float:
    return float(np.abs(values.astype(np.float64)).max(initial=0))


def _slack(op: Op, target: Target) -> float:
    """The error, in steps, that a back end's formula makes beside its relative one."""
    if not isinstance(op, qint.Rounded) or dtype_of(op.result).itemsize > 2:
        return 0
    codes = 2.0 ** bit_width(dtype_of(op.result))
    slack = 2 * _FLOAT32 * codes  # The zero point may be added in float32.
    if isinstance(op, qint.AddFloatOp):  # Raw codes are scaled before their zero points cancel.
        return slack + 8 * _FLOAT32 * codes * _largest((op.a_scale + op.b_scale) / op.scale)
    if isinstance(op, qint.AveragePoolFloatOp):  # The window may be summed in float32.
        return slack * (math.prod(op.kernel_shape) + 4) * max(_largest(op.x_scale / op.scale), 1)
    if isinstance(op, qint.AddOp) and target.add != "exact":  # Each multiplier is off by a half.
        return slack + codes * _largest(0.5**op.shift)
    if isinstance(op, qint.RescaleOp):
        if isinstance(op.x.owner, qint.AddOp) and dtype_of(op.x) == np.int32:
            # Both terms were rounded to the sum's grid.
            slack += 2 * _largest(op.multiplier * 0.5**op.shift)
        if op.double_rounding:  # The first rounding, seen through the rest of the shift.
            slack += _largest(np.where(op.shift > 31, 0.5 ** (op.shift - 30.0), 0))
    return slack


def _bias_slack(piece: Slice) -> float:
    """A back end with an int32 bias must round a float one. A quantized one has no such excuse."""
    for op in piece.ops:
        if isinstance(op, torch.Weighted) and op.bias and not op.bias_quant and op.y_quant:
            grid = _largest(op.x_quant.scale) * _largest(op.w_quant.scale)
            return grid * abs(getattr(op, "alpha", 1)) * _largest(1 / op.y_quant.real_scale) / 2
    return 0
