"""Judging what another stack made of one layer."""

from collections.abc import Iterable, Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.program import entry, output_ports
from ...interpreter import bind_inputs
from ...numerics.arrays import Array
from ...numerics.distance import differs
from ...passes.pipelines import lowering_passes
from ..layers.split import Layer, Slicer, Values
from ..layers.stages import Stage, run_stages
from .arithmetic import is_fused, peer_arithmetic
from .peer_reference import PeerReference
from .verdicts import Judgement, judge


def judge_module(
    module: ModuleOp, inputs: Mapping[str, Array], got: Array
) -> tuple[Judgement, Array]:
    """Judge what a peer gave for a one-result module, as one layer. Also gives what is expected."""
    function, stages = lowered_stages(module)
    values = bind_inputs(function, inputs)
    layer = layer_between(function, stages, output_ports(function)[0].value, function.args)
    with np.errstate(all="ignore"):
        return judge_layer(layer, layer.source.trace(values), got)


def lowered_stages(module: ModuleOp) -> tuple[FuncOp, list[Stage]]:
    function = entry(module)
    return function, run_stages(module, lowering_passes("integer"))[0][function]


def layer_between(
    function: FuncOp, stages: list[Stage], output: SSAValue, known: Iterable[SSAValue]
) -> Layer:
    """What computes `output` from the `known` values, in the source and in each stage."""
    cuts = {value: value for value in known}
    pieces = [
        Slicer(s.function, {s.counterparts[v]: v for v in cuts if v in s.counterparts}).slice(
            s.counterparts[output], set(cuts)
        )
        for s in stages
        if output in s.counterparts
    ]
    return Layer(Slicer(function, cuts).slice(output, set(cuts)), pieces)


def judge_layer(layer: Layer, written: Values, got: Array) -> tuple[Judgement, Array]:
    result = written[layer.source.output]
    is_float_layer = not any(map(is_fused, layer.stages))
    if is_float_layer and got.shape == result.shape and not differs(got, result).any():
        return Judgement("exact", result.size), result
    forms = (c for c in reversed(layer.stages) if any(isinstance(x, torch.Fused) for x in c.ops))
    arithmetic = peer_arithmetic(layer.source, next(forms, layer.source))
    reference = PeerReference(layer.source, written)
    return judge(got, reference, result, arithmetic), reference.expected
