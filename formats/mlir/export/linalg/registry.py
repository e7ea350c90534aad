"""The table from ops to the functions that write them."""

from dataclasses import dataclass

from .....numerics.arrays import DType
from ..tensors import Sizes
from ..writer import Emitters
from .tensors import Function, Generic


@dataclass(frozen=True)
class Destination:
    """Where an op is written, and the shape and type that its first result must have."""

    function: Function
    shape: Sizes
    dtype: DType

    def generic(self) -> Generic:
        return Generic(self.function, self.shape)


EMITTERS = Emitters()
"""Each takes an op, its `Destination`, and a value or `None` for each of `Op.inputs`."""
emits = EMITTERS.register
