"""Following each element of a layer's result back to the inputs, on both sides of the lowering."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...analysis.judging.rules import arrays_of
from ...analysis.layers.split import Slice, Values
from ...dialects import qint, tflite, torch
from ...dialects.base import Op
from ...dialects.grids import Grid
from ...dialects.interfaces import ByElement, Dequantizes
from ...dialects.onnx import indexing, microsoft, movement, quantized
from ...dialects.onnx.moves import MAX_POOLS, data_of, is_move
from ...dialects.tensors import dtype_of, shape_of
from ...interpreter import routine
from ...interpreter.kernels.qint_float import FBGEMM_VECTOR, fbgemm_row
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, DType, all_codes, is_integer
from ...numerics.quantization import Quantization
from .formulas import (
    Apply,
    Case,
    Constant,
    FloatAdd,
    Free,
    Node,
    Spread,
    Table,
    Unprovable,
    evaluate,
    nodes_of,
)

_MOST_CASES = 1024


class Inputs:
    """A layer's inputs, and a number for each of their elements."""

    def __init__(self, values: Values) -> None:
        self.values, self.starts = values, dict[SSAValue, int]()
        self._count = 0
        for value, array in values.items():
            self.starts[value] = self.reserve(array.size)
        self._pools: dict[object, tuple[int, Array]] = {}

    def reserve(self, count: int) -> int:
        self._count += count
        return self._count - count

    def pooled(self, op: Op, ids: Array) -> Array:
        """New numbers for the maxima of these elements. The same pool gets the same ones."""
        key = (type(op), repr(sorted(op.settings().items())), ids.shape, ids.tobytes())
        if key not in self._pools:
            members = prepare(op)(ids)
            self._pools[key] = self.reserve(members.size), members
        start, members = self._pools[key]
        return start + np.arange(members.size).reshape(members.shape)

    def holding(self, ids: Array, codes: Array, fills: bool = False) -> Values:
        """The inputs with these codes. With `fills`, an input holds its first one everywhere."""
        for start, members in reversed(self._pools.values()):
            is_pooled = (ids >= start) & (ids < start + members.size)
            ids = np.where(is_pooled, members.flat[(ids - start) * is_pooled], ids)
        values = dict(self.values)
        for value, start in self.starts.items():
            if (is_here := (ids >= start) & (ids < start + values[value].size)).any():
                values[value] = array = values[value].copy()
                if fills:
                    array.fill(codes[is_here][0])
                array.flat[ids[is_here] - start] = codes[is_here]
        return values


class Split(Exception):
    """The elements have different formulas."""

    def __init__(self, labels: Array) -> None:
        self.labels = labels


def _uniform(labels: Array) -> Any:
    if (labels != labels[0]).any():
        raise Split(labels)
    return labels[0]


def in_groups(count: int, trace: Callable[[Array], Any]) -> Iterator[tuple[Array, Any]]:
    """`trace` of each set of elements for which it does not ask for a `Split`."""
    pending = [np.arange(count)] if count else []
    for elements in pending:
        try:
            yield elements, trace(elements)
        except Split as split:
            labels = np.unique(split.labels)
            if len(pending) + len(labels) > _MOST_CASES:
                raise Unprovable(f"it joins more than {_MOST_CASES} parts") from None
            pending += [elements[split.labels == label] for label in labels]


