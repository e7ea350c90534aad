"""Elementary functions and activations."""

import math
from collections.abc import Callable

import numpy as np

from ...dialects.base import Op
from ...dialects.onnx import activations
from ...dialects.onnx import functions as ops
from ...numerics.arrays import Array, widened
from ...numerics.special import erf, erfc, sigmoid, softplus
from ..registry import kernel
from .tables import double, in_double, register

_FUNCTIONS: dict[type[Op], Callable[[Array], Array]] = {
    ops.FloorOp: np.floor,
    ops.CeilOp: np.ceil,
    ops.RoundOp: np.rint,
    ops.ReciprocalOp: np.reciprocal,
    ops.SqrtOp: np.sqrt,
    ops.ExpOp: np.exp,
    ops.Expm1Op: np.expm1,
    ops.LogOp: np.log,
    ops.Log1pOp: np.log1p,
    ops.SinOp: np.sin,
    ops.CosOp: np.cos,
    ops.TanOp: np.tan,
    ops.AsinOp: np.arcsin,
    ops.AcosOp: np.arccos,
    ops.AtanOp: np.arctan,
    ops.SinhOp: np.sinh,
    ops.CoshOp: np.cosh,
    ops.TanhOp: np.tanh,
    ops.AsinhOp: np.arcsinh,
    ops.AcoshOp: np.arccosh,
    ops.AtanhOp: np.arctanh,
    ops.ErfOp: erf,
    activations.SigmoidOp: sigmoid,
    activations.HardSwishOp: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    activations.SoftplusOp: softplus,
    activations.SoftsignOp: lambda x: x / (1 + np.abs(x)),
    activations.MishOp: lambda x: x * np.tanh(softplus(x)),
}
register({kind: in_double(function) for kind, function in _FUNCTIONS.items()})


@kernel(activations.HardSigmoidOp)
def hard_sigmoid(op: activations.HardSigmoidOp, x: Array) -> Array:
    return np.clip(op.alpha * double(x) + op.beta, 0, 1)


@kernel(activations.SwishOp)
def swish(op: activations.SwishOp, x: Array) -> Array:
    x = double(x)
    return x * sigmoid(op.alpha * x)


@kernel(activations.GeluOp)
def gelu(op: activations.GeluOp, x: Array) -> Array:
    x = double(x)
    if op.approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel.
        return x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    return x / 2 * erfc(x * -math.sqrt(0.5))


@kernel(activations.LeakyReluOp)
def leaky_relu(op: activations.LeakyReluOp, x: Array) -> Array:
    return np.where(x < 0, op.alpha * widened(x), x)


@kernel(activations.PReluOp)
def parametric_relu(op: activations.PReluOp, x: Array, slope: Array) -> Array:
    return np.where(x < 0, slope * x, x)


@kernel(activations.ThresholdedReluOp)
def thresholded_relu(op: activations.ThresholdedReluOp, x: Array) -> Array:
    return np.where(widened(x) > op.alpha, widened(x), 0)


@kernel(activations.EluOp)
def elu(op: activations.EluOp | activations.SeluOp, x: Array) -> Array:
    x = double(x)
    return np.where(x < 0, op.alpha * np.expm1(x), x)


@kernel(activations.SeluOp)
def selu(op: activations.SeluOp, x: Array) -> Array:
    return op.gamma * elu(op, x)


@kernel(activations.CeluOp)
def celu(op: activations.CeluOp, x: Array) -> Array:
    x = double(x)
    return np.where(x < 0, op.alpha * np.expm1(x / op.alpha), x)


@kernel(activations.ShrinkOp)
def shrink(op: activations.ShrinkOp, x: Array) -> Array:
    x = widened(x)
    return np.select([x < -op.lambd, x > op.lambd], [x + op.bias, x - op.bias])
