"""The NumPy engine's table from ops to the functions that compute them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ..dialects.base import Op
from ..errors import Error

Kernel: TypeAlias = Callable[..., Any]
"""Takes an array or `None` for each of `Op.inputs`, and gives an array or a tuple of them.

A kernel never writes to its arguments. It computes in their float type, which may be wider than the
op declares; the caller casts results to the declared types.
"""

F = TypeVar("F", bound=Callable[..., Any])
PREPARERS: dict[type[Op], Callable[[Any], Kernel]] = {}


def prepares(*kinds: type[Op]) -> Callable[[F], F]:
    """Register a function that takes an op, does once what can be done once, and gives a kernel."""

    def register(prepare: F) -> F:
        PREPARERS.update(dict.fromkeys(kinds, prepare))
        return prepare

    return register


def kernel(*kinds: type[Op]) -> Callable[[F], F]:
    """Register a function that takes an op and its operands."""

    def register(function: F) -> F:
        prepares(*kinds)(partial(partial, function))
        return function

    return register


def prepare(op: Op) -> Kernel:
    if type(op) not in PREPARERS:
        raise Error("the op has no kernel")
    return PREPARERS[type(op)](op)
