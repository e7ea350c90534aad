"""Arithmetic on tensor sizes, of which a transformer has hundreds of ops, done once per shape."""

from collections.abc import Sequence

import numpy as np

from ...dialects.base import Op
from ...dialects.onnx.constant import ConstantOp
from ...dialects.onnx.shapes import Measure
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.arrays import Array
from ..routine import Step


def ops_on_sizes(ops: Sequence[Op]) -> set[object]:
    """Those whose results are vectors that depend on shapes and constants alone."""
    found: set[object] = set()
    for op in ops:
        is_fixed = all(x.owner in found or isinstance(x.owner, ConstantOp) for x in op.operands)
        is_small = all(rank_of(y) <= 1 and dtype_of(y) == np.int64 for y in op.results)
        if isinstance(op, Measure) or (is_fixed and is_small):
            found.add(op)
    return found


class SizeStep(Step):
    """Gives the very same arrays for the same operands, so that its users can tell by identity."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._measures = isinstance(op, Measure)
        self._last: tuple[object, object, list[Array]] | None = None

    def __call__(self, operands: Sequence[Array | None]) -> list[Array]:
        key = [np.shape(x) if self._measures and x is not None else id(x) for x in operands]
        if self._last is None or self._last[0] != key:
            # Holding the operands keeps other arrays from getting their ids.
            self._last = key, None if self._measures else operands, super().__call__(operands)
        return self._last[2]
