"""Locations for the ops of passes that give them none, as xDSL's rewriters do not."""

from collections.abc import Generator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp, UnknownLoc
from xdsl.ir import Operation, OpResult, SSAValue


@contextmanager
def keeping_source_names(module: ModuleOp) -> Generator[None]:
    """A new op takes the location of the op that it replaces, or else that of its user."""
    # xDSL hands a value's name hint on to its replacement, so a unique one tells the origin.
    origins: dict[str | None, Operation] = {}
    hints: dict[str | None, str | None] = {}
    for result in (result for op in module.walk() for result in op.results):
        hint = result.name_hint
        if hint is None or hint in origins or hint != SSAValue.extract_valid_name(hint):
            result.name_hint = f"qopt.{len(origins)}"
            hints[result.name_hint] = hint
        origins[result.name_hint] = result.op
    operands = {op: tuple(op.operands) for op in module.walk()}

    def origin(result: OpResult) -> Operation | None:
        if result.name_hint in origins:
            return origins[result.name_hint]
        for use in result.uses:
            for old in operands.get(use.operation, ())[use.index : use.index + 1]:
                if isinstance(old, OpResult) and old.op.parent is None:
                    return old.op
        return next((use.operation for use in result.uses), None)

    try:
        yield
        for op in module.walk(reverse=True):
            if op not in operands and isinstance(op.location, UnknownLoc):
                op.location = next(filter(None, map(origin, op.results)), op).location
    finally:
        for result in (result for op in module.walk() for result in op.results):
            if result.name_hint in hints:
                # The `name_hint` setter would turn %x_1 into %x.
                result._name = hints[result.name_hint]  # pyright: ignore[reportPrivateUsage]
