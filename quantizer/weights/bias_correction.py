"""Rounding a weight shifts each output's mean by a known amount, which its bias can take back."""

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx import layers
from ...dialects.properties import encode_array
from ...dialects.tensors import to_array
from ...numerics.arrays import Array
from ..marks import MEANS, is_marked, weight_of


class InputMeans:
    """The mean of each input channel of the layers with weights and a bias."""

    def __init__(self, ops: list[Op]) -> None:
        self._readers: dict[SSAValue, list[Op]] = {}
        for op in ops:
            if isinstance(op, layers.ConvOp | layers.GemmOp) and op.bias_term():
                x, _ = op.factors()
                if weight_of(op) is not None and not x.is_transposed:
                    self._readers.setdefault(x.value, []).append(op)
        self._sums: dict[SSAValue, tuple[Array | float, int]] = {}

    def update(self, value: SSAValue, array: Array) -> None:
        if value in self._readers and array.size:
            total, count = self._sums.get(value, (0.0, 0))
            sums = array.sum((0, *range(2, array.ndim)), np.float64)
            self._sums[value] = total + sums, count + array.size // len(sums)

    def note(self) -> None:
        for value, (total, count) in self._sums.items():
            for op in filter(is_marked, self._readers[value]):
                note_means(op, np.asarray(total / count))


def note_means(op: Op, means: Array) -> None:
    op.attributes[MEANS] = encode_array(means.astype(np.float32))


def mean_shift(op: Op, error: Array) -> Array | None:
    """By how much each output channel moves on average if the weight is off by `error`."""
    if (noted := op.attributes.get(MEANS)) is None:
        return None
    means = to_array(noted).astype(np.float64)
    if isinstance(op, layers.GemmOp | layers.MatMulOp):
        _, w = op.factors()
        return error @ means if w.is_transposed else means @ error
    by_group = error.sum(tuple(range(2, error.ndim))).reshape(
        len(means) // error.shape[1], -1, error.shape[1]
    )
    return (by_group @ means.reshape(len(by_group), -1, 1)).ravel()
