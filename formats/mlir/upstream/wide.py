"""Integers of more than 64 bits, as tuples of 32-bit limbs, the lowest first."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ....errors import Error
from .builder import MlirBuilder, Value
from .foreign import Foreign, width_of

Limbs: TypeAlias = tuple[Value, ...]
"""Each is held in uint64, so that a product of two fits with its carries."""
_BITS, _MASK = 32, 2**32 - 1


def read(b: MlirBuilder, op: Foreign) -> Any:
    name, width = op.name.removeprefix("arith."), width_of(op.type)
    if any(w > 64 and w % _BITS for w in map(width_of, (*op.op.operand_types, op.type))):
        raise Error("an integer beyond 64 bits must have a multiple of 32")
    x: Any = op.operands[0] if op.operands else None
    match name:
        case "constant":
            parts = (op.get("value") >> start & _MASK for start in range(0, width, _BITS))
            return tuple(b.constant(part, np.uint64) for part in parts)
        case "extsi" | "extui":
            return _extend(b, x, width_of(op.op.operands[0].type), width, name == "extsi")
        case "trunci" if width > 64:
            return x[: width // _BITS]
        case "trunci":
            return b.wrap(b("BitwiseOr", x[0], b.shift_left(x[1], _BITS)), width, op.dtype)
        case "select":
            return _choose(b, *op.operands)
        case "addi":
            return _carry(b, [b("Add", *pair) for pair in zip(*op.operands, strict=True)])
        case "subi":
            return _subtract(b, *op.operands)
        case "muli":
            return _multiply(b, *op.operands)
        case "andi" | "ori" | "xori":
            op_type = f"Bitwise{name[:-1].title()}"
            return tuple(b(op_type, *pair) for pair in zip(*op.operands, strict=True))
        case "shli" | "shrsi" | "shrui":
            return _shift(b, name, x, op.operands[1][0])
        case "maxsi" | "minsi":
            pair = op.operands if name == "minsi" else op.operands[::-1]
            return _choose(b, _is_less(b, *op.operands), *pair)
        case _:
            raise Error(f"{op.name} is not supported beyond 64 bits")


def _sign(b: MlirBuilder, x: Limbs) -> Value:
    """A limb of ones if it is negative."""
    return b("Mul", b.shift_right(x[-1], _BITS - 1), _MASK)


def _extend(b: MlirBuilder, x: Value | Limbs, width: int, to: int, is_signed: bool) -> Limbs:
    if not isinstance(x, tuple):
        bits = b.cast(
            b.cast(b.signed(x), np.int64) if is_signed else b.unsigned(x, width), np.uint64
        )
        x = (b("BitwiseAnd", bits, _MASK), b.shift_right(bits, _BITS))
    fill = _sign(b, x) if is_signed else b.constant(0, np.uint64)
    return (*x, *[fill] * (to // _BITS - len(x)))


def _choose(b: MlirBuilder, condition: Value, x: Limbs, y: Limbs) -> Limbs:
    return tuple(b("Where", condition, *pair) for pair in zip(x, y, strict=True))


def _carry(b: MlirBuilder, sums: Sequence[Value], carry: Value | int = 0) -> Limbs:
    limbs: list[Value] = []
    for part in sums:
        limbs.append(b("BitwiseAnd", total := b("Add", part, carry), _MASK))
        carry = b.shift_right(total, _BITS)
    return tuple(limbs)


def _subtract(b: MlirBuilder, x: Limbs, y: Limbs) -> Limbs:
    return _carry(b, [b("Add", p, b("Sub", _MASK, q)) for p, q in zip(x, y, strict=True)], 1)


def _is_less(b: MlirBuilder, x: Limbs, y: Limbs) -> Value:
    difference = _subtract(b, (*x, _sign(b, x)), (*y, _sign(b, y)))
    return b.cast(_sign(b, difference), np.bool_)


def _multiply(b: MlirBuilder, x: Limbs, y: Limbs) -> Limbs:
    columns: list[list[Value]] = [[] for _ in range(len(x) + 1)]
    for i, first in enumerate(x):
        for j, second in enumerate(y[: len(x) - i]):
            columns[i + j].append(b("BitwiseAnd", product := b("Mul", first, second), _MASK))
            columns[i + j + 1].append(b.shift_right(product, _BITS))
    return _carry(b, [reduce(lambda p, q: b("Add", p, q), column) for column in columns[:-1]])


def _shift(b: MlirBuilder, name: str, x: Limbs, amount: Value) -> Limbs:
    """By whole limbs, and then by the rest."""
    is_left = name == "shli"
    fill = _sign(b, x) if name == "shrsi" else b.constant(0, np.uint64)
    whole, rest = b("Div", amount, _BITS), b("Mod", amount, _BITS)
    x = x[::-1] if is_left else x
    for count in range(1, len(x)):
        x = _choose(b, b("GreaterOrEqual", whole, count), (*x[1:], fill), x)
    limbs: list[Value] = []
    for limb, following in zip(x, (*x[1:], fill), strict=True):
        low, high = (following, limb) if is_left else (limb, following)
        pair = b("BitwiseOr", low, b.shift_left(high, _BITS))
        moved = b.shift_right(pair, b("Sub", _BITS, rest) if is_left else rest)
        limbs.append(b("BitwiseAnd", moved, _MASK))
    return tuple(limbs[::-1] if is_left else limbs)
