"""Handing a stack to the checker through each source of traces.

A runtime is a function from an ONNX model to a function from inputs to outputs.
"""

from unittest import mock

import numpy as np
import onnx

import qopt
from qopt.analysis.judging.verdicts import Failed
from qopt.peers import TIME_LIMIT
from qopt.peers.peer import Peer
from qopt.peers.worker import INPUTS

from .planting import unoptimized

PEERS, FILES = ("watched", "target", "prefixes"), ("file", "scrambled")
SOURCES = PEERS + FILES


class InProcess(Peer):
    """As a plugin's peer, without the second or two that its process takes to start."""

    def __init__(self, runtime):
        super().__init__("simulator", [], TIME_LIMIT)
        self._runtime, self._prepared = runtime, {}

    def _execute(self, folder, model, disabled):
        try:
            if model.data not in self._prepared:
                self._prepared[model.data] = self._runtime(onnx.load_from_string(model.data))
            return self._prepared[model.data](dict(np.load(folder / INPUTS)))
        except Exception as error:
            raise Failed(str(error)) from None

    def close(self):
        self._prepared.clear()


def held(runtime, source, compiled):
    """The runtime, refusing each model that would give a better source of traces."""

    def prepare(model):
        graph, own = model.graph, compiled.graph
        if source == "prefixes" and len(graph.output) > 1 and graph.output != own.output:
            raise RuntimeError("intermediate tensors cannot be outputs")
        if source == "target" and (graph.node != own.node or graph.output != own.output):
            raise RuntimeError("only the compiled model runs here")
        return runtime(model)

    return prepare


def scrambled(proto):
    """The model without its Identity nodes, and with no name left but its inputs' and outputs'."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    names = {port.name: port.name for port in (*copy.graph.input, *copy.graph.output)} | {"": ""}
    numbers = iter(np.random.default_rng(0).permutation(10_000))

    def rename(name):
        return names.setdefault(name, f"v{next(numbers)}")

    def scramble(graph):
        del graph.value_info[:]
        for named in (*graph.initializer, *graph.input, *graph.output):
            named.name = rename(named.name)
        for node in list(graph.node):
            node.input[:] = map(rename, list(node.input))
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    scramble(attribute.g)
            if node.op_type == "Identity" and node.output[0] not in names:
                names[node.output[0]] = node.input[0]
                graph.node.remove(node)
            else:
                node.name, node.output[:] = f"n{next(numbers)}", [*map(rename, node.output)]

    scramble(copy.graph)
    return copy


def check_runtime(model, runtime, source, inputs=None):
    peer = InProcess(held(runtime, source, model))
    with mock.patch("qopt.checks.check.against.find_peer", return_value=peer):
        return qopt.check(qopt.load(model), inputs, against_command="simulator", quiet=True)


def check_compiler(model, rewrite, source, inputs=None):
    """The report on a stack that rewrites each model, and then runs it or writes it to a file."""
    if source in PEERS:
        return check_runtime(model, lambda given: unoptimized(rewrite(given)), source, inputs)
    file = scrambled(rewrite(model)) if source == "scrambled" else rewrite(model)
    return qopt.check(qopt.load(model), inputs, against=qopt.load(file), quiet=True)


def passes(report):
    """Whether the command would exit with 0."""
    return report.verdict in ("exact", "rounding")


def blamed(report):
    """The name of the first wrong layer, if there is one."""
    return report.first_wrong and report.first_wrong.name
