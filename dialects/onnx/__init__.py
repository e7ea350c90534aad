"""ONNX's ops in their newest form, and the vocabulary for float and shape ops at every stage.

An op has ONNX's name, operand order and attribute names. Opset differences end at the reader.
"""

from xdsl.ir import Dialect

from ..base import ops_of
from ..containers import OptionalType, SequenceType
from ..terminator import YieldOp
from . import (
    activations,
    borrowed,
    constant,
    control,
    elementwise,
    functions,
    indexing,
    layers,
    logic,
    microsoft,
    movement,
    normalization,
    quantized,
    reductions,
    resize,
    sequences,
    shapes,
    weight_only,
)

__all__ = [
    "Onnx",
    "activations",
    "borrowed",
    "constant",
    "control",
    "elementwise",
    "functions",
    "indexing",
    "layers",
    "logic",
    "microsoft",
    "movement",
    "normalization",
    "quantized",
    "reductions",
    "resize",
    "sequences",
    "shapes",
    "weight_only",
]

Onnx = Dialect("onnx", [*ops_of("onnx"), YieldOp], [SequenceType, OptionalType])
