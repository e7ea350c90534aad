"""A slice as it ran on one sample: in a straight line, with no control flow and no sequences."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from ...dialects.base import Op
from ...dialects.onnx import indexing, movement, sequences
from ...dialects.onnx.constant import ConstantOp
from ...dialects.onnx.control import ControlFlow
from ...dialects.onnx.logic import WhereOp
from ...dialects.program import body_ops
from ...dialects.tensors import dtype_of, tensor_type
from ...dialects.terminator import yielded
from ...dialects.tflite import LstmMulOp
from ...interpreter import evaluate
from ...interpreter.control import Control
from ...interpreter.kernels.sequences import container, split_sizes
from ...interpreter.registry import prepare
from ...numerics.arrays import Array
from .split import Slice, Slicer, Values
from .states import Shown, shown_states

MOST_OPS = 20_000
_WITH_STATES = 10
"""Times as many where states are shown. Elsewhere a bound that long would say nothing."""


class TooLong(Exception):
    pass


def needs_unrolling(piece: Slice) -> bool:
    return any(isinstance(op, ControlFlow | sequences.ContainerOp) for op in piece.ops)


def unrolled(
    piece: Slice, written: Values, seen: Mapping[SSAValue, Array] = MappingProxyType({})
) -> tuple[Slice, Values]:
    """Also gives its values as written. Raises `TooLong` beyond `MOST_OPS`.

    Where the values that were `seen` in another stack show a state, the next step starts from that.
    """
    shown = {
        op.regions[0].block: [*shown_states(op, written, seen)] for op in piece.ops if op.regions
    }
    line = _Line([written[value] for value in piece.inputs], shown)
    copies: dict[SSAValue, Any] = dict(zip(piece.inputs, line.block.args, strict=True))
    line.add(piece.ops, copies)
    cuts: dict[SSAValue, SSAValue] = {value: value for value in line.block.args}
    return Slicer(line.block, cuts).slice(copies[piece.output], cuts), line.arrays


class _Line(Control[Any]):
    """A tensor is a value of `block`, and a sequence or an optional is a vector of those."""

    def __init__(self, inputs: Sequence[Array], shown: Mapping[Block, list[Shown]]) -> None:
        self.block = Block(arg_types=[tensor_type(x.shape, x.dtype) for x in inputs])
        self.arrays: Values = dict(zip(self.block.args, inputs, strict=True))
        self._constants: dict[Op, SSAValue] = {}
        self._shown, self._runs = shown, Counter[Block]()

    def add(self, ops: Sequence[Op], copies: dict[SSAValue, Any]) -> None:
        for op in ops:
            operands = [value and copies[value] for value in op.inputs]
            if isinstance(op, ControlFlow):
                results = self.run(op, operands)
            elif isinstance(op, sequences.ContainerOp):
                results = [self._container_op(op, *operands)]
            elif op in self._constants:
                results = [self._constants[op]]
            else:
                results = self._append(op.clone({value: copies[value] for value in op.operands}))
                if isinstance(op, ConstantOp):
                    self._constants[op] = results[0]
            copies.update(zip(op.results, results, strict=True))

    def _append(self, op: Op) -> Sequence[SSAValue]:
        if len(self.arrays) > MOST_OPS * (_WITH_STATES if any(self._shown.values()) else 1):
            raise TooLong
        self.block.add_op(op)
        arrays = evaluate(op, [value and self.arrays[value] for value in op.inputs])
        self.arrays.update(zip(op.results, arrays, strict=True))
        return op.results

    def _move(
        self, kind: type[Op], operands: Sequence[SSAValue], rank: int, **how: int
    ) -> SSAValue:
        type = tensor_type([None] * rank, dtype_of(operands[0]))
        return self._append(kind.of(operands, type, **how))[0]

    def _container_op(self, op: Op, *operands: Any) -> Any:
        if isinstance(op, sequences.ConcatFromSequenceOp):
            return (self.stack if op.new_axis else self._concat)(operands[0].tolist(), op.axis)
        if isinstance(op, sequences.SplitToSequenceOp):
            x, split = operands
            sizes = split_sizes(self.arrays[x].shape[op.axis], split and self.arrays[split])
            is_dropped = split is None and not op.keepdims
            spans = np.split(np.arange(sum(sizes)), np.cumsum(sizes, dtype=np.int64))[:-1]
            return container([self.slice(x, op.axis, s[0] if is_dropped else s) for s in spans])
        given = dict(zip(op.named_operands(), operands, strict=True))
        if position := given.get("position"):
            given["position"] = self.arrays[position]
        result = prepare(op)(*given.values())
        is_count = isinstance(op, sequences.SequenceLengthOp | sequences.OptionalHasElementOp)
        return self.constant(result.astype(dtype_of(op.result))) if is_count else result

    def call(self, body: Block, arguments: Sequence[Any]) -> list[Any]:
        self.add(
            body_ops(body), copies := dict[SSAValue, Any](zip(body.args, arguments, strict=True))
        )
        results, run = [copies[value] for value in yielded(body)], self._runs[body]
        self._runs[body] += 1
        for (carried, _, where), values, is_known in self._shown.get(body, ()):
            if run + 1 < len(values):  # The last state is a result, which is still to be judged.
                mask = is_known[run] & (self.arrays[copies[where]] if where else True)
                results[carried] = self._replaced(results[carried], values[run, ...], mask)
        return results

    def _replaced(self, value: SSAValue, array: Array, where: Array) -> SSAValue:
        if not where.any():
            return value
        type = tensor_type(array.shape, array.dtype)
        self.arrays[given := self.block.insert_arg(type, len(self.block.args))] = array
        if where.all():
            return given
        return self._append(WhereOp.of([self.constant(where), given, value], type))[0]

    def array(self, value: Any) -> Array:
        return self.arrays[value]

    def constant(self, array: Array) -> SSAValue:
        return self._append(ConstantOp.of([], value=array))[0]

    def slice(self, value: Any, axis: int, index: Any) -> SSAValue:
        rank = self.arrays[value].ndim - 1 + np.ndim(index)
        indices = self.constant(np.array(index, np.int64))
        return self._move(indexing.GatherOp, [value, indices], rank, axis=axis)

    def stack(self, values: Sequence[Any], axis: int) -> SSAValue:
        axes, rank = self.constant(np.array([axis], np.int64)), self.arrays[values[0]].ndim + 1
        if all(isinstance(value.owner, LstmMulOp) for value in values):
            # Only a slice's last op is judged on its value before rounding.
            ops, type = [x.owner for x in values], tensor_type([None] * rank, dtype_of(values[0]))
            factors = [self.stack(xs, axis) for xs in ([op.a for op in ops], [op.b for op in ops])]
            return self._append(LstmMulOp.of(factors, type, **ops[0].settings()))[0]
        return self._concat(
            [self._move(indexing.UnsqueezeOp, [x, axes], rank) for x in values], axis
        )

    def _concat(self, values: Sequence[SSAValue], axis: int) -> SSAValue:
        return self._move(movement.ConcatOp, values, self.arrays[values[0]].ndim, axis=axis)
