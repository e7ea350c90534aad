"""Sequences and optionals. Their kernels only hand elements on, whatever those are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dialects.onnx import sequences as ops
from ...errors import Error
from ...numerics.arrays import MAX_TENSOR_BYTES, Array, check_size
from ..registry import kernel

_LONGEST = 2**14


def container(elements: Sequence[Any]) -> Array:
    if len(elements) > _LONGEST:
        raise Error(f"a sequence is beyond the limit of {_LONGEST:,} tensors")
    return np.fromiter(elements, object, len(elements))


def _index(position: Array | None, length: int, highest: int) -> int:
    index = highest if position is None else position.item()
    if not -length <= index <= highest or highest < 0:
        raise Error(f"position {index} is outside a sequence of {length}")
    return index + length if index < 0 else index


@kernel(ops.SequenceEmptyOp, ops.SequenceConstructOp, ops.OptionalOp)
def construct(op: object, *parts: Any) -> Array:
    return container([part for part in parts if part is not None])


@kernel(ops.SequenceInsertOp)
def insert(op: object, sequence: Array, x: Any, position: Array | None) -> Array:
    index = _index(position, len(sequence), len(sequence))
    if len(sequence) * getattr(x, "nbytes", 0) > MAX_TENSOR_BYTES:
        raise Error(f"a sequence is beyond the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    elements = sequence.tolist()
    elements.insert(index, x)
    return container(elements)


@kernel(ops.SequenceEraseOp)
def erase(op: object, sequence: Array, position: Array | None) -> Array:
    return np.delete(sequence, _index(position, len(sequence), len(sequence) - 1))


@kernel(ops.SequenceAtOp)
def at(op: object, sequence: Array, position: Array) -> Any:
    return sequence[_index(position, len(sequence), len(sequence) - 1)]


@kernel(ops.SequenceLengthOp, ops.OptionalHasElementOp)
def length(op: object, held: Array) -> Array:
    return np.array(len(held))


@kernel(ops.OptionalGetElementOp)
def get(op: object, optional: Array) -> Any:
    if not len(optional):
        raise Error("the optional is empty")
    return optional[0]


def split_sizes(size: int, split: Array | None) -> list[int]:
    if split is not None and split.ndim:
        if split.sum() != size or (split < 0).any():
            raise Error(f"the parts do not add up to {size}")
        return split.tolist()
    if (step := 1 if split is None else split.item()) < 1 or size > step * _LONGEST:
        raise Error(f"{size} cannot be cut into at most {_LONGEST:,} parts of {step}")
    return [min(step, size - start) for start in range(0, size, step)]


@kernel(ops.SplitToSequenceOp)
def split(op: ops.SplitToSequenceOp, x: Array, split: Array | None) -> Array:
    sizes = split_sizes(x.shape[op.axis], split)
    parts = np.split(x, np.cumsum(sizes, dtype=np.int64), op.axis)[:-1]
    if split is None and not op.keepdims:
        parts = [part.squeeze(op.axis) for part in parts]
    return container(parts)


@kernel(ops.ConcatFromSequenceOp)
def concat(op: ops.ConcatFromSequenceOp, sequence: Array) -> Array:
    parts: list[Array] = sequence.tolist()
    check_size([sum(part.nbytes for part in parts)], np.uint8)
    return np.stack(parts, op.axis) if op.new_axis else np.concatenate(parts, op.axis)
