"""The table from ops to the functions that write them."""

from .....errors import Error
from .....numerics.arrays import Array
from ..tensors import Tensor, TensorLike
from ..writer import Emitters

EMITTERS = Emitters()
"""Each takes an op, the graph, an array like its first result, and a value for each input."""
emits = EMITTERS.register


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
