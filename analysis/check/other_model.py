"""Checking another compiler's version of the model, which qopt's interpreter runs."""

from collections.abc import Iterable, Iterator
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects.program import entry
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array
from ..judging.layer import judge_layer, layer_between, lowered_stages
from ..layers.split import Layer, Values, split_layers
from ..report.results import Tally
from ..report.text import Report
from ..report.whole_model import WholeModel
from .loop import Attempt, Subject, check
from .matching import Matcher, run_as


def check_file(module: ModuleOp, other: ModuleOp, name: str, samples: Iterable[Values]) -> Report:
    subject, tally = OtherModel(module, other, name), Tally(WholeModel())
    check(subject, samples, tally)
    for output, count in subject.merged.items():
        tally.layers[output].merged = count
    return Report([name], tally, flags=["--against", name])


class OtherModel(Subject):
    """Layers merge where `other` has no value that stands for the result between them."""

    def __init__(self, module: ModuleOp, other: ModuleOp, name: str) -> None:
        function, self._stages = lowered_stages(module)
        super().__init__(function)
        self._layers = split_layers(function, self._stages)
        self._new_matcher = partial(Matcher, function, entry(other), name)
        self.merged: dict[SSAValue, int] = {}

    def run_whole(self, values: Values) -> list[Array]:
        self._matcher = self._new_matcher()
        return self._matcher.run_whole(values)

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        for layer in self._layers:
            output = layer.source.output
            if not layer.source.inputs.keys() <= values.keys():
                layer = layer_between(self.function, self._stages, output, values)
            if not self._matcher.has_candidates(layer):
                continue
            written = values | layer.source.trace(values)
            for match in self._matcher.match(layer, written, partial(_agrees, layer, written)):
                self._match = match
                values[output], inside = written[output], set(layer.source.ops)
                if (count := sum(x.source.output.owner in inside for x in self._layers)) > 1:
                    self.merged[output] = count
                yield layer, written

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        run = partial(run_as, self._match, dtype_of(layer.source.output))
        yield Attempt(0, run, partial(judge_layer, layer, written))


def _agrees(layer: Layer, written: Values, got: Array) -> bool:
    return judge_layer(layer, written, got)[0].verdict in ("exact", "rounding")
