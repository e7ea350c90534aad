"""The formulas of float32 ops. Each takes the steps of its NumPy kernel, in the same types."""

import math
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx import activations, elementwise, functions, logic, normalization
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.reductions import ReduceMeanOp
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.arrays import Array
from .chains import Formula

_DIRECT: dict[type[Op], str] = {
    elementwise.AddOp: "add",
    elementwise.SubOp: "subtract",
    elementwise.MulOp: "multiply",
    elementwise.DivOp: "divide",
    elementwise.ReluOp: "relu",
    functions.SqrtOp: "sqrt",
    functions.ErfOp: "erf",
    logic.WhereOp: "where",
}
_IN_DOUBLE: dict[type[Op], str] = {functions.TanhOp: "tanh", activations.SigmoidOp: "sigmoid"}
_CAST_FROM = ("int8", "uint8", "int32", "int64", "float32")


def _single(number: float) -> Array:
    return np.array(number, np.float32)


def _double(number: float) -> Array:
    return np.array(number, np.float64)


def float_formula(op: Op) -> Formula | None:
    x = op.operands[0]
    if isinstance(op, elementwise.CastOp):
        return ("float", x) if dtype_of(x).name in _CAST_FROM else None
    if isinstance(op, elementwise.PowOp):
        return _power(x, constant_value(op.operands[1]))
    if name := _DIRECT.get(type(op)):
        return (name, *op.operands)
    if name := _IN_DOUBLE.get(type(op)):
        return (name, ("double", x))
    if isinstance(op, elementwise.NegOp):
        return ("multiply", x, _single(-1))
    if isinstance(op, functions.ReciprocalOp):
        return ("divide", _single(1), x)
    if isinstance(op, activations.GeluOp):
        return _gelu(("double", x), op.approximate)
    return _along_rows(op, x) if dtype_of(x) == np.float32 else None


def _power(x: SSAValue, exponent: Array | None) -> Formula | None:
    if exponent is None or exponent.ndim or exponent not in (2, 3):
        return None
    return (
        ("square", x) if exponent == 2 else ("multiply", ("square", ("double", x)), ("double", x))
    )


def _gelu(x: Formula, approximate: str) -> Formula:
    if approximate != "tanh":
        tail = ("erfc", ("multiply", x, _double(-math.sqrt(0.5))))
        return ("multiply", ("multiply", x, _double(0.5)), tail)
    bend = ("add", _double(1), ("multiply", ("multiply", _double(0.044715), x), x))
    line = ("multiply", _double(math.sqrt(8 / math.pi)), x)
    return ("multiply", x, ("sigmoid", ("multiply", line, bend)))


def _along_rows(op: Op, x: SSAValue) -> Formula | None:
    last = ([-1], [rank_of(x) - 1])
    if isinstance(op, ReduceMeanOp):
        axes = constant_value(op.inputs[1])
        return ("mean", x) if op.keepdims and axes is not None and axes.tolist() in last else None
    if isinstance(op, normalization.SoftmaxOp) and [op.axis] in last:
        powers = ("exp", ("subtract", ("double", x), ("double", ("peak", x))))
        return ("multiply", powers, ("divide", _double(1), ("sum", powers)))
    is_norm = isinstance(op, normalization.LayerNormalizationOp | normalization.RMSNormalizationOp)
    if not is_norm or [op.axis] not in last:
        return None
    if any(dtype_of(operand) != np.float32 for operand in op.operands):
        return None
    centred: Any = ("double", x)
    if isinstance(op, normalization.LayerNormalizationOp):
        centred = ("subtract", centred, ("mean", x))
    root = ("sqrt", ("add", ("mean", ("square", centred)), _double(op.epsilon)))
    y = ("multiply", ("multiply", centred, ("divide", _double(1), root)), ("double", op.scale))
    return ("add", y, ("double", op.operands[2])) if len(op.operands) > 2 else y
