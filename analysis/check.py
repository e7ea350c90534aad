"""The checker: every layer after every pass, against the source's real values."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import qint, torch
from ..dialects.base import Op
from ..dialects.locations import label
from ..dialects.program import entry
from ..errors import Error
from ..interpreter import Inputs, bind_inputs
from ..interpreter.registry import Kernel, prepare
from ..numerics.arrays import Array
from ..numerics.rounding import ROUNDINGS
from ..passes.list_float_ops import float_ops, unverified_ops
from .arithmetic import Arithmetic, arithmetic_of, is_fused
from .inputs import sample_function_inputs
from .layers import Cone, Layer, foldable_values, split_layers
from .reference import Reference
from .report import LayerReport, Report
from .stages import Stage, run_stages
from .verdicts import Judgement, differs, judge


def check_passes(
    module: ModuleOp, passes: Sequence[ModulePass], inputs: Inputs | None = None
) -> tuple[Report, ModuleOp]:
    """The report, and what the passes make of `module`. Seeded inputs try every function."""
    stages, result = run_stages(module, passes)
    layers: list[LayerReport] = []
    for function in stages if inputs is None and stages else [entry(module)]:
        given = bind_inputs(
            function, sample_function_inputs(function) if inputs is None else inputs
        )
        with np.errstate(all="ignore"):
            layers += _check_function(function, stages[function], given)
    floats = [(label(op), reason) for op, reason in float_ops(result)]
    unverified = [(label(op), reason) for op, reason in unverified_ops(result)]
    return Report([step.name for step in passes], layers, floats, unverified), result


def _check_function(
    function: FuncOp, stages: list[Stage], values: dict[SSAValue, Array]
) -> list[LayerReport]:
    layers, foldable = split_layers(function, stages), foldable_values(function)
    reads = [{s for cone in (x.source, *x.stages) for s in cone.inputs.values()} for x in layers]
    readers = Counter(value for read in reads for value in read)
    reports: list[LayerReport] = []
    for layer, read in zip(layers, reads, strict=True):
        source = layer.source
        kept = [*source.inputs, *(result for op in source.ops for result in op.results)]
        written = dict(zip(kept, source.run(values, kept), strict=True))
        values[source.output] = written[source.output]
        reports.append(_check_layer(layer, stages, values, written, foldable))
        readers.subtract(read)
        for value in {*read, source.output}:
            if not readers[value]:
                del values[value]
    return reports


def _check_layer(
    layer: Layer,
    stages: list[Stage],
    values: dict[SSAValue, Array],
    written: dict[SSAValue, Array],
    foldable: set[SSAValue],
) -> LayerReport:
    """Judge each stage that changes the layer, up to the first wrong one."""
    result = written[layer.source.output]
    reference = cache(lambda: Reference(layer.source, written, foldable))

    def judge_stage(cone: Cone, arithmetic: Arithmetic) -> Judgement:
        try:
            (got,) = cone.run(values)
        except Error as error:
            return Judgement("wrong", result.size, result.size, np.inf, 0, f"it fails: {error}")
        if not is_fused(cone) and got.shape == result.shape and not differs(got, result).any():
            return Judgement("exact", result.size)
        return judge(got, reference(), result, arithmetic, lambda: _own_ties(cone, values, got))

    judgements: dict[int, Judgement] = {}
    previous = unlowered = layer.source
    for index, cone in enumerate(layer.stages):
        if cone.structure != previous.structure:
            judgements[index] = judge_stage(
                cone, arithmetic_of(cone, stages[index].target, unlowered)
            )
            if judgements[index].verdict == "wrong":
                break
        previous = cone
        if any(isinstance(op, torch.Fused) for op in cone.ops):
            unlowered = cone
    kind = layer.main_op.name if layer.main_op else ""
    return LayerReport(layer.name, kind, result.size, result.dtype.kind in "iub", judgements)


def _own_ties(cone: Cone, values: dict[SSAValue, Array], got: Array) -> Array:
    """Where another tie rule would change the cone's result."""
    ties = np.zeros(got.shape, bool)
    for rounding in ROUNDINGS:

        def engine(op: Op, rounding: str = rounding) -> Kernel:
            if isinstance(op, qint.Rounded):
                op = op.clone()
                op.properties["rounding"] = StringAttr(rounding)
            return prepare(op)

        ties |= cone.run(values, engine=engine)[0] != got
    return ties
