"""The table from ops to the functions that write them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from .....dialects.base import Op
from .....numerics.arrays import DType
from ..tensors import Sizes, TensorLike
from .tensors import Function, Generic


@dataclass(frozen=True)
class Destination:
    """Where an op is written, and the shape and type that its first result must have."""

    function: Function
    shape: Sizes
    dtype: DType

    def generic(self) -> Generic:
        return Generic(self.function, self.shape)


Emitter: TypeAlias = Callable[..., TensorLike | list[TensorLike]]
"""Takes an op, its `Destination`, and a value or `None` for each of `Op.inputs`."""

EMITTERS: dict[type[Op], Emitter] = {}
F = TypeVar("F", bound=Callable[..., Any])


def emits(*kinds: type[Op]) -> Callable[[F], F]:
    def register(emitter: F) -> F:
        EMITTERS.update(dict.fromkeys(kinds, emitter))
        return emitter

    return register
