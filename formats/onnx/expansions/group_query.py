"""onnxruntime's GroupQueryAttention."""

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import OpResult

from ....dialects.onnx.logic import OPEN
from ....errors import Error
from ...building.value import Value
from .builder import Expander, Results, check_rank, expansion, in_float32
from .heads import (
    by_batch,
    merge_heads,
    positions,
    scaled_scores,
    share_heads,
    soft_capped,
    split_heads,
)
from .rotary import angles_at, rotate


@expansion
@in_float32
def group_query_attention(b: Expander) -> Results:
    """Causal attention in which heads share keys and values.

    They join a cache that each sample fills to its own length. A quantized or a sliding cache is
    not expanded.
    """
    operands = b.operands(1, 11)
    b.require(5, 6)
    b.only_default(k_quant_type="NONE", v_quant_type="NONE", kv_cache_bit_width=0)
    b.only_default(sliding_window_cache=0)
    b.attribute("qk_norm_epsilon", 0.0)  # It goes with later operands, which are refused.
    query, key, value, past_key, past_value, last, total, cos, sin, at, bias, sink = operands
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise Error("keys and values must be given together")
    check_rank(4, past_key=past_key, past_value=past_value, attention_bias=bias)
    query, key, value = _heads(b, query, key, value)

    # A first prompt starts at 0 and is padded at its end. Later tokens end at the length.
    lengths, total = by_batch(last) + 1, total.cast(np.int64).reshape(1).pick(0)
    is_later = query.size(2) < total
    first = (lengths - query.size(2)).where(is_later, 0)
    # onnxruntime takes several later tokens only for one sample. No cache has a row -1.
    first = (first * 0 - 1).where(is_later & (query.size(2) > 1) & (query.size(0) > 1), first)
    places = positions(query, first)

    interleaved = b.flag("rotary_interleaved")
    if b.flag("do_rotary"):
        b.require(7, 8)
        turns = places.reshape(0, -1)
        if at is not None:  # Of a first prompt's positions, only the very first is read.
            turns = at.where(is_later, turns + at.reshape(-1).pick(0))
        cos, sin = angles_at(b, turns, cos, sin)
        query, key = (rotate(b, x, cos, sin, interleaved) for x in (query, key))

    caches = [
        _updated(b, past, new, first, places, total)
        for past, new in ((past_key, key), (past_value, value))
    ]
    key, value = (share_heads(b, cache.cut(2, 0, total), query) for cache in caches)
    scores = soft_capped(b, scaled_scores(b, query, key)).plus(bias and bias.cut(3, 0, total))
    slides_on = b.node.attributes.get("local_window_size", -1) != -1 and _is_plain(b, sink)
    visible = _visible(b, total.indices(), places, lengths, slides_on)
    weights = _softmax(b, scores.where(visible, float(np.finfo(np.float32).min)), sink)
    weights = weights.where(visible, 0) if slides_on else weights
    is_token = (places < lengths).reshape(0, -1, 1)
    results = [_defined_only(merge_heads(weights @ value), is_token), *caches]
    if stage := b.attribute("qk_output", 0):
        if stage not in (1, 2):
            raise Error(f"'qk_output' must be 0 to 2, not {stage}")
        results.append(scores.where(visible, 0) if stage == 1 else weights)
    return results


def _defined_only(x: Value, is_defined: Value) -> Value:
    """The padding's rows keep onnxruntime's values, but no other runtime owes those."""
    marked = x.where(is_defined, x)
    if isinstance(marked.data, OpResult):
        marked.data.op.attributes[OPEN] = UnitAttr()
    return marked


def _heads(b: Expander, query: Value, key: Value | None, value: Value | None) -> list[Value]:
    count, shared = b.count("num_heads"), b.count("kv_num_heads")
    if count % shared:
        raise Error(f"{count} heads cannot share {shared} heads of keys")
    if key and value:
        return [split_heads(query, count), split_heads(key, shared), split_heads(value, shared)]
    packed, end = split_heads(query, count + 2 * shared), count + shared
    return [packed.cut(1, 0, count), packed.cut(1, count, end), packed.cut(1, end)]


def _updated(
    b: Expander, past: Value | None, new: Value, first: Value, places: Value, total: Value
) -> Value:
    """The rows of `past` before `first`, then `new`, then zeros. The cache never shrinks."""
    past = past or new.cut(2, 0, 0)
    rows = b.op("Max", past.size(2), total)
    kept = past.pad(2, rows).where(rows.indices().unsqueeze(1) < first, 0)
    # A length that `past` and `new` cannot make up becomes an index that the run refuses.
    places = places.where((first >= 0) & (first <= past.size(2)), rows)
    return b.op("ScatterElements", kept, places.expand_as(new), new, axis=2)


def _is_plain(b: Expander, sink: Value | None) -> bool:
    """Whether onnxruntime takes its fast kernel, which differs only in a prompt's padding."""
    given = b.node.attributes
    extras = given.get("softcap"), given.get("qk_output"), given.get("smooth_softmax") == 1
    return b.half is None and sink is None and not any(extras)


def _visible(b: Expander, keys: Value, places: Value, lengths: Value, slides_on: bool) -> Value:
    """A window stops at a sample's last token, unless it `slides_on` until it holds none."""
    window = b.attribute("local_window_size", -1)
    if not b.flag("causal", True):
        if window != -1:
            raise Error("'local_window_size' needs causal attention")
        return keys < lengths
    if window == 0:
        raise Error("'local_window_size' = 0 is not supported")
    end = b.op("Min", places + 1, lengths)
    if window < 0:
        return keys < end
    return (keys < end) & (keys >= (places + 1 if slides_on else end) - window)


def _softmax(b: Expander, scores: Value, sink: Value | None) -> Value:
    """A sink is one more score for each head, whose weight is dropped."""
    if b.attribute("smooth_softmax", 0) != 1 and sink is None:
        return b.op("Softmax", scores)
    column = (sink or scores.like(0)).reshape(-1, 1, 1).expand_as(scores.cut(3, 0, 1))
    return b.op("Softmax", b.concat(3, column, scores)).cut(3, 1)
