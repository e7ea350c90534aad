"""Normalizations, alone and fused with the sum or the embeddings before them."""

import numpy as np

from ....errors import Error
from ....numerics.arrays import normalize_axis
from ...building.value import Value
from .builder import Expander, Results, check_rank, expansion, in_float32

_EPSILON = 1e-12
"""The default of the `com.microsoft` ops."""


def _inverse_rms(b: Expander, x: Value, axis: int, epsilon: float) -> Value:
    x = x.cast(np.float32)
    axes = b.vector(*range(normalize_axis(axis, x.rank), x.rank))
    return b.op("Reciprocal", b.op("Sqrt", b.op("ReduceMean", x * x, axes) + epsilon))


@expansion
def simplified(b: Expander) -> Results:
    """RMSNormalization, under onnxruntime's older name."""
    x, scale = b.operands(2)
    axis, epsilon = b.attribute("axis", -1), b.attribute("epsilon", 1e-5)
    if b.wants(1):  # It has that type.
        b.only_default(stash_type=1)
    y = b.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, **b.rest())
    return [y, _inverse_rms(b, x, axis, epsilon) if b.wants(1) else None]


@expansion
@in_float32
def mean_variance(b: Expander) -> Results:
    """`(x - mean) / (deviation + 1e-9)` over `axes`."""
    if b.node.opset < 9:
        raise Error("before opset 9 it is onnxruntime's own op")
    (x,) = b.operands(1)
    axes = b.vector(*(b.items("axes", int) if "axes" in b.unread else (0, 2, 3)))
    # ONNX's function takes the mean's square from the mean square, which cancels.
    centred = x - b.op("ReduceMean", x, axes)
    return [centred / (b.op("Sqrt", b.op("ReduceMean", centred * centred, axes)) + 1e-9)]


def _skip_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    """In float32 at least: it need not fit half precision, and its mean may swamp its spread."""
    check_rank(1, bias=bias)
    return (x.widened() + skip.widened()).plus(bias and bias.widened())


@expansion
def skip(b: Expander) -> Results:
    """LayerNormalization of `x + skip + bias`."""
    x, skip, gamma, beta, bias = b.operands(3, 2)
    check_rank(1, gamma=gamma, beta=beta)
    total, epsilon = _skip_sum(x, skip, bias), b.attribute("epsilon", _EPSILON)
    count = 3 if b.wants(1) or b.wants(2) else 1
    y, *statistics = b.ops("LayerNormalization", count, total, gamma, beta, epsilon=epsilon)
    return [y, *(statistics or [None, None]), total.cast(x.dtype) if b.wants(3) else None]


@expansion
def skip_simplified(b: Expander) -> Results:
    """RMSNormalization of `x + skip + bias`."""
    x, skip, gamma, bias = b.operands(3, 1)
    check_rank(1, gamma=gamma)
    total, epsilon = _skip_sum(x, skip, bias), b.attribute("epsilon", _EPSILON)
    y = b.op("RMSNormalization", total, gamma, epsilon=epsilon)
    rounded = total.cast(x.dtype) if b.wants(3) else None
    if not (b.wants(1) or b.wants(2)):
        return [y, None, None, rounded]
    inverse = _inverse_rms(b, total, -1, epsilon)
    return [y, inverse.like(0).expand_as(inverse), inverse, rounded]


def _rows(
    b: Expander, tables: list[Value | None], ids: Value, segments: Value | None, at: Value | None
) -> list[Value]:
    """What the tokens read from the tables of words, positions and, if any, segments."""
    check_rank(2, input_ids=ids, segment_ids=segments, position_ids=at)
    if (segments is None) != (tables[2] is None):
        raise Error("segment ids and their embedding must be given together")
    indices = [ids, at or ids.size(1).indices(), segments]
    for table in tables:
        check_rank(2, embedding=table)
    return [b.op("Gather", *pair) for pair in zip(tables, indices, strict=True) if pair[0]]


def _normalized(
    b: Expander, rows: list[Value], gamma: Value, beta: Value, mask: Value | None
) -> list[Value]:
    """The result, the number of ones in each row of the mask, and the sum of the embeddings."""
    check_rank(1, gamma=gamma, beta=beta)
    check_rank(2, mask=mask)
    total = sum(rows[1:], rows[0])
    y = b.op("LayerNormalization", total, gamma, beta, epsilon=b.attribute("epsilon", _EPSILON))
    if mask is None:
        lengths = b.op("Expand", np.array(0, np.int32), b.vector(total.size(0)))
    else:
        # The Reshape refuses a mask that does not suit the tokens.
        ones = mask.reshape(total.size(0), total.size(1)).equals(1).cast(np.int32)
        lengths = b.op("ReduceSum", ones, b.vector(1), keepdims=0)
    return [y, lengths, total]


@expansion
@in_float32
def embed(b: Expander) -> Results:
    """LayerNormalization of the sum of each token's word, position and segment embeddings."""
    ids, segments, *tables, gamma, beta, mask, positions = b.operands(1, 8)
    b.require(2, 3, 5, 6)
    b.attribute("mask_index_type", 0)  # It only guides onnxruntime's shape inference.
    return _normalized(b, _rows(b, tables, ids, segments, positions), gamma, beta, mask)


@expansion
def quantized_embed(b: Expander) -> Results:
    """The same, with the rows that are read, `gamma` and `beta` dequantized."""
    ids, segments, *others = b.operands(1, 17)
    b.require(2, 3, 5, 6, 8, 9, 11, 12, 13, 14, 16, 17)
    if segments is not None:
        b.require(10, 15)
    codes, mask, scales, zero_points = others[:5], others[5], others[6:11], others[11:]
    words, positions, *segment_rows = _rows(b, codes[:3], ids, segments, None)
    read = [words, positions, segment_rows[0] if segment_rows else None, *codes[3:]]
    *rows, gamma, beta = (
        b.op("DequantizeLinear", *operands)
        for operands in zip(read, scales, zero_points, strict=True)
        if operands[0] is not None
    )
    return _normalized(b, rows, gamma, beta, mask)[:2]
