"""onnxruntime's Attention, QAttention and MultiHeadAttention."""

from itertools import accumulate, pairwise

import numpy as np

from ....errors import Error
from ...building.value import Value
from .builder import Expander, Results, check_rank, check_shape, expansion, in_float32
from .heads import by_batch, merge_heads, positions, scaled_scores, split_heads


def _visible(b: Expander, mask: Value, query: Value, keys: Value) -> Value:
    """A mask marks keys for each sample or each query, or lists the samples' ends and starts."""
    if mask.rank in (2, 3):
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise Error(f"a mask of rank {mask.rank} is not supported")
    batch = query.size(0)
    has_starts = mask.size(0).equals(batch * 2)
    starts = b.concat(0, mask, mask).cut(0, batch, batch * 2).where(has_starts, 0)
    is_longer = b.op("Or", has_starts, mask.size(0).equals(batch * 3 + 2))
    # The Reshape refuses a mask of any other length.
    ends = mask.cut(0, 0, batch.where(is_longer, mask.size(0))).reshape(batch)
    return (keys < by_batch(ends)) & (keys >= by_batch(starts))


def _attend(
    b: Expander,
    heads: list[Value],
    past: list[Value | None],
    mask: Value | None,
    bias: Value | None,
) -> list[Value]:
    """The result, all keys, all values, and the scores before the softmax."""
    check_rank(4, past_key=past[0], past_value=past[1], attention_bias=bias)
    query, key, value = heads[0], b.concat(2, past[0], heads[1]), b.concat(2, past[1], heads[2])
    keys, penalty = key.size(2).indices(), None
    fill = b.attribute("mask_filter_value", -10000.0)
    if mask is not None:
        penalty = query.like(0).where(_visible(b, mask, query, keys), fill)
    if b.flag("unidirectional"):
        at = positions(query, key.size(2) - heads[1].size(2))
        # onnxruntime hides nothing from the last query, even if there are more keys than queries.
        at = at.where(positions(query, keys.like(1)) < query.size(2), key.size(2))
        penalty = (penalty or query.like(0)).where(keys <= at, float(np.finfo(np.float32).min))
    scores = scaled_scores(b, query, key).plus(bias.plus(penalty) if bias else penalty)
    return [merge_heads(b.op("Softmax", scores) @ value), key, value, scores]


def _self_attention(
    b: Expander,
    projected: Value,
    sizes: list[int],
    past: Value | None,
    mask: Value | None,
    bias: Value | None,
) -> Results:
    """`projected` holds the queries, keys and values side by side, and `past` stacks two."""
    b.only_default(do_rotary=0, past_present_share_buffer=0)
    check_rank(3, input=projected)
    check_shape("past", past, 2, None, None, None, None)
    count, width = b.count("num_heads"), projected.shape[2]
    if width is None:
        raise Error("the weights must have a known number of columns")
    sizes = sizes or [width // 3] * 3
    if len(sizes) != 3 or sum(sizes) != width or min(sizes) < 1:
        raise Error(f"{width} columns do not divide into queries, keys and values")
    bounds = pairwise(accumulate(sizes, initial=0))
    heads = [split_heads(projected.cut(2, *bound), count) for bound in bounds]
    cache = [past and past.pick(index) for index in range(2)]
    y, key, value, _ = _attend(b, heads, cache, mask, bias)
    return [y, b.concat(0, key.unsqueeze(0), value.unsqueeze(0)) if b.wants(1) else None]


@expansion
@in_float32
def attention(b: Expander) -> Results:
    """One product that gives queries, keys and values, then attention for each head."""
    x, weights, bias, mask, past, score_bias = b.operands(2, 4)
    b.only_default(rotary_embedding_dim=0)
    sizes = b.items("qkv_hidden_sizes", int)
    return _self_attention(b, (x @ weights).plus(bias), sizes, past, mask, score_bias)


@expansion
@in_float32
def quantized_attention(b: Expander) -> Results:
    """The same, where that product is a MatMulIntegerToFloat."""
    x, weights, bias, x_scale, scale, mask, x_zero_point, zero_point, past = b.operands(5, 4)
    operands = x, weights, x_scale, scale, x_zero_point, zero_point, bias
    return _self_attention(b, b.op("MatMulIntegerToFloat", *operands), [], past, mask, None)


@expansion
@in_float32
def multi_head_attention(b: Expander) -> Results:
    """Attention for each head of given queries, keys and values, each plus its part of a bias."""
    query, key, value, bias, mask, score_bias, *past = b.operands(3, 5)
    check_rank(3, query=query)
    check_rank(1, bias=bias)
    check_rank(4 if key.rank == 4 else 3, key=key, value=value)
    if (past[0] is None) != (past[1] is None) or (past[0] and key.rank == 4):
        raise Error("past_key and past_value go together, and with keys of rank 3")
    count, width = b.count("num_heads"), query.size(2)
    bounds = [(0, width), (width, width * 2), (width * 2,)]
    # Keys and values that come in heads are a cache, and hold their bias already.
    heads = [
        x if x.rank == 4 else split_heads(x.plus(bias and bias.cut(0, *bound)), count)
        for x, bound in zip((query, key, value), bounds, strict=True)
    ]
    return _attend(b, heads, past, mask, score_bias)
