"""A module before and after each pass, with the values that correspond.

Passes need not cooperate. Each value gets a unique name hint, which xDSL hands on to whatever
replaces it. A value that is merged into an equal one is followed through one of its uses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from ...dialects.containers import is_container
from ...dialects.program import (
    Body,
    all_ops,
    block_of,
    bodies,
    functions,
    returned_values,
    values_of,
)
from ...errors import Error
from ...numerics.targets import Target, find_target
from ...passes.convert_torch_to_qint import ConvertTorchToQint
from ...passes.pipelines import LowerToInteger, run_pass
from ...passes.plugins import is_outsider
from .bodies import ControlKernels
from .split import Layer, Slicer, dequantized_values, foldable_values


@dataclass(frozen=True)
class Stage:
    """One function, or one body of its control flow, after one pass."""

    target: Target
    """Whose arithmetic the passes so far have lowered to."""
    function: Body
    counterparts: dict[SSAValue, SSAValue]
    """For each value of the source that is still there, what it has become."""
    is_outside: bool = False
    """Whether the pass is someone else's."""


def _uses(module: ModuleOp) -> dict[SSAValue, tuple[Operation, int]]:
    ops = (op for body in bodies(module) for op in block_of(body).ops)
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


def _follow_absorbed(uses: dict[SSAValue, tuple[Operation, int]]) -> None:
    """An op that was changed in place to do its erased user's work now gives that user's value."""
    for value, (user, index) in uses.items():
        if user.parent and isinstance(value, OpResult) and value.op.parent is None:
            for kept in user.operands[index : index + 1]:
                if isinstance(kept, OpResult) and kept in uses and uses[kept][0].parent is None:
                    kept.name_hint = value.name_hint


def run_stages(
    module: ModuleOp, passes: Sequence[ModulePass]
) -> tuple[dict[Body, list[Stage]], ModuleOp]:
    """The stages of each body of `module`, which is untouched, and the final module.

    A body is left out if a pass removes it, or changes what it takes or gives.
    """
    working = module.clone()
    sources: dict[str | None, SSAValue] = {}
    for source, copy in zip(bodies(module), bodies(working), strict=True):
        for original, value in zip(values_of(source), values_of(copy), strict=True):
            value.name_hint = f"v{len(sources)}"
            sources[value.name_hint] = original
    stages: dict[Body, list[Stage]] = {body: [] for body in bodies(module)}
    target, merged = find_target("integer"), dict[SSAValue, SSAValue]()
    for step in passes:
        if isinstance(step, ConvertTorchToQint | LowerToInteger):
            target = find_target(step.target)
        uses, types = _uses(working), _function_types(working)
        run_pass(step, working)
        if _function_types(working) != types:
            raise Error(f"{step.name} cannot be judged: it changes the functions or their types")
        if is_outsider(type(step)):
            _follow_absorbed(uses)
        merged |= _merges(uses, sources)
        copy = working.clone()
        # Some rewriters hand a hint to helper ops too. The last one is the replacement.
        counterparts = {
            original: value
            for value in _all_values(copy)
            if (original := sources.get(value.name_hint)) and original.type == value.type
        }
        for old, new in reversed(merged.items()):
            if new in counterparts:
                counterparts.setdefault(old, counterparts[new])
        for body, after in _pair_bodies(module, copy, counterparts):
            stages[body].append(Stage(target, after, counterparts, is_outsider(type(step))))
    for value in _all_values(working):
        original = sources.get(value.name_hint)
        value.name_hint = original.name_hint if original else None
    return {body: found for body, found in stages.items() if len(found) == len(passes)}, working


def _function_types(module: ModuleOp) -> list[object]:
    return [function.function_type for function in functions(module)]


def _all_values(module: ModuleOp) -> list[SSAValue]:
    return [value for body in bodies(module) for value in values_of(body)]


def _pair_bodies(
    source: ModuleOp, stage: ModuleOp, counterparts: dict[SSAValue, SSAValue]
) -> Iterator[tuple[Body, Body]]:
    def signature(op: Operation) -> object:
        ends = [(r.block.arg_types, len(returned_values(r.block))) for r in op.regions]
        return type(op), op.properties, ends

    yield from zip(functions(source), functions(stage), strict=True)
    for op in all_ops(source):
        after = counterparts.get(op.result) if op.regions else None
        if after and isinstance(after.owner, Operation) and signature(op) == signature(after.owner):
            for first, second in zip(op.regions, after.owner.regions, strict=True):
                yield first.block, second.block


def split_layers(
    source: Body, stages: Sequence[Stage], kernels: ControlKernels | None = None
) -> list[Layer]:
    """The layers in order. Each ends at a value that every stage still has."""
    interior = foldable_values(source) | dequantized_values(source)
    functions = [source, *(stage.function for stage in stages)]
    # A pass may move a value to another body.
    kept = [(stage.counterparts, set(values_of(stage.function))) for stage in stages]
    arguments = list(zip(*(function.args for function in functions), strict=True))
    cuts = [
        (value, *(stage.counterparts[value] for stage in stages))
        for value in values_of(source)[len(arguments) :]
        if value not in interior
        and not is_container(value)
        and all(counterparts.get(value) in values for counterparts, values in kept)
    ]
    # Where a stage merged two values, it reads the first, which is known sooner.
    slicers = [
        Slicer(function, {cut[index]: cut[0] for cut in reversed(arguments + cuts)}, kernels)
        for index, function in enumerate(functions)
    ]
    # Results are matched by position, so that a pass cannot return something else unnoticed.
    returned = zip(*map(returned_values, functions), strict=True)
    known = set[SSAValue](source.args)
    found: list[Layer] = []
    for ends in dict.fromkeys([*cuts, *returned]):
        first, *rest = (slicer.slice(end, known) for slicer, end in zip(slicers, ends, strict=True))
        found.append(Layer(first, rest))
        known.add(ends[0])
    return found
