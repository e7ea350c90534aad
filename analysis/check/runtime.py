"""Checking another runtime: every layer in its hands, against the source's real values."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from ...dialects.program import input_ports, output_ports
from ...numerics.arrays import Array
from ..judging.layer import judge_layer, lowered_stages
from ..layers.extract import cut_out
from ..layers.split import Layer, Values, split_layers, walk
from ..peers.process import Peer
from ..report.results import Tally, WholeModel
from ..report.text import Report
from .loop import Attempt, Subject, check


def check_peer(module: ModuleOp, peer: Peer, samples: Iterable[Values]) -> Report:
    def rerun(module: ModuleOp, inputs: Mapping[str, Array]) -> Array:
        with peer:
            return next(iter(peer.run(module, inputs).values()))

    with peer:
        check(Runtime(module, peer), samples, tally := Tally(WholeModel()))
    return Report([peer.name], tally, rerun=rerun, flags=peer.flags)


class Runtime(Subject):
    def __init__(self, module: ModuleOp, peer: Peer) -> None:
        function, stages = lowered_stages(module)
        super().__init__(function)
        self._module, self._peer, self._layers = module, peer, split_layers(function, stages)

    def run_whole(self, values: Values) -> list[Array]:
        inputs = {port.name: values[port.value] for port in input_ports(self.function)}
        outputs = self._peer.run(self._module, inputs)
        return [outputs[port.name] for port in output_ports(self.function)]

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        return (pair for pair in walk(self._layers, values, own_results) if pair[0].source.ops)

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        def run(values: Values) -> Array:
            return self._peer.run(*cut_out(layer.source, values))["y"]

        yield Attempt(0, run, partial(judge_layer, layer, written))
