"""The table from ops to their error rules. docs/bounds.md sets the rules out."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, TypeVar, cast

import numpy as np

from ...dialects.base import Op
from ...numerics.arrays import Array
from .arithmetic import Arithmetic


@dataclass(frozen=True, eq=False)
class Operand:
    value: Any
    """With floats in float64, or `None` if it is left out."""
    inherited: Array | None
    """How far each element may be off, or `None` if it is exact."""

    @property
    def error(self) -> Array:
        error = self.inherited
        return np.broadcast_to(0.0, np.shape(self.value)) if error is None else error

    @property
    def size(self) -> Array:
        """Its magnitudes, or 0 if it is left out."""
        value = self.value
        return np.zeros(()) if value is None else np.abs(value.astype(np.float64, copy=False))


@dataclass(frozen=True)
class Evaluation:
    """One op's real values. Its operands have the op's own names for them, as in `at.bias`."""

    operands: dict[str, Operand]
    """In order. They go by name, as one value may be two of them, with different errors."""
    real: Array
    """The first result, before any rounding to codes."""
    arithmetic: Arithmetic

    def __getattr__(self, name: str) -> Operand:
        if name not in self.operands:
            raise AttributeError(name)
        return self.operands[name]

    @property
    def values(self) -> list[Any]:
        """The operands as the op's kernel takes them."""
        return [operand.value for operand in self.operands.values()]

    def is_clean(self, but: Container[Operand] = ()) -> bool:
        """Whether the operands are exact."""
        return all(x.inherited is None for x in self.operands.values() if x not in but)

    def replacing(self, **operands: Operand) -> Self:
        return replace(self, operands=self.operands | operands)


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
    """Register a rule for op classes, their base classes or interfaces."""

    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(kinds, rule))
        if for_passes:
            PASS_RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_of(kind: type[Op], rules: Mapping[type, Rule] = RULES) -> Rule | None:
    """The op's own rule, or else that of its nearest base class or interface."""
    return next((rules[key] for key in kind.__mro__ if key in rules), None)


def arrays_of(computed: Any) -> list[Array]:
    """What a kernel or a rule gave, as one array for each result."""
    arrays = cast(tuple[Array, ...], computed if isinstance(computed, tuple) else (computed,))
    return [np.asarray(array) for array in arrays]
