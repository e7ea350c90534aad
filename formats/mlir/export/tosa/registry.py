"""The table from ops to the functions that write them."""

from collections.abc import Callable
from typing import Any, TypeVar

from .....dialects.base import Op
from .....errors import Error
from .....numerics.arrays import Array
from ..tensors import Tensor, TensorLike

EMITTERS: dict[type[Op], Callable[..., TensorLike | list[TensorLike]]] = {}
"""Each takes an op, the graph, an array like its first result, and a value for each input."""
F = TypeVar("F", bound=Callable[..., Any])


def emits(*kinds: type[Op]) -> Callable[[F], F]:
    def register(emitter: F) -> F:
        EMITTERS.update(dict.fromkeys(kinds, emitter))
        return emitter

    return register


def known(value: TensorLike, what: str) -> Array:
    if isinstance(value, Tensor):
        raise Error(f"TOSA needs a constant for {what}")
    return value


def single(value: TensorLike | None, what: str) -> int:
    """The one integer that a parameter holds, or 0 if it is absent."""
    if value is None:
        return 0
    if (values := known(value, what)).min() != values.max():
        raise Error(f"TOSA takes one value for {what}")
    return int(values.flat[0])
