"""Properties as ONNX types them."""

from typing import cast

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from ..properties import REQUIRED, Kind, Property, float_prop
from ..tensors import dtype_of

_TEXT = Kind(
    "a string",
    lambda text: StringAttr(str.__str__(text)),
    lambda attribute: attribute.data if isinstance(attribute, StringAttr) else None,
)


def to_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


class _Float32(Property):
    def read(self, op: Operation) -> float:
        value: float = super().read(op)
        if (rounded := to_float32(value)) == value:
            return value
        return value if op.operands and dtype_of(op.operands[0]) == np.float64 else rounded


def float32_prop(default: float) -> float:
    """ONNX stores a float32, so an op computes with one, and saving changes no result.

    Only an op on float64 keeps the further digits that PyTorch or a text gave it.
    """
    return cast(float, _Float32(cast(Property, float_prop()).kind, to_float32(default)))


def text_prop() -> str:
    return cast(str, Property(_TEXT, REQUIRED))
