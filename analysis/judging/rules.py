"""The table from ops to their error rules. docs/bounds.md sets the rules out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from ...dialects.base import Op
from ...numerics.arrays import Array
from .arithmetic import Arithmetic


@dataclass(frozen=True)
class Evaluation:
    """One op's real values, with floats in float64."""

    operands: list[Any]
    inherited: list[Array | None]
    """How far each operand's elements may be off, or `None` if it is exact."""
    real: Array
    """The first result, before any rounding to codes."""
    arithmetic: Arithmetic

    def is_clean(self, start: int = 0) -> bool:
        """Whether the operands from `start` on are exact."""
        return all(error is None for error in self.inherited[start:])

    def error(self, index: int) -> Array:
        error = self.inherited[index]
        return np.broadcast_to(0.0, np.shape(self.operands[index])) if error is None else error

    def size(self, index: int) -> Array:
        """An operand's magnitudes, or 0 if it is left out."""
        operand = self.operands[index]
        return np.zeros(()) if operand is None else np.abs(operand.astype(np.float64, copy=False))


Rule: TypeAlias = Callable[[Any, Evaluation], Any]
"""Bounds the error of each element of the result, inherited error included.

It gives an array that broadcasts to the result, a tuple of them, or `None` if it knows no bound.
For a result that is rounded to codes, it bounds the real value before that rounding.
"""

F = TypeVar("F", bound=Rule)
RULES: dict[type, Rule] = {}
PASS_RULES: dict[type, Rule] = {}
"""For the ops whose results qopt's passes may change by rounding."""


def error_rule(*kinds: type, for_passes: bool = False) -> Callable[[F], F]:
    """Register a rule for op classes, their base classes or traits."""

    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(kinds, rule))
        if for_passes:
            PASS_RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_of(kind: type[Op], rules: Mapping[type, Rule] = RULES) -> Rule | None:
    """The op's own rule, or else a trait's, or else its nearest base class's."""
    keys = (kind, *(type(trait) for trait in kind.traits.traits), *kind.__mro__)
    return next((rules[key] for key in keys if key in rules), None)


def arrays_of(computed: Any) -> list[Array]:
    """What a kernel or a rule gave, as one array for each result."""
    arrays = cast(tuple[Array, ...], computed if isinstance(computed, tuple) else (computed,))
    return [np.asarray(array) for array in arrays]
