"""A layer's ops, prepared once for a data set. The results keep their bits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.interfaces import Dequantizes, GridMap
from ...dialects.onnx.constant import ConstantOp, constant_value
from ...dialects.onnx.layers import ConvOp
from ...dialects.onnx.quantized import ConvIntegerOp, MatMulIntegerOp
from ...dialects.tensors import dtype_of, rank_of, shape_of
from ...interpreter import Routine
from ...interpreter.kernels.layers import ordered_filters
from ...interpreter.registry import Kernel
from ...numerics.arrays import Array
from . import products
from .engines import may_keep
from .sums import Sums


def real_weights(ops: Sequence[Op]) -> dict[SSAValue, Array]:
    """What constants are dequantized to, if there is room to keep it."""
    fixed, found = set[SSAValue](), list[SSAValue]()
    for op in ops:
        if isinstance(op, ConstantOp | GridMap) and fixed.issuperset(op.operands):
            fixed.add(op.result)
            if isinstance(op, Dequantizes):
                found.append(op.result)
    sizes = (math.prod(n or 1 for n in shape_of(x)) * dtype_of(x).itemsize for x in found)
    if not found or not may_keep(sum(sizes)):
        return {}
    weights = dict(zip(found, Routine(ops, found)({}), strict=True))
    for op in ops:
        if isinstance(op, ConvOp) and (w := op.w) in weights and w.has_one_use():
            weights[w] = ordered_filters(weights[w]).astype(dtype_of(w), copy=False)
    return weights


def with_packed_weights(kernels: Callable[[Op], Kernel]) -> Callable[[Op], Kernel]:
    """ONNX's integer products would otherwise prepare their weights at every run."""

    def prepare(op: Op) -> Kernel:
        if not isinstance(op, ConvIntegerOp | MatMulIntegerOp):
            return kernels(op)
        x, w, x_zero, w_zero = op.inputs
        w, w_zero = constant_value(w), constant_value(w_zero)
        if (
            x is None
            or w is None
            or w_zero is None
            or x_zero is None
            or set(shape_of(x_zero)) - {1}
        ):
            return kernels(op)
        is_conv = isinstance(op, ConvIntegerOp)
        is_plain = rank_of(x) > 1 and w_zero.ndim < 2 and (is_conv or w.ndim == 2)
        if not is_plain or w.size < products.LEAST_WEIGHTS:
            return kernels(op)
        sums = Sums(op, x, w, np.squeeze(w_zero))

        def run(x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
            return sums(x, x_zero)

        return run

    return prepare
