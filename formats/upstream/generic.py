"""The body of a structured op, run once on whole tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ...dialects.tensors import dtype_of
from ...errors import Error
from .builder import Builder, Value, sizes_of
from .foreign import READERS, Foreign, held_as, op_name, width_of
from .loops import Access, Field, Loops, loop_of, loop_sizes, loops_in
from .scalars import read_scalar

_COMBINERS = {
    "addf": "Sum",
    "addi": "Sum",
    "mulf": "Prod",
    "muli": "Prod",
    "maximumf": "Max",
    "maxsi": "Max",
    "maxui": "Max",
    "minimumf": "Min",
    "minsi": "Min",
    "minui": "Min",
}
_SCATTERS = {"addf": "add", "addi": "add", "mulf": "mul", "muli": "mul"}


def element_at(b: Builder, x: Value, position: Sequence[Value]) -> Value:
    """An index that leaves its axis is an error when the op runs."""
    place = b.constant(0, np.int64)
    is_inside = b.constant(True)
    for index, size in zip(position, sizes_of(x), strict=True):
        place = b("Add", b("Mul", place, size), index)
        is_inside = b("And", is_inside, b("Less", b.unsigned(index), size))
    return b("Gather", b.flat(x), b("Where", is_inside, place, math.prod(sizes_of(x))))


class Body:
    def __init__(self, loops: Loops, block: Block, arguments: Iterable[Field]) -> None:
        self.b, self.loops, self.block = loops.b, loops, block
        self._fields: dict[SSAValue, Field] = dict(zip(block.args, arguments, strict=False))
        self.yielded = list(cast(Operation, block.last_op).operands)

    def needed(self, values: Iterable[SSAValue]) -> tuple[list[Operation], set[SSAValue]]:
        """The ops that compute `values`, and all that they read."""
        live, ops = set(values), list[Operation]()
        for op in reversed(self.block.ops):
            if not live.isdisjoint(op.results):
                if op.regions:
                    raise Error(f"{op_name(op)} is not supported in its body")
                ops.append(op)
                live.update(op.operands)
        return ops[::-1], live

    def field(self, value: SSAValue) -> Field:
        for op in self.needed([value])[0]:
            if op.results[0] not in self._fields:
                self._fields[op.results[0]] = self.apply(op, list(map(self._known, op.operands)))
        return self._known(value)

    def _known(self, value: SSAValue) -> Field:
        return self._fields.get(value) or Field(self.b.lookup(value))

    def apply(self, op: Operation, operands: Sequence[Field]) -> Field:
        name, loops = op_name(op), self.loops
        if len(op.results) != 1:
            raise Error(f"{name} is not supported in its body")
        if name == "linalg.index":
            return loops.counter(Foreign(op, []).get("dim"))
        if name.startswith("torch_c.to_"):  # A number from outside the loops.
            return Field(READERS[name](self.b, Foreign(op, [operands[0].value])))
        if name == "tensor.dim":
            return Field(self.b.size(operands[0].value, operands[1].value))
        if name == "tensor.extract":
            position = [loops.spread(index) for index in operands[1:]]
            return Field(element_at(self.b, operands[0].value, position))
        if name == "affine.apply":
            return self._affine(Foreign(op, []).get("map"), operands)
        # Work on an operand comes before its windows are cut out, since they repeat its elements.
        is_wide = any(width_of(type) > 64 for type in (*op.operand_types, *op.result_types))
        tensors = [] if is_wide else [x for x in operands if sizes_of(x.value)]
        if len({(x.access, sizes_of(x.value)) for x in tensors}) == 1:
            values, access = [x.value for x in operands], tensors[0].access
        else:
            values, access = list(map(loops.spread, operands)), None
        return Field(read_scalar(self.b, Foreign(op, values)), access)

    def _affine(self, affine: Any, operands: Sequence[Field]) -> Field:
        numbers = [self.b.known(self.loops.spread(x)) for x in operands]
        if any(x is None for x in numbers):
            raise Error("affine.apply is supported only on the loops' counters and constants")
        found: Any = affine.eval(numbers[: affine.num_dims], numbers[affine.num_dims :])
        return Field(self.b.constant(found[0], np.int64))


def read_loops(b: Builder, op: Foreign, count: int, accesses: Sequence[Access]) -> list[Any]:
    """A structured op of `count` loops. The last operands are what its results start from."""
    fields = [Field(*pair) for pair in zip(op.operands, accesses, strict=True)]
    inputs, outputs = fields[: -len(op.op.results)], fields[-len(op.op.results) :]
    loops = Loops(b, loop_sizes(count, fields), loops_in(accesses[len(inputs)]))
    if 0 in loops.sizes:
        return [output.value for output in outputs]
    body = Body(loops, op.op.regions[0].block, fields)
    states = body.block.args[len(inputs) :]
    results: list[Any] = []
    for index, (output, new) in enumerate(zip(outputs, body.yielded, strict=True)):
        state = states[index] if states else None
        if len(outputs) > 1 and not op.op.results[index].uses:
            results.append(output.value)
        elif (found := _at_once(body, output, new, state, states)) is not None:
            results.append(found)
        else:
            return _in_turn(body, outputs, states)
    return results


def _kept(loops: Loops, output: Field) -> list[int] | None:
    """The loop of each axis that has one, if every iteration of those has its own element."""
    access = cast(Access, output.access)
    kept = [loop for loop in map(loop_of, access) if loop is not None]
    is_plain = math.prod(loops.sizes_of(kept)) == math.prod(sizes_of(output.value))
    return kept if is_plain and len(set(kept)) == len(kept) else None


def _stored(loops: Loops, field: Field, output: Field, kept: Sequence[int]) -> Value:
    return loops.b.reshape(loops.full(field, kept), sizes_of(output.value))


def _at_once(
    body: Body, output: Field, new: SSAValue, state: SSAValue | None, states: Sequence[SSAValue]
) -> Value | None:
    """The result, unless its iterations must run in order."""
    b, loops = body.b, body.loops
    if (kept := _kept(loops, output)) is None:
        return _scattered(body, output, new, state, states)
    if math.prod(loops.sizes_of(kept)) == math.prod(loops.sizes):
        return _stored(loops, body.field(new), output, kept)
    if (found := _combined_with(body, new, state, states)) is None:
        return None
    (name, term), combiner = found, cast(Operation, new.owner)
    if name not in _COMBINERS or held_as(new.type) == np.bool_:
        return None
    product = cast(Operation, term.owner)
    is_inside = product.parent is body.block
    if _COMBINERS[name] == "Sum" and is_inside and op_name(product) == f"arith.mul{name[-1]}":
        first, second = map(body.field, product.operands)
        total = loops.contract(first, second, kept)
    else:
        x, access = body.field(term)
        x = b.unsigned(x, width_of(new.type)) if name.endswith("ui") else x
        total = loops.reduce(f"Reduce{_COMBINERS[name]}", Field(x, access), kept)
    operands = [output.value, b.cast(_stored(loops, total, output, kept), dtype_of(output.value))]
    return read_scalar(b, Foreign(combiner, operands))


def _combined_with(
    body: Body, new: SSAValue, state: SSAValue | None, states: Sequence[SSAValue]
) -> tuple[str, SSAValue] | None:
    """The op that joins the running result with a term that does not read it, and that term."""
    op = new.owner
    if not isinstance(op, Operation) or len(op.operands) != 2 or state not in op.operands:
        return None
    term = op.operands[op.operands[0] is state]
    is_free = body.needed([term])[1].isdisjoint(states)
    return (op_name(op).removeprefix("arith."), term) if is_free else None


def _scattered(
    body: Body, output: Field, new: SSAValue, state: SSAValue | None, states: Sequence[SSAValue]
) -> Value:
    loops = body.loops
    places = loops.places(cast(Access, output.access), sizes_of(output.value), loops.order)
    reduction = "none"
    if np.unique(places).size < places.size:
        name, new = _combined_with(body, new, state, states) or ("", new)
        if not (reduction := _SCATTERS.get(name)):
            raise Error("iterations that write the same element must add or multiply")
    return body.b.scatter(output.value, places, loops.full(body.field(new), loops.order), reduction)


def _in_turn(body: Body, outputs: Sequence[Field], states: Sequence[SSAValue]) -> list[Value]:
    """A Scan over the reducing loops, such as an argmax needs. Each step does all the others."""
    b, loops, kept = body.b, body.loops, _kept(body.loops, outputs[0])
    if kept is None or any(_kept(loops, output) != kept for output in outputs):
        raise Error("results that depend on each other must have the same map")
    ops, dependent = list[Operation](), set(states)
    for op in body.needed(body.yielded)[0]:
        if not dependent.isdisjoint(op.operands):
            ops.append(op)
            dependent.update(op.results)
    read = [*(value for op in ops for value in op.operands), *body.yielded]
    terms = [value for value in dict.fromkeys(read) if value not in dependent]
    reducing, shape = sorted(set(loops.order) - set(kept)), loops.sizes_of(kept)
    steps = math.prod(loops.sizes_of(reducing))
    fields = [*map(body.field, terms), loops.counter(reducing[0])]
    rows = [b.reshape(loops.full(field, [*reducing, *kept]), [steps, *shape]) for field in fields]

    def step(arguments: Sequence[Value]) -> list[Value]:
        values = dict(zip([*states, *terms], arguments, strict=False))
        get: Callable[[SSAValue], Value] = values.__getitem__
        for op in ops:
            values[op.results[0]] = read_scalar(b, Foreign(op, list(map(get, op.operands))))
        return [b.expand(get(value), shape) for value in body.yielded]

    results = b.scan([b.reshape(output.value, shape) for output in outputs], rows, step)
    return [b.reshape(x, sizes_of(y.value)) for x, y in zip(results, outputs, strict=True)]
