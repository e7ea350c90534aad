"""`linalg.pack` and `linalg.unpack`, which cut a tensor into tiles and join them again."""

import math
from collections.abc import Sequence

import numpy as np

from .builder import MlirBuilder, Value, sizes_of
from .foreign import Foreign, reads
from .tensors import sliced


def _layout(op: Foreign, packed: Value) -> tuple[list[int], list[int]]:
    """The packed axes with each tile's after its outer one, and the sizes that they join to."""
    op.understood.add("static_inner_tiles")  # The packed tensor has their sizes.
    tiled: Sequence[int] = op.get("inner_dims_pos")
    sizes = sizes_of(packed)
    rank = len(sizes) - len(tiled)
    outer: Sequence[int] = op.get("outer_dims_perm", None) or range(rank)
    groups = [[outer.index(axis)] for axis in range(rank)]
    for index, axis in enumerate(tiled):
        groups[axis].append(rank + index)
    return sum(groups, list[int]()), [math.prod(sizes[axis] for axis in g) for g in groups]


@reads("linalg", "pack")
def _pack(b: MlirBuilder, op: Foreign) -> Value:
    (x,), (packed,), fill, _ = op.segments()
    order, sizes = _layout(op, packed)
    fill = fill or [b.undefined.element(op.dtype, f"{op.name}'s padding", b.location)]
    x = b.pad(x, [0] * len(sizes), np.subtract(sizes, sizes_of(x)).tolist(), *fill)
    x = b.reshape(x, [sizes_of(packed)[axis] for axis in order])
    return b.transpose(x, np.argsort(order).tolist())


@reads("linalg", "unpack")
def _unpack(b: MlirBuilder, op: Foreign) -> Value:
    packed, result = op.operands[:2]
    order, sizes = _layout(op, packed)
    x = b.reshape(b.transpose(packed, order), sizes)
    return sliced(b, x, (0,) * len(sizes), sizes_of(result), (1,) * len(sizes))
