"""The exact integer sums of a product with constant weights."""

import threading

import numpy as np
from xdsl.ir import Block, SSAValue

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.mapping import check_unchanged
from ...dialects.onnx.constant import ConstantOp
from ...dialects.shared import Convolution
from ...dialects.tensors import dtype_of, rank_of, tensor_type
from ...interpreter import Routine
from ...numerics.arrays import Array
from .engines import integer_engine, may_keep


class _Kept(threading.local):
    routine: Routine | None = None


class Sums:
    """Only the window of `product` counts, and only the type of `x`. Sums wrap in int32."""

    def __init__(self, product: Op, x: SSAValue, w: Array, w_zero_point: Array) -> None:
        unknown = [None] * rank_of(x)
        types = tensor_type(unknown, dtype_of(x)), tensor_type((), dtype_of(x))
        self._arguments, self._size = Block(arg_types=types).args, w.size
        self._weights, self._result = (w, w_zero_point), tensor_type(unknown, np.dtype(np.int32))
        self._geometry = product.geometry(qint.ConvOp) if isinstance(product, Convolution) else None
        self._local = _Kept()

    def __call__(self, x: Array, x_zero_point: Array) -> Array:
        routine = self._local.routine
        if routine is None:
            # Compiling and packing pay only over a data set.
            is_kept = may_keep(4 * self._size)
            routine = self._routine(is_kept)
            self._local.routine = routine if is_kept else None
        return routine(dict(zip(self._arguments, (x, x_zero_point.reshape(())), strict=True)))[0]

    def _routine(self, is_native: bool) -> Routine:
        check_unchanged(self._weights)
        w, w_zero_point = (ConstantOp.of([], value=array) for array in self._weights)
        operands = [self._arguments[0], w.result, self._arguments[1], w_zero_point.result]
        kind = qint.MatMulOp if self._geometry is None else qint.ConvOp
        op = kind.of(operands, self._result, **self._geometry or {})
        scheduler = integer_engine() if is_native else None
        return Routine([w, w_zero_point, op], [op.result], scheduler=scheduler)
