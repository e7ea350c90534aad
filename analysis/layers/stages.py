"""A module before and after each pass, with the values that correspond.

Passes need not cooperate. Each value gets a unique name hint, which xDSL hands on to whatever
replaces it. A value that is merged into an equal one is followed through one of its uses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects.program import functions, values_of
from ...numerics.targets import Target, find_target
from ...passes.pipelines import run_pass


@dataclass(frozen=True)
class Stage:
    """One function after one pass."""

    target: Target
    """Whose arithmetic the passes so far have lowered to."""
    function: FuncOp
    counterparts: dict[SSAValue, SSAValue]
    """For each value of the source that is still there, what it has become."""


def _uses(module: ModuleOp) -> dict[SSAValue, tuple[Operation, int]]:
    ops = (op for function in functions(module) for op in function.body.ops)
    return {value: (op, index) for op in ops for index, value in enumerate(op.operands)}


def _merges(
    uses: dict[SSAValue, tuple[Operation, int]], sources: dict[str | None, SSAValue]
) -> dict[SSAValue, SSAValue]:
    """The source's values whose `uses` now read another's, which the same kind of op gives."""
    merged: dict[SSAValue, SSAValue] = {}
    for value, (user, index) in uses.items():
        for kept in user.operands[index : index + 1]:
            old, new = sources.get(value.name_hint), sources.get(kept.name_hint)
            is_alike = type(kept.owner) is type(value.owner) and kept.type == value.type
            if old and new and old is not new and is_alike:
                merged[old] = new
    return merged


def run_stages(
    module: ModuleOp, passes: Sequence[ModulePass]
) -> tuple[dict[FuncOp, list[Stage]], ModuleOp]:
    """The stages of each function of `module`, which is untouched, and the final module."""
    working = module.clone()
    sources: dict[str | None, SSAValue] = {}
    for source, copy in zip(functions(module), functions(working), strict=True):
        for original, value in zip(values_of(source), values_of(copy), strict=True):
            value.name_hint = f"v{len(sources)}"
            sources[value.name_hint] = original
    stages: dict[FuncOp, list[Stage]] = {function: [] for function in functions(module)}
    target, merged = find_target("integer"), dict[SSAValue, SSAValue]()
    for step in passes:
        target = find_target(getattr(step, "target", target))
        uses = _uses(working)
        run_pass(step, working)
        merged |= _merges(uses, sources)
        for found, function in zip(stages.values(), functions(working.clone()), strict=True):
            # Some rewriters hand a hint to helper ops too. The last one is the replacement.
            counterparts = {
                original: value
                for value in values_of(function)
                if (original := sources.get(value.name_hint)) and original.type == value.type
            }
            for old, new in reversed(merged.items()):
                if new in counterparts:
                    counterparts.setdefault(old, counterparts[new])
            found.append(Stage(target, function, counterparts))
    for function in functions(working):
        for value in values_of(function):
            original = sources.get(value.name_hint)
            value.name_hint = original.name_hint if original else None
    return stages, working
