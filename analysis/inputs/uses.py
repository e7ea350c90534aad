"""What a model does with an input, seen through moves, casts and small arithmetic."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx import elementwise, logic
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.movement import Movement
from ...dialects.tensors import dtype_of
from ...numerics.arrays import is_float

_KEEP_RANGE = (elementwise.ClipOp, elementwise.MinOp, elementwise.MaxOp, elementwise.ModOp)


@dataclass(frozen=True)
class Path:
    """An input `x` has become about `factor * x + offset`."""

    factor: float = 1
    offset: float = 0
    only_moved: bool = True
    is_truth: bool = False
    """Whether it was reduced to true or false on the way."""

    def then(self, factor: float = 1, offset: float = 0) -> "Path":
        return Path(self.factor * factor, self.offset * factor + offset, False, self.is_truth)


@dataclass(frozen=True)
class Use:
    op: Op
    role: str
    """The op's name for the operand."""
    path: Path


def uses_of(value: SSAValue) -> list[Use]:
    found: list[Use] = []
    pending, seen = deque([(value, Path())]), {value}
    while pending:
        current, path = pending.popleft()
        for op in (use.operation for use in current.uses):
            if not isinstance(op, Op):
                continue
            if isinstance(op, Movement) and current in op.data:
                onward = path
            else:
                slots = zip(op.get_irdl_definition().operands, op.inputs, strict=False)
                found += [Use(op, name, path) for (name, _), x in slots if x is current]
                onward = _through(op, current, path)
            if onward:
                pending += [(result, onward) for result in op.results if result not in seen]
                seen.update(op.results)
    return found


def number(value: SSAValue) -> float | None:
    """The one number that a constant holds, perhaps after casts and moves."""
    while isinstance(op := value.owner, elementwise.CastOp | Movement):
        value = op.source
    array = constant_value(value)
    return float(array.reshape(())) if array is not None and array.size == 1 else None


def _through(op: Op, value: SSAValue, path: Path) -> Path | None:
    """The path to the op's result, if that still tells what `value` is for."""
    is_first = op.source is value
    if isinstance(op, elementwise.CastOp):
        return replace(path.then(), is_truth=path.is_truth or dtype_of(op.result) == np.bool_)
    if isinstance(op, logic.NotOp):
        return path.then(-1, 1)
    if isinstance(op, _KEEP_RANGE) or (isinstance(op, logic.WhereOp) and not is_first):
        return path.then()
    if not isinstance(op, elementwise.Arithmetic | logic.EqualOp):
        return None
    other = number(op.b if is_first else op.a)
    if isinstance(op, logic.EqualOp) and other == 0:
        return replace(path.then(-1, 1), is_truth=True)
    if isinstance(op, elementwise.AddOp):
        return path.then(1, other or 0)
    if isinstance(op, elementwise.SubOp):
        return path.then(1, -(other or 0)) if is_first else path.then(-1, other or 0)
    if isinstance(op, elementwise.MulOp) and (other or is_float(dtype_of(value))):
        return path.then(other or 1)
    if isinstance(op, elementwise.DivOp) and is_first and other:
        return path.then(1 / other)
    return None
