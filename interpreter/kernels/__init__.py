"""The NumPy engine: a readable kernel for every op, in modules that mirror the dialects."""

from . import elementwise, fused, layers, movement, qint, quantized

__all__ = ["elementwise", "fused", "layers", "movement", "qint", "quantized"]
