"""`arith` and `math`. Operands broadcast, so one op serves every iteration of a loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import bit_width
from . import wide
from .builder import Builder, Value
from .foreign import READERS, Foreign, held_as, reads, width_of

_SAME = {
    "arith": "addf Add  subf Sub  mulf Mul  divf Div  negf Neg  maximumf Max  minimumf Min",
    "math": "absf Abs  floor Floor  ceil Ceil  roundeven Round  sqrt Sqrt  exp Exp  expm1 Expm1  "
    "log Log  log1p Log1p  erf Erf  tanh Tanh  sin Sin  cos Cos  tan Tan  asin Asin  acos Acos  "
    "atan Atan  sinh Sinh  cosh Cosh  asinh Asinh  acosh Acosh  atanh Atanh  powf Pow  fpowi Pow  "
    "isnan IsNaN  isinf IsInf",
}


def register_same(dialect: str, pairs: str) -> None:
    """Ops that mean what an `onnx` op does, as pairs of names."""

    def read(op_type: str, b: Builder, op: Foreign) -> Value:
        return b(op_type, *op.operands)

    for name, op_type in map(str.split, pairs.split("  ")):
        reads(dialect, name)(partial(read, op_type))


for _dialect, _pairs in _SAME.items():
    register_same(_dialect, _pairs)


def read_scalar(b: Builder, op: Foreign) -> Any:
    types = (*op.op.operand_types, *op.op.result_types)
    if any(width_of(type) > 64 for type in types):
        return wide.read(b, op)
    if not op.name.startswith(("arith.", "math.", "tosa.apply_scale")) or op.name not in READERS:
        raise Error(f"{op.name} is not supported in its body")
    return READERS[op.name](b, op)


@reads("arith", "constant")
def _constant(b: Builder, op: Foreign) -> Value:
    return b.constant(op.get("value"), op.dtype)


@reads("arith", "select")
def _select(b: Builder, op: Foreign) -> Value:
    return b("Where", *op.operands)


# Floats


def ignoring_nan(b: Builder, op_type: str, x: Value, y: Value) -> Value:
    return b("Where", b("IsNaN", x), y, b("Where", b("IsNaN", y), x, b(op_type, x, y)))


def _truncate(b: Builder, x: Value) -> Value:
    return b("Where", b("Less", x, 0), b("Ceil", x), b("Floor", x))


def _round_away(b: Builder, x: Value) -> Value:
    whole = _truncate(b, x)
    is_far = b("GreaterOrEqual", b("Abs", b("Sub", x, whole)), 0.5)
    return b("Where", is_far, b("Add", whole, b("Sign", x)), whole)


def _copy_sign(b: Builder, x: Value, y: Value) -> Value:
    is_negative = b("Less", b.bitcast(y, f"int{bit_width(dtype_of(y))}"), 0)
    return b("Where", is_negative, b("Neg", size := b("Abs", x)), size)


def _fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    """The product is exact in float64, and a sum that is rounded to odd rounds only once."""
    if (addend := b.known(z)) is not None and not addend.any():
        return b("Add", b("Mul", x, y), z)
    if (dtype := dtype_of(x)).itemsize > 4:
        raise Error("it is not supported on f64")
    x, y, z = (b.cast(value, np.float64) for value in (x, y, z))
    total = b("Add", product := b("Mul", x, y), z)
    part = b("Sub", total, product)
    error = b("Add", b("Sub", product, b("Sub", total, part)), b("Sub", z, part))
    outward = b("Mul", b("Sign", error), b("Sign", total))
    step = b.cast(b("Where", b("IsNaN", outward), 0, outward), np.int64)
    bits = b.bitcast(total, np.int64)
    odd = b("Add", bits, b("Mul", step, b("Sub", 1, b("BitwiseAnd", bits, 1))))
    return b.cast(b.bitcast(odd, np.float64), dtype)


def _remainder(b: Builder, x: Value, y: Value) -> Value:
    return b("Mod", x, y, fmod=1)


_UNARY: dict[str, Callable[[Builder, Value], Value]] = {
    "math.rsqrt": lambda b, x: b("Reciprocal", b("Sqrt", x)),
    "math.exp2": lambda b, x: b("Pow", 2, x),
    "math.log2": lambda b, x: b("Div", b("Log", x), float(np.log(2))),
    "math.log10": lambda b, x: b("Div", b("Log", x), float(np.log(10))),
    "math.trunc": _truncate,
    "math.round": _round_away,
}
_BINARY: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "arith.maxnumf": lambda b, x, y: ignoring_nan(b, "Max", x, y),
    "arith.minnumf": lambda b, x, y: ignoring_nan(b, "Min", x, y),
    "arith.remf": _remainder,
    "math.copysign": _copy_sign,
}
_FLOAT_FORMULAS: dict[str, Callable[..., Value]] = {
    **_UNARY,
    **_BINARY,
    "math.clampf": Builder.clamp,
    "math.fma": _fma,
}
READERS.update(
    dict.fromkeys(_FLOAT_FORMULAS, lambda b, op: _FLOAT_FORMULAS[op.name](b, *op.operands))
)

# By the number of the predicate, from `oeq` on. Those from `ueq` on also hold of a NaN.
_FLOAT_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_UNORDERED = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 15: 0}
"""Each is the negation of an ordered one."""


def _compare_floats(b: Builder, predicate: int, x: Value, y: Value) -> Value:
    if predicate in _UNORDERED:
        return b("Not", _compare_floats(b, _UNORDERED[predicate], x, y))
    if 1 <= predicate <= 5:
        return b(_FLOAT_TESTS[predicate - 1], x, y)
    if predicate in (0, 6):
        return b({0: "And", 6: "Or"}[predicate], b("Less", x, y), b("Greater", x, y))
    unordered = b("Or", b("IsNaN", x), b("IsNaN", y))
    return b("Not", unordered) if predicate == 7 else unordered


@reads("arith", "cmpf")
def _cmpf(b: Builder, op: Foreign) -> Value:
    return _compare_floats(b, op.get("predicate"), *op.operands)


# Integers


def _numbers(b: Builder, op: Foreign, is_unsigned: bool) -> list[Value]:
    width = width_of(op.op.operands[0].type)
    return [b.unsigned(x, width) if is_unsigned else b.signed(x) for x in op.operands]


def _floor_divide(b: Builder, x: Value, y: Value) -> Value:
    """Div truncates, which is one too high where the two kinds of remainder differ."""
    is_high = b("Not", b("Equal", b("Mod", x, y), b("Mod", x, y, fmod=1)))
    return b("Sub", b("Div", x, y), b.cast(is_high, dtype_of(x)))


def _ceil_divide(b: Builder, x: Value, y: Value) -> Value:
    is_inexact = b.cast(b("Mod", x, y), np.bool_)
    return b("Add", _floor_divide(b, x, y), b.cast(is_inexact, dtype_of(x)))


def leading_zeros(b: Builder, x: Value, width: int) -> Value:
    rest = b.unsigned(x, width)
    count = b.constant(width, dtype_of(rest))
    for step in (32, 16, 8, 4, 2, 1):
        if step < width:
            is_long = b.cast(b.cast(b.shift_right(rest, step), np.bool_), dtype_of(rest))
            amount = b("Mul", is_long, step)
            rest, count = b.shift_right(rest, amount), b("Sub", count, amount)
    return b.cast(b("Sub", count, rest), dtype_of(x))


_INTEGER_OPS: dict[str, str | Callable[..., Value]] = {
    "addi": "Add",
    "subi": "Sub",
    "muli": "Mul",
    "absi": "Abs",
    "ipowi": "Pow",
    "andi": "BitwiseAnd",
    "ori": "BitwiseOr",
    "xori": "BitwiseXor",
    "maxsi": "Max",
    "maxui": "Max",
    "minsi": "Min",
    "minui": "Min",
    "divsi": "Div",
    "divui": "Div",
    "floordivsi": _floor_divide,
    **dict.fromkeys(("ceildivsi", "ceildivui"), _ceil_divide),
    **dict.fromkeys(("remsi", "remui"), _remainder),
    "shli": Builder.shift_left,
    "shrsi": Builder.shift_right,
    "shrui": Builder.shift_right,
}


@reads("math", "absi ipowi")
@reads("arith", " ".join(_INTEGER_OPS.keys() - {"absi", "ipowi"}))
def _integer_op(b: Builder, op: Foreign) -> Value:
    name = op.name.partition(".")[2]
    how = _INTEGER_OPS[name]
    if op.dtype == np.bool_ and isinstance(how, str) and how.startswith("Bitwise"):
        return b(how.removeprefix("Bitwise"), *op.operands)
    operands = _numbers(b, op, name.endswith("ui"))
    result = b(how, *operands) if isinstance(how, str) else how(b, *operands)
    return b.wrap(result, width_of(op.type), op.dtype)


@reads("math", "ctlz")
@reads("tosa", "clz")
def _ctlz(b: Builder, op: Foreign) -> Value:
    return leading_zeros(b, op.operands[0], width_of(op.type))


@reads("arith", "cmpi")
def _cmpi(b: Builder, op: Foreign) -> Value:
    predicate: int = op.get("predicate")
    x, y = _numbers(b, op, predicate >= 6)
    if predicate < 2:
        return b("Not", b("Equal", x, y)) if predicate else b("Equal", x, y)
    return b(("Less", "LessOrEqual", "Greater", "GreaterOrEqual")[(predicate - 2) % 4], x, y)


# Conversions


@reads("arith", "extsi extui trunci index_cast index_castui")
def _resize_integer(b: Builder, op: Foreign) -> Value:
    (x,) = _numbers(b, op, op.name.endswith("ui"))
    return b.wrap(x, width_of(op.type), op.dtype)


@reads("arith", "sitofp uitofp")
def _to_float(b: Builder, op: Foreign) -> Value:
    (x,) = _numbers(b, op, op.name == "arith.uitofp")
    return b.cast(x, op.dtype)


@reads("arith", "fptosi fptoui")
def _to_integer(b: Builder, op: Foreign) -> Value:
    whole = f"{'u' * (op.name == 'arith.fptoui')}int{8 * op.dtype.itemsize}"
    return b.wrap(b.cast(op.operands[0], whole), width_of(op.type), op.dtype)


@reads("arith", "extf truncf")
def _resize_float(b: Builder, op: Foreign) -> Value:
    if op.get("roundingmode", 0) not in (0, "to_nearest_even"):
        raise Error("only rounding to the nearest is supported")
    return b.cast(op.operands[0], op.dtype)


@reads("tensor", "bitcast")
@reads("arith", "bitcast")
def _bitcast(b: Builder, op: Foreign) -> Value:
    return b.bitcast(op.operands[0], held_as(op.type))
