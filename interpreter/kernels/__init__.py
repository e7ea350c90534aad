"""The NumPy engine: a readable kernel for every op, in modules that mirror the dialects."""

from . import (
    elementwise,
    functions,
    fused,
    indexing,
    layers,
    microsoft,
    movement,
    normalization,
    qint,
    qint_float,
    quantized,
    reductions,
    resize,
    sequences,
    shapes,
    weight_only,
)

__all__ = [
    "elementwise",
    "functions",
    "fused",
    "indexing",
    "layers",
    "microsoft",
    "movement",
    "normalization",
    "qint",
    "qint_float",
    "quantized",
    "reductions",
    "resize",
    "sequences",
    "shapes",
    "weight_only",
]
