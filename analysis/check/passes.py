"""The checker: every layer after every pass, against the source's real values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.locations import label
from ...dialects.program import entry
from ...errors import Error
from ...interpreter import Inputs, Interpreter
from ...interpreter.registry import Kernel, prepare
from ...numerics.arrays import Array
from ...numerics.distance import differs
from ...numerics.rounding import ROUNDINGS
from ...passes.list_float_ops import float_ops, unverified_ops
from ..diagnosis.reproducer import Way
from ..judging.arithmetic import Arithmetic, arithmetic_of, is_fused
from ..judging.reference import Reference
from ..judging.verdicts import Failed, Judgement, judge
from ..layers.split import Layer, Slice, Values, foldable_values, split_layers, walk
from ..layers.stages import Stage, run_stages
from ..report.results import Tally
from ..report.text import Report
from .loop import Attempt, Subject, check
from .samples import one_sample


def check_passes(
    module: ModuleOp,
    passes: Sequence[ModulePass],
    inputs: Inputs | None = None,
    samples: Iterable[Values] | None = None,
) -> tuple[Report, ModuleOp]:
    """The report, and what the passes make of `module`. Seeded inputs try every function."""
    stages, result = run_stages(module, passes)
    tally = Tally()
    for function in stages if inputs is None and samples is None and stages else [entry(module)]:
        tally.samples = 0
        given = [one_sample(function, inputs)] if samples is None else samples
        check(PassPipeline(function, stages[function]), given, tally)

    def rerun(module: ModuleOp, inputs: Mapping[str, Array]) -> Array:
        return next(iter(Interpreter(run_stages(module, passes)[1]).run(inputs).values()))

    floats = [(label(op), reason) for op, reason in float_ops(result)]
    unverified = [(label(op), reason) for op, reason in unverified_ops(result)]
    targets = (stage.target.name for found in stages.values() for stage in reversed(found))
    flags = ["--target", next(targets, "integer")]
    names = [step.name for step in passes]
    return Report(names, tally, floats, unverified, ways=[Way(rerun, flags)]), result


class PassPipeline(Subject):
    """One function's stages. Each pass that changes a layer is an attempt at it."""

    def __init__(self, function: FuncOp, stages: list[Stage]) -> None:
        super().__init__(function)
        self._stages, self._foldable = stages, foldable_values(function)
        self._layers = split_layers(function, stages)

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        return walk(self._layers, values, own_results)

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        result = written[layer.source.output]
        reference = cache(lambda: Reference(layer.source, written, self._foldable))

        def run(piece: Slice, values: Values) -> Array:
            try:
                return piece.result(values)
            except Error as error:
                raise Failed(str(error)) from None

        def judge_stage(
            piece: Slice, arithmetic: Arithmetic, got: Array
        ) -> tuple[Judgement, Array]:
            if not is_fused(piece) and got.shape == result.shape and not differs(got, result).any():
                return Judgement("exact", result.size), result
            ties = partial(_own_ties, piece, written, got)
            return judge(got, reference(), result, arithmetic, ties), reference().expected

        previous = unlowered = layer.source
        for index, piece in enumerate(layer.stages):
            if piece.structure != previous.structure:
                arithmetic = arithmetic_of(piece, self._stages[index].target, unlowered)
                yield Attempt(index, partial(run, piece), partial(judge_stage, piece, arithmetic))
            if any(isinstance(op, torch.Fused) for op in piece.ops):
                unlowered = piece
            previous = piece


def _own_ties(piece: Slice, values: dict[SSAValue, Array], got: Array) -> Array:
    """Where another tie rule would change the slice's result."""
    ties = np.zeros(got.shape, bool)
    for rounding in ROUNDINGS:

        def engine(op: Op, rounding: str = rounding) -> Kernel:
            if isinstance(op, qint.Rounded):
                op = op.clone()
                op.properties["rounding"] = StringAttr(rounding)
            return prepare(op)

        ties |= piece.run(values, engine=engine)[0] != got
    return ties
