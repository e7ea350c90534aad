"""A nest of loops as the axes of tensors: indexing by affine maps, and sums of products."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from xdsl.ir.affine import AffineDimExpr, AffineExpr

from ....dialects.tensors import dtype_of
from ....errors import Error
from ....numerics.arrays import Array, check_size, is_narrow_float
from ...building.bodies import Fill
from .builder import MlirBuilder, Sizes, Value, sizes_of

Access: TypeAlias = tuple[AffineExpr, ...]
"""The index along each axis, in terms of the loops' counters."""
_STEPS = {"ReduceSum": "Add", "ReduceProd": "Mul"}


class Field(NamedTuple):
    """A scalar for every iteration."""

    value: Value
    access: Access | None = None
    """Without one, the axes are the loops, in their order. Any may have size 1 and broadcast."""


def counters(*loops: int) -> Access:
    return tuple(map(AffineDimExpr, loops))


def loop_of(index: AffineExpr) -> int | None:
    return index.position if isinstance(index, AffineDimExpr) else None


def loops_in(access: Iterable[AffineExpr]) -> list[int]:
    return list(dict.fromkeys(loop for index in access for loop in sorted(index.used_dims())))


class Loops:
    def __init__(self, b: MlirBuilder, sizes: Sequence[int], first: Sequence[int] = ()) -> None:
        """The `first` loops are the leading axes, so that values are laid out as the result is."""
        self.b, self.sizes = b, sizes
        self.order = list(dict.fromkeys([*first, *range(len(sizes))]))

    def sizes_of(self, loops: Iterable[int]) -> Sizes:
        return tuple(self.sizes[loop] for loop in loops)

    def counter(self, loop: int) -> Field:
        return Field(self.b.constant(np.arange(self.sizes[loop]), np.int64), counters(loop))

    def loops(self, field: Field) -> list[int]:
        """Those that it varies with, in the order of its axes."""
        if field.access is not None:
            return [loop for loop in loops_in(field.access) if self.sizes[loop] != 1]
        pairs = zip(self.order, sizes_of(field.value), strict=False)
        return [loop for loop, size in pairs if size != 1]

    def places(self, access: Access, sizes: Sizes, loops: Sequence[int]) -> Array:
        """The place of the accessed element, counted in order, with one axis for each loop."""
        check_size(shape := self.sizes_of(loops), np.int64)
        grid = dict(zip(loops, np.indices(shape, np.int64, sparse=True), strict=True))
        values: Any = [grid.get(loop, 0) for loop in range(len(self.sizes))]
        place = np.zeros(shape, np.int64)
        for index, size in zip(access, sizes, strict=True):
            found = np.asarray(index.eval(values, ()))
            if place.size and (found.min() < 0 or found.max() >= size):
                raise Error(f"the index {index} leaves an axis of size {size}")
            place = place * size + found
        return np.asarray(place)

    def arranged(self, field: Field, loops: Sequence[int]) -> Value:
        """With one axis for each of `loops`, of size 1 where it does not vary."""
        b, (x, own) = self.b, self._gathered(field)
        if not {loop for loop in own if loop is not None and self.sizes[loop] != 1} <= set(loops):
            raise Error("a value varies with a loop that its result lacks")
        sizes = dict(zip(own, sizes_of(x), strict=True))
        varying = [loop for loop in own if loop is not None and sizes[loop] != 1]
        if varying != (wanted := [loop for loop in loops if loop in varying]):
            order = [own.index(loop) for loop in wanted]
            x = b.transpose(x, [*(i for i in range(len(own)) if i not in order), *order])
        return b.reshape(x, [sizes.get(loop, 1) for loop in loops])

    def spread(self, field: Field) -> Value:
        if field.access is None or not sizes_of(field.value):
            return field.value
        return self.arranged(field, self.order)

    def full(self, field: Field, loops: Sequence[int]) -> Value:
        return self.b.expand(self.arranged(field, loops), self.sizes_of(loops))

    def _gathered(self, field: Field) -> tuple[Value, list[int | None]]:
        """The elements that are read, and the loop of each axis. One of size 1 may have none."""
        b, x, access = self.b, field.value, field.access
        if access is None:
            sizes = zip(self.order, sizes_of(x), strict=False)
            return x, [loop if size != 1 else None for loop, size in sizes]
        if len(access) != len(shape := sizes_of(x)):
            raise Error(f"a map has {len(access)} results for a tensor of rank {len(shape)}")
        used = [self.loops(Field(x, (index,))) for index in access]
        if sum(map(len, used)) > len(every := self.loops(field)):  # Axes share a loop.
            return b("Gather", b.flat(x), self.places(access, shape, every)), [*every]
        own: list[int | None] = []
        for index, size, loops in zip(access, shape, used, strict=True):
            places = self.places((index,), (size,), loops)
            if places.ndim <= 1 and np.array_equal(places.ravel(), np.arange(size)):
                own += loops or [None]
            else:
                x = b("Gather", x, places, axis=len(own))
                own += loops
        return x, own

    def in_turn(
        self, starts: Sequence[Value], terms: Sequence[Field], kept: Sequence[int], step: Fill
    ) -> Sequence[Value]:
        """A Scan over the loops that are not kept. `step` takes the results so far, and the terms.

        All have one axis for each kept loop, and a term's may broadcast.
        """
        b, others = self.b, sorted(set(self.order) - set(kept))
        steps, rows = self.sizes_of(others), list[Value]()
        for term in terms:
            x = self.arranged(term, [*others, *kept])
            shape = sizes_of(x)[len(others) :]
            rows.append(b.reshape(b.expand(x, [*steps, *shape]), [math.prod(steps), *shape]))
        return b.scan([b.expand(x, self.sizes_of(kept)) for x in starts], rows, step)

    def _accumulate(self, op_type: str, factors: Sequence[Field], kept: Sequence[int]) -> Field:
        """A narrow float rounds after each term."""
        b = self.b

        def step(values: Sequence[Value]) -> list[Value]:
            total, *term = values
            return [b(op_type, total, b("Mul", *term) if term[1:] else term[0])]

        start = b.constant(int(op_type == "Mul"), dtype_of(factors[0].value))
        return Field(self.in_turn([start], factors, kept, step)[0], counters(*kept))

    def reduce(self, op_type: str, field: Field, kept: Sequence[int]) -> Field:
        if op_type in _STEPS and is_narrow_float(dtype_of(field.value)):
            return self._accumulate(_STEPS[op_type], [field], kept)
        others = [loop for loop in self.order if loop not in kept and self.sizes[loop] != 1]
        x = self.full(field, [*kept, *others])
        if others:
            x = self.b.reduce(op_type, x, range(len(kept), len(kept) + len(others)))
        return Field(x, counters(*kept))

    def contract(self, first: Field, second: Field, kept: Sequence[int]) -> Field:
        """The sum of their product over all other loops, as one matrix product."""
        if is_narrow_float(dtype_of(first.value)):
            return self._accumulate("Add", [first, second], kept)
        left, right = self.loops(first), self.loops(second)
        batch = [loop for loop in kept if loop in left and loop in right]
        rows, columns = ([d for d in kept if d in own and d not in batch] for own in (left, right))
        summed = [loop for loop in dict.fromkeys([*left, *self.order]) if loop not in kept]

        def matrices(field: Field, *groups: list[int]) -> Value:
            x = self.full(field, [loop for group in groups for loop in group])
            return self.b.reshape(x, [math.prod(self.sizes_of(group)) for group in groups])

        a, b = matrices(first, batch, rows, summed), matrices(second, batch, summed, columns)
        loops = [*batch, *rows, *columns]
        sums = self.b.reshape(self.b("MatMul", a, b), self.sizes_of(loops))
        return Field(sums, counters(*loops))


def reduced(b: MlirBuilder, op_type: str, x: Value, axis: int) -> Value:
    """Along one axis, which stays with size 1."""
    if op_type not in _STEPS or not is_narrow_float(dtype_of(x)):
        return b.reduce(op_type, x, [axis], keepdims=1)
    loops = Loops(b, sizes_of(x))
    kept = [loop for loop in loops.order if loop != loops.order[axis]]
    return loops.arranged(loops.reduce(op_type, Field(x), kept), loops.order)


def loop_sizes(count: int, fields: Iterable[Field]) -> list[int]:
    """Each loop runs over the first axis that its counter indexes alone."""
    sizes: dict[int | None, int] = {}
    for value, access in fields:
        for index, size in zip(cast(Access, access), sizes_of(value), strict=True):
            if sizes.setdefault(loop := loop_of(index), size) != size and loop is not None:
                raise Error(f"loop {loop} has both {sizes[loop]} and {size} iterations")
    if missing := set(range(count)) - sizes.keys():
        raise Error(f"no operand gives the size of loop {min(missing)}")
    return [sizes[loop] for loop in range(count)]
