"""The pools."""

import numpy as np

from .....dialects import qint
from .....dialects.onnx.layers import GlobalMaxPoolOp, MaxPoolOp
from .....errors import Error
from .....interpreter.sliding import window_counts
from .....numerics.arrays import Array, bit_width, is_integer
from .....numerics.windows import Axis, Window
from ..tensors import TensorLike
from .graph import PROPAGATE, Graph, listed
from .integers import Int
from .products import NHWC, Factor, as_image, convolve, in_bytes, sliding
from .registry import emits, single
from .rescales import bounds, finish_sum
from .wide import Sum, big

_EXACT_COUNT = 2**19
"""Up to so many codes, TOSA's product with a reciprocal rounds as the exact mean does."""


def _is_plain(axes: list[Axis]) -> bool:
    return all(
        a.dilation == 1 and max(a.before, a.reach - a.before - a.size) < a.kernel for a in axes
    )


def _pool(
    graph: Graph, name: str, result: Array, axes: list[Axis], mode: str, x: TensorLike, *rest: Array
) -> TensorLike:
    image, axes = as_image(graph, x, axes)
    operands = [graph.laid(image, NHWC), *rest]
    shape = (*result.shape[:2], *(axis.output for axis in axes))
    attributes = listed("kernel", (axis.kernel for axis in axes)), *sliding(axes), mode
    pooled = graph.op(name, operands, shape, result.dtype, *attributes, order=NHWC)
    return graph.reshape(pooled, result.shape)


@emits(MaxPoolOp, GlobalMaxPoolOp)
def max_pool(
    op: MaxPoolOp | GlobalMaxPoolOp, graph: Graph, result: Array, x: TensorLike
) -> TensorLike:
    if len(op.results) > 1:
        raise Error("the indices of the maxima are not supported")
    kernel, window = (op.kernel_shape, op.window) if isinstance(op, MaxPoolOp) else ((), Window())
    if not _is_plain(axes := window.axes(x.shape[2:], kernel or x.shape[2:])):
        raise Error("TOSA's pools have no dilation, and less padding than a kernel")
    if is_integer(x.dtype) and x.dtype.itemsize > 2:
        raise Error(f"TOSA has no max pool of {x.dtype}")
    return _pool(graph, "max_pool2d", result, axes, PROPAGATE, x)


@emits(qint.AveragePoolOp)
def average_pool(op: qint.AveragePoolOp, graph: Graph, result: Array, x: TensorLike) -> TensorLike:
    axes = op.window.axes(x.shape[2:], op.kernel_shape or x.shape[2:])
    counts, zero = (
        window_counts(axes, op.count_include_pad),
        single(op.x_zero_point, "a zero point"),
    )
    multiplier, shift, (low, high) = big(op.multiplier), big(op.shift), bounds(op, result.dtype)
    if (
        op.rounding == "half_away"
        and (multiplier == 1 << shift).all()
        and bit_width(x.dtype) == bit_width(result.dtype) == 8
        and op.zero_point.size == low.size == high.size == 1
        and _is_plain(axes)
        and (counts == window_counts(axes, False)).all()
        and counts.max() <= _EXACT_COUNT
    ):
        zeros = [np.array([zero], x.dtype), op.zero_point.astype(result.dtype).reshape(1)]
        means = _pool(graph, "avg_pool2d", result, axes, "acc_type = i32", x, *zeros)
        return graph.clamp(means, low.reshape(()), high.reshape(()))
    channels = x.shape[1]
    ones = Factor(np.ones((channels, 1, *(axis.kernel for axis in axes)), np.int8), 0)
    terms = [
        (Int(graph, convolve(graph, part, ones, axes, channels, np.zeros(channels))), big(weight))
        for part, weight in in_bytes(graph, x, zero)
    ]
    # The division becomes a product, so fine that its error cannot be taken for a step off a tie.
    slack = max(map(abs, (total := Sum(terms, big(0))).limits))
    extra = (4 * slack * int(counts.max())).bit_length() + 1
    factor = (multiplier << extra) // big(np.maximum(counts, 1))
    return finish_sum(op, result.dtype, total.times(factor), shift + extra, op.rounding, slack)
