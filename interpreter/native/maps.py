"""The kernel for chains of elementwise ops, which it computes in one pass over memory."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ...numerics.arrays import Array
from ...numerics.rounding import ROUNDINGS
from .ir import Code, Value
from .jit import Processor
from .rescales import shift_right
from .rows import polynomial

_ERF_LIMIT = 4.0
"""From here on, erf is 1 in float32."""


@cache
def _erf_coefficients() -> list[float]:
    """Of `erf(x) / x`, to 1e-14, in a variable that goes from -1 to 1 as `x^2` covers its range."""

    def ratio(points: Array) -> Array:
        return np.array([math.erf(x) / x for x in np.sqrt((points + 1) / 2) * _ERF_LIMIT])

    series = Chebyshev.interpolate(ratio, 25)
    return series.convert(kind=Polynomial).coef.tolist()


def _erf(x: Value) -> Value:
    x = _minimum(_maximum(x, x.like(-_ERF_LIMIT)), x.like(_ERF_LIMIT)).to(np.float64)
    return (x * polynomial(x * x * (2 / _ERF_LIMIT**2) - 1, _erf_coefficients())).to(np.float32)


def _maximum(x: Value, bound: Value) -> Value:
    """NaN stays."""
    return bound.where(x < bound, x)


def _minimum(x: Value, bound: Value) -> Value:
    return bound.where(bound < x, x)


def _clamp(x: Value, low: Value, high: Value) -> Value:
    return x.at_least(low).at_most(high)


def _quantize(steps: Value, zero_point: Value, low: Value, high: Value) -> Value:
    codes = steps.call("roundeven") + zero_point.to(steps.type.dtype)
    return _clamp(codes, low, high).to(np.int32)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "square": lambda x: x * x,
    "sqrt": lambda x: x.call("sqrt"),
    "erf": _erf,
    "float": lambda x: x.to(np.float32),
    "double": lambda x: x.to(np.float64),
    "long": lambda x: x.to(np.int64),
}
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "quantize": _quantize,
    "clamp": _clamp,
    **{rounding: partial(shift_right, rounding=rounding) for rounding in ROUNDINGS},
    **_UNARY,
}


class Expression(NamedTuple):
    """A function of other expressions, or of operands by their number."""

    function: str
    arguments: "tuple[Expression | int, ...]"


def write_map(
    code: Code,
    processor: Processor,
    root: Expression,
    result: str,
    operands: tuple[tuple[str, bool], ...],
) -> None:
    """An operand is a type, and whether it varies along a row. A table gives each row's starts."""
    length = code.size("length")
    with code.loop(code.begin, code.end) as row:
        starts = code.array("starts", np.int64) + row * len(operands)
        lines = [code.array(f"x{n}", dtype) + starts[n] for n, (dtype, _) in enumerate(operands)]
        values = [line[0] for line in lines]
        y = code.array("y", result) + row * length

        def evaluate(term: Expression | int) -> Value:
            if isinstance(term, int):
                return values[term]
            return FUNCTIONS[term.function](*map(evaluate, term.arguments))

        with code.loop(0, length) as i:
            for n, (_, varies) in enumerate(operands):
                values[n] = lines[n][i] if varies else values[n]
            y[i] = evaluate(root).to(result)
