"""The node that is being expanded, and the ops that replace it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from xdsl.ir import SSAValue

from ....errors import Error
from ....numerics.arrays import Array, DType, compatible, format_shape
from ..emit import Emitter
from ..node import Node
from .value import Value

T = TypeVar("T")


class Builder:
    """Hands out a node's operands and attributes, and appends the ops that replace it."""

    def __init__(self, node: Node, emit: Emitter) -> None:
        self.node, self._emit = node, emit
        self.unread = dict(node.attributes)
        self.half: DType | None = None
        """What the operands were, if `in_float32` has widened them."""

    def operands(self, required: int, optional: int = 0) -> list[Any]:
        """A `Value` for each, or `None` for an optional one that is left out."""
        given, count = self.node.operands, required + optional
        if any(operand is not None for operand in given[count:]):
            raise Error(f"more than {count} operands are not supported")
        self.require(*range(required))
        padded = [*given, *[None] * count][:count]
        return [None if operand is None else Value(self, operand) for operand in padded]

    def require(self, *indices: int) -> None:
        for index in indices:
            if index >= len(self.node.operands) or self.node.operands[index] is None:
                raise Error(f"operand {index} is missing")

    def attribute(self, name: str, default: T) -> T:
        """It must have the type of its default."""
        value = self.unread.pop(name, default)
        if type(value) is not type(default):
            raise Error(f"'{name}' must be of type {type(default).__name__}, not {value!r:.60}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        """Runtimes disagree on whether any value but 1 is true."""
        if (value := self.attribute(name, int(default))) not in (0, 1):
            raise Error(f"'{name}' must be 0 or 1, not {value}")
        return bool(value)

    def items(self, name: str, kind: type[T]) -> list[T]:
        values = self.attribute(name, list[Any]())
        if not all(isinstance(value, kind) for value in values):
            raise Error(f"'{name}' must be a list of {kind.__name__}")
        return values

    def count(self, name: str) -> int:
        if (value := self.attribute(name, 0)) < 1:
            raise Error(f"'{name}' must be given, and be positive")
        return value

    def only_default(self, **defaults: Any) -> None:
        for name, default in defaults.items():
            if (value := self.attribute(name, default)) != default:
                raise Error(f"'{name}' = {value} is not supported")

    def rest(self) -> dict[str, Any]:
        """The attributes that are left, for an op that will judge them."""
        rest, self.unread = self.unread, {}
        return rest

    def wants(self, result: int) -> bool:
        return any(declared.used for declared in self.node.declared[result : result + 1])

    def op(self, op_type: str, /, *operands: Value | Array | None, **attributes: Any) -> Value:
        return Value(self, self._emit(op_type, *map(_data, operands), **attributes))

    def ops(
        self, op_type: str, count: int, /, *operands: Value | None, **attributes: Any
    ) -> list[Value]:
        """The first `count` results of an op."""
        results = self._emit.all(op_type, count, *map(_data, operands), **attributes)
        return [Value(self, result) for result in results]

    def concat(self, axis: int, *parts: Value | None) -> Value:
        given = [part for part in parts if part is not None]
        return given[0] if len(given) == 1 else self.op("Concat", *given, axis=axis)

    def vector(self, *elements: Value | int) -> Value:
        """Scalars as one int64 vector."""
        known = [e.constant if isinstance(e, Value) else e for e in elements]
        if all(element is not None for element in known):
            return Value(self, np.array(known, np.int64))
        parts = [
            self.vector(element) if constant is not None else cast(Value, element).unsqueeze(0)
            for element, constant in zip(elements, known, strict=True)
        ]
        return self.concat(0, *parts)

    def scan(
        self,
        step: Callable[[list[Value]], list[Value]],
        states: Sequence[Value],
        sequences: Sequence[Value],
    ) -> list[Value]:
        """`step` takes the states and a row of each sequence, and gives states and rows."""

        def body(arguments: Sequence[SSAValue]) -> list[SSAValue]:
            return list(map(self.emitted, step([Value(self, value) for value in arguments])))

        carried, scanned = (list(map(self.emitted, values)) for values in (states, sequences))
        return [Value(self, result) for result in self._emit.scan(carried, scanned, body)]

    def emitted(self, value: Value | None) -> SSAValue:
        """A result that nothing reads is `None`, and an empty constant stands in for it."""
        data = np.zeros(0, np.float32) if value is None else value.data
        return data if isinstance(data, SSAValue) else self._emit("Constant", value=data)


def _data(operand: Value | Array | None) -> SSAValue | Array | None:
    return operand.data if isinstance(operand, Value) else operand


def check_rank(rank: int, **operands: Value | None) -> None:
    for name, operand in operands.items():
        if operand is not None and operand.rank != rank:
            raise Error(f"'{name}' must have rank {rank}, not {operand.rank}")


def check_shape(name: str, operand: Value | None, *shape: int | None) -> None:
    if operand is not None and not compatible(operand.shape, shape):
        found, wanted = format_shape(operand.shape), format_shape(shape)
        raise Error(f"'{name}' must have shape {wanted}, not {found}")


Results = Sequence[Value | None]


def expansion(expand: Callable[[Builder], Results]) -> Callable[[Node, Emitter], list[SSAValue]]:
    """Makes a rewrite, which refuses any attribute that `expand` has not read."""

    @wraps(expand)
    def rewrite(node: Node, emit: Emitter) -> list[SSAValue]:
        builder = Builder(node, emit)
        results = expand(builder)[: len(node.declared)]
        if builder.unread:
            raise Error(f"unknown attribute '{min(builder.unread)}'")
        for index, result in enumerate(results):
            if result is None and builder.wants(index):
                raise Error(f"result {index} is not supported")
        return [builder.emitted(result) for result in results]

    return rewrite


def in_float32(expand: Callable[[Builder], Results]) -> Callable[[Builder], Results]:
    """Half precision is widened first and rounded last, so no step between overflows or rounds."""

    @wraps(expand)
    def widened(b: Builder) -> Results:
        operands = b.operands(0, len(b.node.operands))
        wide = [operand and operand.widened() for operand in operands]
        b.half = next((x.dtype for x, y in zip(operands, wide, strict=True) if x is not y), None)
        b.node = replace(b.node, operands=list(map(_data, wide)))
        results = expand(b)[: len(b.node.declared)]
        if b.half is None:
            return results
        return [y.cast(b.half) if y and y.dtype == np.float32 else y for y in results]

    return widened
