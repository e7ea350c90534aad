"""ONNX's Attention."""

import math

from ....errors import Error
from ...building.node import onnx_dtype
from ...building.value import Value
from .builder import Expander, Results, check_rank, expansion
from .heads import (
    by_batch,
    merge_heads,
    positions,
    scale_of,
    share_heads,
    soft_capped,
    split_heads,
)


@expansion
def attention(b: Expander) -> Results:
    """`Softmax(Q @ K.T * scale + mask) @ V` for each head. A query that sees no key gives 0."""
    x, key, value, mask, past_key, past_value, lengths = b.operands(3, 4)
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise Error("it takes both past_key and past_value, or nonpad_kv_seqlen, or none of them")
    query = x
    if x.rank == 3:
        query, heads = split_heads(x, b.count("q_num_heads")), b.count("kv_num_heads")
        key, value = split_heads(key, heads), split_heads(value, heads)
    check_rank(4, Q=query, K=key, V=value, past_key=past_key, past_value=past_value)
    for name, operand in (("q_num_heads", query), ("kv_num_heads", key)):
        if name in b.unread and operand.shape[1] not in (b.count(name), None):
            raise Error(f"'{name}' is not the number of heads, {operand.shape[1]}")
    key, value = b.concat(2, past_key, key), b.concat(2, past_value, value)

    # Each factor takes the root of the scale, so that half precision does not overflow.
    scale = b.attribute("scale", 0.0) if "scale" in b.unread else None
    root = b.op("Sqrt", scale_of(b, query, scale and abs(scale))).cast(query.dtype)
    signed = b.op("Neg", root) if scale and scale < 0 else root
    scores = (query * signed) @ (share_heads(b, key, query) * root).transpose(0, 1, 3, 2)
    capped = soft_capped(b, scores)
    bias = _bias(b, query, key, mask, past_key, lengths)
    biased = capped.plus(bias)
    precision = b.attribute("softmax_precision", 0)
    logits = biased.cast(onnx_dtype(precision)) if precision else biased
    if bias is None:
        weights = _softmax(b, logits)
    else:
        sees = b.op("ReduceMax", bias, b.vector(-1)) > -math.inf
        weights = _softmax(b, logits.where(sees, 0)).where(sees, 0)
    weights = weights.cast(x.dtype)
    y = (weights.cast(value.dtype) @ share_heads(b, value, query)).cast(x.dtype)

    stages, mode = [scores, capped, biased, weights], b.attribute("qk_matmul_output_mode", 0)
    if mode not in range(len(stages)):
        raise Error(f"'qk_matmul_output_mode' must be 0 to 3, not {mode}")
    return [merge_heads(y) if x.rank == 3 else y, key, value, stages[mode]]


def _softmax(b: Expander, x: Value) -> Value:
    """In half precision ONNX's reference rounds each step, where qopt's Softmax rounds once."""
    if x.dtype.itemsize > 2:
        return b.op("Softmax", x)
    powers = b.op("Exp", x - b.op("ReduceMax", x, b.vector(-1)))
    total = b.op("ReduceSum", powers.widened(), b.vector(-1))
    rounded = total.cast(x.dtype).widened()
    return (powers.widened() / rounded.where(rounded < math.inf, total)).cast(x.dtype)


def _bias(
    b: Expander,
    query: Value,
    key: Value,
    mask: Value | None,
    past: Value | None,
    lengths: Value | None,
) -> Value | None:
    """What is added to the scores: minus infinity where a key is hidden."""
    zero, bias = query.like(0), None
    if mask is not None:
        bias = zero.where(mask, -math.inf) if mask.dtype == bool else mask.cast(query.dtype)
        if not bias.rank:
            bias = bias.unsqueeze(0)
        # From opset 24 a short mask hides the other keys. Before, it broadcasts.
        elif b.node.opset >= 24 and (bias.shape[-1] is None or bias.shape[-1] != key.shape[2]):
            bias = bias.pad(-1, key.size(2), -math.inf)
    left, right = b.attribute("left_window_size", -1), b.attribute("right_window_size", -1)
    if min(left, right) < -1:
        raise Error("a window's size must be -1 or more")
    if b.flag("is_causal"):
        right = 0
    if lengths is None and left == right == -1:
        return bias

    keys, visible = key.size(2).indices(), list[Value]()
    first = past.size(2) if past else keys.like(0)
    if lengths is not None:
        first = by_batch(lengths) - query.size(2)
        visible.append(keys < by_batch(lengths))
    if left >= 0:
        visible.append(keys >= positions(query, first) - left)
    if right >= 0:
        visible.append(keys <= positions(query, first) + right)
    for condition in visible:
        bias = (bias or zero).where(condition, -math.inf)
    return bias
