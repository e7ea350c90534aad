"""What is known, while reading, of the small tensors from which a model computes its shapes."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.indexing import ExpandOp
from ...dialects.onnx.movement import Movement, ReshapeOp
from ...dialects.onnx.reductions import Reduction
from ...dialects.onnx.shapes import ConstantOfShapeOp, RangeOp, ShapeOp
from ...dialects.shared import Elementwise
from ...dialects.tensors import dtype_of, rank_of, shape_of
from ...errors import Error
from ...interpreter import evaluate
from ...numerics.arrays import Array, Shape, broadcast_shapes

_MOST_ELEMENTS = 1024
_UNKNOWN = 1 - 2**62
"""Stands for an int64 element that only the run tells, such as a batch size."""


def _is_small(value: SSAValue) -> bool:
    shape: Any = shape_of(value)
    return None not in shape and math.prod(shape) <= _MOST_ELEMENTS


def _gaps(values: Array) -> Any:
    return values.dtype == np.int64 and values == _UNKNOWN


class KnownValues:
    """It only sharpens types, which every run checks. No op is replaced."""

    def __init__(self) -> None:
        self._values: dict[SSAValue, Array] = {}

    def _partial(self, value: SSAValue) -> Array | None:
        if value in self._values or not _is_small(value):
            return self._values.get(value)
        constant, shape = constant_value(value), shape_of(value)
        if constant is None and dtype_of(value) == np.int64:
            return np.full([size or 0 for size in shape], _UNKNOWN)
        return constant

    def get(self, value: SSAValue) -> Array | None:
        """The array, if it is small and all of it is known."""
        values = self._partial(value)
        return None if values is None or np.any(_gaps(values)) else values

    def learn(self, op: Op) -> None:
        if isinstance(op, ShapeOp):
            sizes = [_UNKNOWN if size is None else size for size in shape_of(op.x)]
            self._values[op.result] = np.array(sizes[op.start : op.end], np.int64)
        elif isinstance(op, Movement | Elementwise | Reduction | ConstantOfShapeOp | RangeOp):
            with suppress(Error):  # The run reports it, if it needs the op.
                self._values.update(zip(op.results, self._evaluate(op), strict=False))

    def _evaluate(self, op: Op) -> list[Array]:
        if not all(map(_is_small, op.results)):
            return []
        spreads = isinstance(op, Elementwise) and dtype_of(op.result) == np.int64
        may_have_gaps = op.data if isinstance(op, Movement) else op.operands if spreads else ()
        operands: dict[SSAValue | None, Array] = {}
        for value in op.operands:
            if (found := (self._partial if value in may_have_gaps else self.get)(value)) is None:
                return []
            operands[value] = found
        results = evaluate(op, [operands.get(value) for value in op.inputs])
        for operand in operands.values() if spreads else ():
            results[0] = np.where(_gaps(operand), _UNKNOWN, results[0])
        return results

    def partial_shape(self, op: Op) -> Shape | None:
        """The result's shape, for an op that takes it as an operand of which a part is unknown."""
        if not isinstance(op, ReshapeOp | ExpandOp | ConstantOfShapeOp) or rank_of(op.shape) != 1:
            return None
        if (wanted := self._partial(op.shape)) is None or not np.any(_gaps(wanted)):
            return None
        shape = tuple(size if size > 0 else None for size in wanted.tolist())
        return broadcast_shapes(shape_of(op.x), shape) if isinstance(op, ExpandOp) else shape
