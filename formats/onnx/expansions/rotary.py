"""Rotary position embeddings."""

from ....errors import Error
from ...building.value import Value
from .builder import Expander, Results, check_rank, expansion
from .heads import merge_heads, split_heads


def rotate(b: Expander, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns pairs of the leading elements of `[batch, head, token, size]`.

    `cos` and `sin` are `[batch, token, pair]`.
    """
    pairs = cos.size(2)
    cos, sin = cos.cast(x.dtype).unsqueeze(1), sin.cast(x.dtype).unsqueeze(1)
    if interleaved:
        pairs_last = x.cut(3, 0, pairs * 2).reshape(0, 0, 0, pairs, 2)
        real, imaginary = pairs_last.cut(4, 0, 1), pairs_last.cut(4, 1, 2)
        cos, sin = cos.unsqueeze(4), sin.unsqueeze(4)
    else:
        real, imaginary = x.cut(3, 0, pairs), x.cut(3, pairs, pairs * 2)
    turned = b.concat(-1, real * cos - imaginary * sin, imaginary * cos + real * sin)
    if interleaved:
        turned = turned.reshape(0, 0, 0, pairs * 2)
    if x.shape[3] is not None and turned.shape[3] == x.shape[3]:
        return turned
    return b.concat(3, turned, x.cut(3, pairs * 2))


def angles_at(b: Expander, positions: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    check_rank(2, position_ids=positions, cos_cache=cos, sin_cache=sin)
    return b.op("Gather", cos, positions), b.op("Gather", sin, positions)


def _embedded(b: Expander, x: Value, heads: Value | int, cos: Value, sin: Value) -> Value:
    check_rank(3, cos_cache=cos, sin_cache=sin)
    if x.rank not in (3, 4):
        raise Error(f"the input must have rank 3 or 4, not {x.rank}")
    split = x if x.rank == 4 else split_heads(x, heads)
    width, pairs = b.attribute("rotary_embedding_dim", 0) or split.shape[3], cos.shape[2]
    if width is not None and pairs is not None and width != 2 * pairs:
        raise Error(f"the caches must have {width / 2:g} columns, not {pairs}")
    y = rotate(b, split, cos, sin, b.flag("interleaved"))
    return y if x.rank == 4 else merge_heads(y)


@expansion
def rotary_embedding(b: Expander) -> Results:
    """Pairs of each head's elements, turned by the angles of their token's position."""
    x, cos, sin, positions = b.operands(3, 1)
    heads = b.count("num_heads") if x.rank == 3 else b.attribute("num_heads", 0)
    if positions is not None:
        cos, sin = angles_at(b, positions, cos, sin)
    return [_embedded(b, x, heads, cos, sin)]


@expansion
def microsoft_rotary_embedding(b: Expander) -> Results:
    """The same. A single position is that of the first token."""
    x, positions, cos, sin = b.operands(4)
    b.only_default(scale=1.0, is_packed_batching=0)
    check_rank(2, cos_cache=cos)
    if x.rank < 3:
        raise Error(f"the input must have rank 3 or 4, not {x.rank}")
    if positions.rank < 2:
        positions = (positions.reshape(1) + x.size(-2).indices()).unsqueeze(0)
    heads = b.attribute("num_heads", 0)
    if x.rank == 3 and not heads:
        heads = x.size(2) // (cos.size(1) * 2)
    cos, sin = angles_at(b, positions, cos, sin)
    return [_embedded(b, x.widened(), heads, cos, sin).cast(x.dtype)]
