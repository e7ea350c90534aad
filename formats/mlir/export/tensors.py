"""What an export knows of a value."""

from dataclasses import dataclass
from typing import TypeAlias

from ....numerics.arrays import Array, DType, integer_range

Sizes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A value computed at run time. `dtype` keeps the sign that its type in the text lacks."""

    name: str
    shape: Sizes
    dtype: DType
    limits: tuple[int, int] | None = None
    """Of its integers, if narrower than those of the type."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


TensorLike: TypeAlias = Tensor | Array
"""An array is a value known ahead of time."""


def limits_of(value: TensorLike) -> tuple[int, int]:
    if isinstance(value, Tensor):
        return value.limits or integer_range(value.dtype)
    return int(value.min()), int(value.max())
