"""Checking another stack: every layer in its hands, against the source's real values."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.program import body_ops, entry, input_ports, output_ports
from ...dialects.tensors import dtype_of
from ...errors import Error
from ...interpreter import Routine, bind_inputs
from ...numerics.arrays import Array
from ...passes.pipelines import lowering_passes
from ..judging.arithmetic import is_fused, peer_arithmetic
from ..judging.peer_reference import PeerReference
from ..judging.verdicts import Judgement, differs, failed, judge
from ..layers.extract import cut_out
from ..layers.split import Layer, Slice, Slicer, Values, split_layers, walk
from ..layers.stages import Stage, run_stages
from ..peers.process import Peer, PeerFailure
from ..report.results import Tally, distance
from ..report.text import Report, WholeModel
from .matching import Matcher, run_as


def judge_module(
    module: ModuleOp, inputs: Mapping[str, Array], got: Array
) -> tuple[Judgement, Array]:
    """Judge what a peer gave for a one-result module, as one layer. Also gives what is expected."""
    function, stages = _lowered(module)
    values = bind_inputs(function, inputs)
    layer = _layer(function, stages, output_ports(function)[0].value, function.args)
    with np.errstate(all="ignore"):
        return _judge(layer, layer.source.trace(values), got)


def _lowered(module: ModuleOp) -> tuple[FuncOp, list[Stage]]:
    function = entry(module)
    return function, run_stages(module, lowering_passes("integer"))[0][function]


def _layer(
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


def _judge(layer: Layer, written: Values, got: Array) -> tuple[Judgement, Array]:
    result = written[layer.source.output]
    is_float_layer = not any(map(is_fused, layer.stages))
    if is_float_layer and got.shape == result.shape and not differs(got, result).any():
        return Judgement("exact", result.size), result
    forms = (c for c in reversed(layer.stages) if any(isinstance(x, torch.Fused) for x in c.ops))
    arithmetic = peer_arithmetic(layer.source, next(forms, layer.source))
    reference = PeerReference(layer.source, written)
    return judge(got, reference, result, arithmetic), reference.expected


def _record(
    tally: Tally, layer: Layer, written: Values, run: Callable[[Values], Array], own_results: Values
) -> None:
    """Judge what `run` makes of the layer, and let it carry on from its own `own_results` results."""
    got, expected = None, written[layer.source.output]
    try:
        got = run(written)
    except PeerFailure as failure:
        judgement = failed(expected.size, failure)
    except Error as error:
        judgement = Judgement("unjudged", expected.size, detail=f"it cannot be run there: {error}")
    else:
        judgement, expected = _judge(layer, written, got)
    if got is not None:
        with suppress(PeerFailure):
            layer.run_on_own_results(written, got, own_results, run)
    tally.add(layer, written, {0: judgement}, got, expected, own_results.get(layer.source.output))


def _compare_whole(
    function: FuncOp, values: Values, run: Callable[[], list[Array]], whole: WholeModel
) -> None:
    ports = output_ports(function)
    written = Routine(body_ops(function), [port.value for port in ports])(values)
    try:
        for port, got, expected in zip(ports, run(), written, strict=True):
            if got.shape != expected.shape:
                raise PeerFailure(
                    f"an output has shape {list(got.shape)}, not {list(expected.shape)}"
                )
            whole.add(port.name, distance(got, expected))
    except PeerFailure as failure:
        whole.failure = whole.failure or str(failure)


def check_peer(module: ModuleOp, peer: Peer, samples: Iterable[Values]) -> Report:
    function, stages = _lowered(module)
    layers, tally, whole = split_layers(function, stages), Tally(), WholeModel()

    def run_whole(values: Values) -> list[Array]:
        outputs = peer.run(
            module, {port.name: values[port.value] for port in input_ports(function)}
        )
        return [outputs[port.name] for port in output_ports(function)]

    def rerun(module: ModuleOp, inputs: Mapping[str, Array]) -> Array:
        with peer:
            return next(iter(peer.run(module, inputs).values()))

    def run(piece: Slice, values: Values) -> Array:
        return peer.run(*cut_out(piece, values))["y"]

    with peer, np.errstate(all="ignore"):
        for values in samples:
            _compare_whole(function, values, partial(run_whole, values), whole)
            own_results = dict(values)
            for layer, written in walk(layers, values, own_results):
                if layer.source.ops:
                    _record(tally, layer, written, partial(run, layer.source), own_results)
            tally.samples += 1
    return Report([peer.name], tally, whole=whole, rerun=rerun, flags=peer.flags)


def check_file(module: ModuleOp, other: ModuleOp, name: str, samples: Iterable[Values]) -> Report:
    """Layers merge where `other` has no value that stands for the result between them."""
    function, stages = _lowered(module)
    layers, tally, whole = split_layers(function, stages), Tally(), WholeModel()
    with np.errstate(all="ignore"):
        for values in samples:
            matcher, own_results = Matcher(function, entry(other), name), dict(values)
            _compare_whole(function, values, partial(matcher.run_whole, values), whole)
            for layer in layers:
                output = layer.source.output
                if not layer.source.inputs.keys() <= values.keys():
                    layer = _layer(function, stages, output, values)
                if not matcher.has_candidates(layer):
                    continue
                written = values | layer.source.trace(values)
                for piece in matcher.match(layer, written, partial(_agrees, layer, written)):
                    values[output], inside = written[output], set(layer.source.ops)
                    _record(
                        tally, layer, written, partial(run_as, piece, dtype_of(output)), own_results
                    )
                    if (count := sum(x.source.output.owner in inside for x in layers)) > 1:
                        tally.layers[output].merged = count
            tally.samples += 1
    return Report([name], tally, whole=whole, flags=["--against", name])


def _agrees(layer: Layer, written: Values, got: Array) -> bool:
    return _judge(layer, written, got)[0].verdict in ("exact", "rounding")
