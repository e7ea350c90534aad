"""Properties as ONNX types them."""

from typing import cast

import numpy as np
from xdsl.dialects.builtin import StringAttr

from ..properties import REQUIRED, Kind, Property, float_prop

_TEXT = Kind(
    "a string",
    lambda text: StringAttr(str.__str__(text)),
    lambda attribute: attribute.data if isinstance(attribute, StringAttr) else None,
)


def float32_prop(default: float) -> float:
    """ONNX's float attributes are float32, and so are their defaults."""
    return float_prop(float(np.float32(default)))


def text_prop() -> str:
    return cast(str, Property(_TEXT, REQUIRED))
