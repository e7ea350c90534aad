"""The checker: every layer after every pass, against the source's real values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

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
from ...formats import datasets
from ...interpreter import Inputs, Interpreter, bind_inputs
from ...interpreter.registry import Kernel, prepare
from ...numerics.arrays import Array
from ...numerics.rounding import ROUNDINGS
from ...passes.list_float_ops import float_ops, unverified_ops
from ..inputs import sample_function_inputs
from ..judging.arithmetic import Arithmetic, arithmetic_of, is_fused
from ..judging.reference import Reference
from ..judging.verdicts import Judgement, differs, failed, judge
from ..layers.split import Layer, Slice, Values, foldable_values, split_layers, walk
from ..layers.stages import Stage, run_stages
from ..report.results import Tally
from ..report.text import Report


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
        layers, foldable = split_layers(function, stages[function]), foldable_values(function)
        tally.samples = 0
        for values in [one_sample(function, inputs)] if samples is None else samples:
            own_results = dict(values)
            with np.errstate(all="ignore"):
                for layer, written in walk(layers, values, own_results):
                    _check_layer(tally, layer, stages[function], written, own_results, foldable)
            tally.samples += 1

    def rerun(module: ModuleOp, inputs: Mapping[str, Array]) -> Array:
        return next(iter(Interpreter(run_stages(module, passes)[1]).run(inputs).values()))

    floats = [(label(op), reason) for op, reason in float_ops(result)]
    unverified = [(label(op), reason) for op, reason in unverified_ops(result)]
    targets = (stage.target.name for found in stages.values() for stage in reversed(found))
    flags = ["--target", next(targets, "integer")]
    names = [step.name for step in passes]
    return Report(names, tally, floats, unverified, rerun=rerun, flags=flags), result


def one_sample(function: FuncOp, inputs: Inputs | None) -> Values:
    return bind_inputs(function, sample_function_inputs(function) if inputs is None else inputs)


def stream(data: object, function: FuncOp, quiet: bool) -> Iterator[Values]:
    """A data set's samples, with progress on stderr."""
    from tqdm import tqdm

    samples = (values for _, values in datasets.samples(data, function))
    total = datasets.sample_count(data, function)
    yield from tqdm(samples, "checking", total, leave=False, unit=" samples", disable=quiet)


def _check_layer(
    tally: Tally,
    layer: Layer,
    stages: list[Stage],
    written: Values,
    own_results: Values,
    foldable: set[SSAValue],
) -> None:
    """Judge each stage that changes the layer, up to the first wrong one."""
    result = written[layer.source.output]
    reference = cache(lambda: Reference(layer.source, written, foldable))

    def judge_stage(piece: Slice, arithmetic: Arithmetic) -> tuple[Judgement, Array | None, Array]:
        try:
            (got,) = piece.run(written)
        except Error as error:
            return failed(result.size, error), None, result
        if not is_fused(piece) and got.shape == result.shape and not differs(got, result).any():
            return Judgement("exact", result.size), got, result
        judgement = judge(
            got, reference(), result, arithmetic, lambda: _own_ties(piece, written, got)
        )
        return judgement, got, reference().expected

    judgements: dict[int, Judgement] = {}
    got = expected = result
    last = unlowered = layer.source
    for index, piece in enumerate(layer.stages):
        previous, last = last, piece
        if piece.structure != previous.structure:
            arithmetic = arithmetic_of(piece, stages[index].target, unlowered)
            judgements[index], got, expected = judge_stage(piece, arithmetic)
            if judgements[index].verdict == "wrong":
                break
        if any(isinstance(op, torch.Fused) for op in piece.ops):
            unlowered = piece
    if got is not None:
        layer.run_on_own_results(written, got, own_results, lambda values: last.run(values)[0])
    tally.add(layer, written, judgements, got, expected, own_results.get(layer.source.output))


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
