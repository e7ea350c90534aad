"""A .tflite file, and which of its tensors hold a module's values."""

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import SSAValue


class Place(NamedTuple):
    tensor: int
    order: tuple[int, ...] = ()
    """The value is the tensor with its axes in this order, if there is one."""


class File(NamedTuple):
    data: bytes
    places: Mapping[SSAValue, Place]
    """Of the arguments, the results, and the activations between them."""
