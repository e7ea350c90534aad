"""Plain arithmetic and reductions."""

import operator
from collections.abc import Callable

import numpy as np

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.onnx import elementwise as onnx
from ...errors import Error
from ...numerics.arrays import Array, finite_range, is_integer
from ..export.tensors import TensorLike
from .graph import Graph
from .integers import Int
from .registry import emits, known

_OPERATORS: dict[type[Op], tuple[str, Callable[[Int, Int], Int]]] = {
    onnx.AddOp: ("add", operator.add),
    onnx.SubOp: ("sub", operator.sub),
    onnx.MulOp: ("mul", operator.mul),
}


@emits(*_OPERATORS)
def arithmetic(op: Op, graph: Graph, result: Array, a: TensorLike, b: TensorLike) -> TensorLike:
    name, function = _OPERATORS[type(op)]
    if not is_integer(result.dtype):
        return graph.map(name, [a, b], result.dtype)
    return function(Int.of(graph, a), Int.of(graph, b)).stored(result.dtype)


@emits(qint.MulOp)
def mul(op: qint.MulOp, graph: Graph, result: Array, a: TensorLike, b: TensorLike) -> TensorLike:
    product = Int.of(graph, a, op.a_zero_point) * Int.of(graph, b, op.b_zero_point)
    return product.stored(result.dtype)


@emits(onnx.ClipOp)
def clip(
    op: Op, graph: Graph, result: Array, x: TensorLike, *ends: TensorLike | None
) -> TensorLike:
    low, high = (None if end is None else known(end, "a bound").reshape(()) for end in ends)
    if not is_integer(x.dtype):
        lowest, highest = map(np.array, finite_range(x.dtype))
        return graph.clamp(x, lowest if low is None else low, highest if high is None else high)
    if x.dtype.itemsize < 4:
        return graph.clamp(x, low, high)
    whole = Int.of(graph, x) if low is None else Int.of(graph, x).at_least(low)
    return (whole if high is None else whole.at_most(high)).stored(x.dtype)


@emits(onnx.ReluOp)
def relu(op: Op, graph: Graph, result: Array, x: TensorLike) -> TensorLike:
    if not is_integer(x.dtype):
        return graph.clamp(x, np.array(0), None)
    return clip(op, graph, result, x, np.array(0), None)


@emits(onnx.CastOp)
def cast(op: Op, graph: Graph, result: Array, x: TensorLike) -> TensorLike:
    if x.dtype == result.dtype:
        return x
    if not is_integer(x.dtype) or result.dtype == np.bool_:
        raise Error(f"a cast from {x.dtype} to {result.dtype} is not supported")
    if is_integer(result.dtype):
        return Int.of(graph, x).stored(result.dtype)
    return graph.map("cast", [Int.of(graph, x).value], result.dtype)
