"""Trying a peer on many cases. One that is slow to start gets them side by side in one model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, cast

from onnx import ModelProto, compose

from ...formats import load
from ..peers.process import Peer
from ..report.text import worst
from .cases.suite import Case, Graph
from .trial import RIGHT, Result, Trial, as_handed_over

_BATCH = 16
_MOST_VAIN_BATCHES = 4
"""A peer that runs no batch may take only one input, and further batches would waste its time."""


def try_cases(peer: Peer, cases: Iterable[Case]) -> Iterator[tuple[Case, Result]]:
    remaining, size = iter(cases), _BATCH if peer.starts_slowly else 1
    tried, has_helped = 0, False
    while batch := list(islice(remaining, size if has_helped or tried < _MOST_VAIN_BATCHES else 1)):
        graphs = {case: case.build() for case in batch}
        results, mixed = _try_together(peer, graphs)
        tried, has_helped = tried + 1, has_helped or bool(results)
        doubted = [case for case in batch if case not in results]
        for case in batch:
            if case in doubted:
                model, inputs = graphs[case]
                results[case] = Trial(peer, as_handed_over(peer, load(model)), inputs).result
            yield case, results[case]
        if mixed and all(results[case].outcome != "wrong" for case in doubted):
            # The fault needs several cases in one model.
            model, inputs = mixed.build()
            yield mixed, Trial(peer, load(model), inputs).result


def _try_together(peer: Peer, graphs: dict[Case, Graph]) -> tuple[dict[Case, Result], Case | None]:
    """The cases that are right in one model, and that model if it has a wrong number."""
    opsets = {case: model.opset_import[0].version for case, (model, _) in graphs.items()}
    cases = [case for case in graphs if opsets[case] == max(opsets.values())]
    if len(cases) < 2:
        return {}, None
    model, inputs = merged = side_by_side([graphs[case] for case in cases])
    trial = Trial(peer, load(model), inputs, explains=False)
    right: dict[Case, Result] = {}
    for index, case in enumerate(() if trial.whole.failure or trial.whole.unwatched else cases):
        layers = [x for x in trial.tally.layers.values() if x.name.startswith(_prefix(index))]
        if layers and (verdict := worst(x.outcome.verdict for x in layers)) in RIGHT:
            right[case] = Result(verdict)
    is_wrong = trial.result.outcome == "wrong"
    name = cases[0].name.replace("/", "-")
    return right, Case("side-by-side", "", name, lambda: merged) if is_wrong else None


def _prefix(index: int) -> str:
    return f"case{index}_"


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """One model, whose parts share no value and no dynamic size."""
    merged, inputs, opsets = ModelProto(), dict[str, Any](), dict[str, int]()
    for index, (model, given) in enumerate(graphs):
        graph = cast(Any, compose).add_prefix_graph(model.graph, prefix := _prefix(index))
        for port in (*graph.input, *graph.output):
            for size in port.type.tensor_type.shape.dim:
                if size.dim_param:
                    size.dim_param = prefix + size.dim_param
        merged.graph.MergeFrom(graph)
        merged.ir_version = model.ir_version
        inputs |= {prefix + name: array for name, array in given.items()}
        opsets |= {entry.domain: entry.version for entry in model.opset_import}
    for domain, version in opsets.items():
        merged.opset_import.add(domain=domain, version=version)
    return merged, inputs
