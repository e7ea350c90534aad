"""How inexact a layer's arithmetic is allowed to be. docs/correctness.md derives the figures."""

from dataclasses import dataclass

from ..dialects import qint, torch
from ..dialects.onnx import layers
from ..dialects.onnx.constant import ConstantOp
from ..dialects.tensors import dtype_of
from ..numerics import fixed_point
from ..numerics.arrays import float_info, is_float
from .layers import Cone

_FLOAT_SUMS = (
    layers.FloatConvolution,
    layers.MatMulOp,
    layers.GemmOp,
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


def is_fused(cone: Cone) -> bool:
    """Whether the cone does more with integers than quantize and dequantize."""
    kinds = (torch.Fused, qint.FixedPoint, qint.Accumulating)
    return any(isinstance(op, kinds) for op in cone.ops)


def arithmetic_of(cone: Cone) -> Arithmetic:
    """What the kinds of op in a cone promise. Their multipliers are on trial, and have no say."""
    values = {value for op in cone.ops for value in (*op.operands, *op.results)}
    dtypes = {dtype_of(value) for value in values if not isinstance(value.owner, ConstantOp)}
    floats = [float_info(dtype) for dtype in dtypes if is_float(dtype)]
    return Arithmetic(
        roundoff=max([fixed_point.ROUNDOFF, *(float(info.eps) / 2 for info in floats)]),
        underflow=max([0.0, *(float(info.smallest_subnormal) for info in floats)]),
        float_sums=any(isinstance(op, _FLOAT_SUMS) for op in cone.ops),
    )
