"""Moving codes into and out of vectors, with the instructions that x86 has for it."""

from collections.abc import Sequence

import numpy as np

from .ir import Pointer, Value, type_of
from .jit import Processor

SEGMENT = 16
"""x86 packs and interleaves within segments of so many bytes."""


def joined(vectors: Sequence[Value]) -> Value:
    lanes = sum(vector.type.lanes for vector in vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.pick([*range(2 * a.type.lanes)], b) for a, b in pairs]
    return vectors[0].pick([*range(lanes)])


def interleaved(a: Value, b: Value) -> list[Value]:
    """The lower halves of the segments of both in turns, and then the upper halves."""
    lanes, half = a.type.lanes, SEGMENT // a.type.dtype.itemsize // 2
    lower = [i + source for i in range(lanes) if i // half % 2 == 0 for source in (0, lanes)]
    return [a.pick([lane + start for lane in lower], b) for start in (0, half)]


def packed_order(lanes: int) -> list[int]:
    """The byte that `packed` makes of each lane of four vectors."""
    return [i // 4 * SEGMENT + 4 * vector + i % 4 for vector in range(4) for i in range(lanes)]


def packed(vectors: Sequence[Value]) -> Value:
    """Four int32 vectors saturated to uint8, in `packed_order`."""
    code, lanes = vectors[0].code, vectors[0].type.lanes
    if not (name := {16: "avx512.{}.512", 8: "avx2.{}"}.get(lanes)):
        return joined(vectors).at_least(0).at_most(255).to(np.uint8)
    words = (
        code.call(f"llvm.x86.{name.format('packssdw')}", type_of(np.int16, 2 * lanes), *pair)
        for pair in (vectors[:2], vectors[2:])
    )
    return code.call(f"llvm.x86.{name.format('packuswb')}", type_of(np.uint8, 4 * lanes), *words)


def narrowed(vectors: Sequence[Value]) -> Value:
    """Up to four int32 vectors saturated to uint8, one after the other."""
    lanes = vectors[0].type.lanes
    return packed(([*vectors] * 4)[:4]).pick(packed_order(lanes)[: len(vectors) * lanes])


def truncated(x: Value) -> Value:
    """Float32 as int32. A value that is far out of range becomes some multiple of 2^30."""
    type = type_of(np.int32, x.type.lanes)
    if type.lanes == 16:
        every_lane, as_usual = x.code.constant(-1, type_of(np.int16)), x.code.index(4).to(np.int32)
        name = "llvm.x86.avx512.mask.cvttps2dq.512"
        return x.code.call(name, type, x, x.code.constant(0, type), every_lane, as_usual)
    if type.lanes == 8:
        return x.code.call("llvm.x86.avx.cvtt.ps2dq.256", type, x)
    return x.at_least(-(2.0**30)).at_most(2.0**30).to(np.int32)


def store_first(processor: Processor, values: Value, target: Pointer, count: Value) -> None:
    """The first `count` lanes, of at most 64."""
    if processor.has_masks:
        return _store_masked(values, target, count)
    with values.code.when(count >= values.type.lanes):
        target.store(values)
    with values.code.when(count < values.type.lanes, likely=False):
        _store_masked(values, target, count)


def _store_masked(values: Value, target: Pointer, count: Value) -> None:
    code, lanes = values.code, values.type.lanes
    values = values.pick([i % lanes for i in range(1 << (lanes - 1).bit_length())])
    type = type_of(np.int8, values.type.lanes)
    mask = Value(code, type, type.raw([*range(type.lanes)])) < count.to(np.int8)
    code.call(f"llvm.masked.store.{values.type.suffix}.p0", None, values, target, mask)