class Tracer:
    """Gives the formulas of one slice. `SumTracer` adds the ops that sum."""

    def __init__(self, piece: Slice, inputs: Inputs) -> None:
        self.piece, self.inputs = piece, inputs
        self.constant, self.shape = cache(self._constant), cache(self._shape)
        self._moved, self._pooled = cache(self._movement), cache(self._max_pool)
        self._known: dict[tuple[SSAValue, int], tuple[Array, Node]] = {}

    def _constant(self, value: SSAValue) -> Array | None:
        op = value.owner
        if value in self.piece.inputs or not isinstance(op, Op) or isinstance(op, Dequantizes):
            return None
        if any(self.constant(operand) is None for operand in op.operands):
            return None
        operands = [x and self.constant(x) for x in op.inputs]
        return routine.evaluate(op, operands)[op.results.index(value)]

    def required(self, *values: SSAValue | None) -> list[Any]:
        if any(value and self.constant(value) is None for value in values):
            raise Unprovable("a scale, a zero point or an index is known only at run time")
        return [value and self.constant(value) for value in values]

    def quantization(self, grid: Grid) -> Quantization:
        self.required(*grid.operands)
        quant = grid.quantization(self.constant, self.shape(grid.tensor))
        assert quant
        return quant

    def _shape(self, value: SSAValue) -> tuple[int, ...]:
        if value in self.piece.inputs:
            return self.inputs.values[self.piece.inputs[value]].shape
        if None not in shape_of(value):
            return tuple(size or 0 for size in shape_of(value))
        op = value.owner
        assert isinstance(op, Op)
        shape = op.infer_shape(*(x and self.shape(x) for x in op.inputs))
        if shape is None or None in shape or len(op.results) > 1:
            return self.piece.run(self.inputs.values, [value])[0].shape
        return tuple(size or 0 for size in shape)

    def node(self, value: SSAValue, elements: Array) -> Node:
        """The formula of these elements of `value`."""
        if (key := (value, id(elements))) not in self._known:
            self._known[key] = elements, self._node(value, elements)
        return self._known[key][1]

    def broadcast(
        self, value: SSAValue, shape: Sequence[int], elements: Array, viewed: Any = None
    ) -> Node:
        """The same, once `value` is `viewed` in another shape and then broadcast to `shape`."""
        own = self.shape(value) if viewed is None else viewed
        if (values := self.constant(value)) is not None:
            return constant(values.reshape(own), shape, elements)
        if own != tuple(shape):
            rows = np.arange(math.prod(own)).reshape(own)
            elements = np.broadcast_to(rows, shape).ravel()[elements]
        return self.node(value, elements)

    def _node(self, value: SSAValue, elements: Array) -> Node:
        if value in self.piece.inputs:
            return Free(dtype_of(value), self.inputs.starts[self.piece.inputs[value]] + elements)
        if (values := self.constant(value)) is not None:
            return constant(values, values.shape, elements)
        op = value.owner
        assert isinstance(op, Op)
        return self.traced(op, value, elements)

    def traced(self, op: Op, value: SSAValue, elements: Array) -> Node:
        shape, dtype = self.shape(value), dtype_of(value)
        if isinstance(op, qint.LookupOp):
            return self._lookup(op, [op.x, None], op.table, elements)
        if isinstance(op, indexing.GatherOp) and self.constant(op.indices) is None:
            return self._lookup(op, [None, op.indices], op.x, elements)
        if isinstance(op, MAX_POOLS) and is_move(op):
            return self._pooled(op)(elements)
        if is_move(op) or isinstance(op, microsoft.QLinearConcatOp):
            return self._moved_node(op, value, elements)
        if isinstance(op, quantized.LinearMap):
            return self._linear_map(op, elements)
        # An LSTM's functions follow a back end's own routines, which have no bound here.
        if not isinstance(op, ByElement) or isinstance(op, tflite.LstmActivationOp):
            raise Unprovable(f"{op.name} is neither a sum nor a function of single codes")
        operands = [x and self.broadcast(x, shape, elements) for x in op.inputs]
        if isinstance(op, qint.AddFloatOp):
            operands.append(self._other_form(op, elements))
            return applied(type(op), operands, dtype, op.settings(), shape, elements, FloatAdd)
        return applied(type(op), operands, dtype, op.settings(), shape, elements)

    def _linear_map(self, op: quantized.LinearMap, elements: Array) -> Node:
        quant, shape = self.quantization(op.grid), self.shape(op.result)
        if not is_integer(quant.dtype):
            raise Unprovable(f"its codes are {quant.dtype}")
        kind = torch.DequantizeOp if isinstance(op, Dequantizes) else torch.QuantizeOp
        operands = [self.node(op.x, elements)]
        return applied(kind, operands, dtype_of(op.result), {"quant": quant}, shape, elements)

    def _lookup(
        self, op: Op, operands: list[SSAValue | None], table: SSAValue, elements: Array
    ) -> Node:
        (values,) = self.required(table)
        if values.ndim != 1:
            raise Unprovable("an index is known only at run time")
        nodes = [self.node(x, elements) if x else Table(values.dtype, values) for x in operands]
        return Apply(values.dtype, type(op), op.settings(), operands=nodes)

    def _movement(self, op: Op) -> tuple[list[SSAValue], Array, list[Array]]:
        """The op's data, where each one's numbers start, and the numbers moved. A fill gets 0."""
        is_concat = isinstance(op, microsoft.QLinearConcatOp)
        data = [grid.tensor for grid in _joined_grids(op)] if is_concat else data_of(op)
        starts = np.cumsum([1, *(math.prod(self.shape(x)) for x in data)])
        numbers: list[Array] = [
            np.arange(int(start), int(end)).reshape(self.shape(x))
            for x, start, end in zip(data, starts, starts[1:], strict=False)
        ]
        if is_concat:
            return data, starts, [np.concatenate(numbers, op.axis)]
        if isinstance(op, movement.Reshaping):  # The shape may be computed, but not the order.
            return data, starts, numbers
        operands = [None if name == "fill" else x for name, x in op.named_operands().items()]
        others = operands[len(data) :]
        return data, starts, arrays_of(prepare(op)(*numbers, *self.required(*others)))

    def _moved_node(self, op: Op, value: SSAValue, elements: Array) -> Node:
        data, starts, moved = self._moved(op)
        numbers = moved[op.results.index(value)].ravel()[elements]
        part = int(_uniform(np.searchsorted(starts, numbers, "right"))) - 1
        if part < 0:
            assert isinstance(op, movement.PadOp)
            (fill,) = self.required(op.fill)
            return constant(np.zeros((), dtype_of(value)) if fill is None else fill, (), elements)
        node = self.node(data[part], numbers - starts[part])
        if not isinstance(op, microsoft.QLinearConcatOp):
            return node
        x, y = self.quantization(_joined_grids(op)[part]), self.quantization(op.grids()["y"])
        return applied(
            torch.RequantizeOp, [node], y.dtype, {"x_quant": x, "y_quant": y}, (), elements
        )

    def _max_pool(self, op: Op) -> Callable[[Array], Node]:
        """If a formula rises with its one code, its maximum is its value at the largest code."""
        x, shape = op.source, self.shape(op.source)
        (everything, root), *others = in_groups(math.prod(shape), lambda at: self.node(x, at))
        leaves = [n for n in nodes_of(root) if not isinstance(n, Apply | Constant | Table)]
        if others or len(leaves) != 1 or not isinstance(free := leaves[0], Free):
            raise Unprovable("its max pool reads more than one tensor's codes")
        case, image = Case(everything, root, root), math.prod(shape[2:])
        if not is_integer(free.dtype) or free.dtype.itemsize > 2:
            raise Unprovable(f"its max pool reads {free.dtype}")
        codes = all_codes(free.dtype)
        is_rising = not np.ptp(case.channel_of.reshape(-1, image), axis=1).any() and all(
            (np.diff(evaluate(root, np.full(len(codes), at), {free: codes}) * 1.0) >= 0).all()
            for at in case.channels
        )
        if not is_rising:
            raise Unprovable("its max pool has a negative scale, or scales that vary in a window")
        ids = self.inputs.pooled(op, free.ids.reshape(shape))

        def pooled_node(elements: Array) -> Node:
            first = self.node(x, elements // math.prod(ids.shape[2:]) * image)
            return _reading(first, Free(free.dtype, ids.ravel()[elements]), {})

        return pooled_node

    def _other_form(self, op: qint.AddFloatOp, elements: Array) -> Node:
        """Where onnxruntime swaps the operands, or fbgemm is past its last whole vector."""
        a, b, shape = self.shape(op.a), self.shape(op.b), self.shape(op.result)
        declared, row = shape_of(op.result), fbgemm_row(a, b, op.channels_last)
        if op.formula == "onnxruntime":
            is_other = np.array(not row or (*[1] * len(shape), *a)[row[-1] - len(shape)] == 1)
            is_open = next((size is None for size in declared[::-1] if size != 1), False)
        else:
            length = math.prod(shape[axis] for axis in row)
            places = np.arange(length).reshape([shape[axis] for axis in row])
            places = places.transpose(np.argsort(row)).reshape(
                [size if axis in row else 1 for axis, size in enumerate(shape)]
            )
            is_other = places >= length - length % FBGEMM_VECTOR
            is_whole = math.prod(declared[axis] or 1 for axis in row) % FBGEMM_VECTOR == 0
            is_open = None in declared and not is_whole
        if is_open:  # It depends on the sizes, so both forms are tried.
            return Free(np.dtype(bool), np.full(len(elements), self.inputs.reserve(1)))
        return constant(is_other, shape, elements)


def _joined_grids(op: microsoft.QLinearConcatOp) -> list[Grid]:
    return [grid for grid in op.grids().values() if grid.codes]


def _reading(node: Node, free: Free, done: dict[Node, Node]) -> Node:
    """The formula with `free` in place of its one input."""
    if isinstance(node, Apply) and node not in done:
        done[node] = replace(node, operands=[x and _reading(x, free, done) for x in node.operands])
    return free if isinstance(node, Free) else done.get(node, node)


def constant(values: Array, shape: Sequence[int], elements: Array) -> Constant:
    return Constant(values.dtype, spreads={"value": Spread(values, shape, elements)})


def applied(
    kind: type[Op],
    operands: Sequence[Node | None],
    dtype: DType,
    settings: dict[str, Any],
    shape: Sequence[int],
    elements: Array,
    node: type[Apply] = Apply,
    **more: Array,
) -> Apply:
    """`more` are further spreads."""
    arrays: dict[str, Array] = {k: v for k, v in settings.items() if isinstance(v, np.ndarray)}
    arrays |= more
    for name, quant in settings.items():
        if isinstance(quant, Quantization):
            arrays |= {f"{name}.scale": quant.scale, f"{name}.zero_point": quant.zero_point}
    spreads = {name: Spread(array, shape, elements) for name, array in arrays.items()}
    return node(dtype, kind, settings, spreads=spreads, operands=operands)


def variables(nodes: Sequence[Node], at: Array | slice = slice(None)) -> list[list[Free]]:
    """The free nodes, grouped by the input element that they read."""
    groups: list[list[Free]] = []
    for node in nodes:
        if isinstance(node, Free):
            same = next((x for x in groups if _uniform(x[0].ids[at] == node.ids[at])), None)
            if same is None:
                groups.append(same := [])
            same.append(node)
    return groups


def cases(source: Tracer, lowered: Tracer) -> Iterator[Case]:
    """Together they cover the result."""
    shape = source.shape(source.piece.output)
    if shape != lowered.shape(lowered.piece.output):
        raise Unprovable("its result changes shape")

    def trace(elements: Array) -> Case:
        case = Case(
            elements, *(side.node(side.piece.output, elements) for side in (source, lowered))
        )
        variables(case.nodes)
        return case

    return (case for _, case in in_groups(math.prod(shape), trace))
