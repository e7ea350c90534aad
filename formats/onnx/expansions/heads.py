"""The steps that all kinds of attention share. Heads are `[batch, head, token, size]`."""

import math

import numpy as np

from ....errors import Error
from ...building.value import Value
from .builder import Expander, check_rank


def split_heads(x: Value, heads: Value | int) -> Value:
    check_rank(3, input=x)
    # An empty sequence leaves -1 undecided.
    size = x.size(2) // heads
    return x.reshape(0, 0, heads, size).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).reshape(0, 0, x.size(1) * x.size(3))


def share_heads(b: Expander, x: Value, query: Value) -> Value:
    """Each head of keys or values, repeated for its group of the query's heads."""
    if x.shape[1] is not None and x.shape[1] == query.shape[1]:
        return x
    repeats = b.vector(1, 1, query.size(1) // x.size(1), 1, 1)
    return b.op("Expand", x.unsqueeze(2), repeats).reshape(0, query.size(1), x.size(2), x.size(3))


def scale_of(b: Expander, query: Value, scale: float | None) -> Value:
    """By default one over the root of the heads' size, as float32."""
    if scale is not None:
        return Value(b, np.array(scale, np.float32))
    if size := query.shape[3]:
        return Value(b, np.array(1 / math.sqrt(size), np.float32))
    return b.op("Reciprocal", b.op("Sqrt", query.size(3).cast(np.float32)))


def scaled_scores(b: Expander, query: Value, key: Value) -> Value:
    """To onnxruntime's own ops, a `scale` of 0 is the default."""
    scale = scale_of(b, query, b.attribute("scale", 0.0) or None)
    return (query @ key.transpose(0, 1, 3, 2)) * scale.cast(query.dtype)


def soft_capped(b: Expander, scores: Value) -> Value:
    if not (cap := b.attribute("softcap", 0.0)) >= 0:
        raise Error(f"'softcap' must not be {cap:g}")
    return b.op("Tanh", scores / cap) * cap if cap > 0 else scores


def positions(query: Value, first: Value) -> Value:
    """Where each query stands among the keys: a column. `first` may vary by batch."""
    return query.size(2).indices().unsqueeze(1) + first


def by_batch(lengths: Value) -> Value:
    """One integer for each sample, to broadcast against the scores."""
    return lengths.cast(np.int64).reshape(-1, 1, 1, 1)
