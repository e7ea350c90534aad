"""The ops that the quantizer adds are named after those that they serve."""

from ..dialects.base import Op
from ..dialects.locations import location, position, source_name
from ..passes.rewriting import Builder


def step(op: Op, suffix: str, name: str | None = None) -> Builder:
    """Inserts before `op`, under `name` or else its own, with a suffix."""
    builder, name = Builder(op), source_name(op) if name is None else name
    builder.location = location(name and f"{name}_{suffix}", position(op))
    return builder
