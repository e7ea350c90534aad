"""Rounding, saturation, fixed point and the targets' arithmetic. Nothing here knows the IR."""
