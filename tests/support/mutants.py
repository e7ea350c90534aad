"""Handing a planted fault to the checker, and knowing without the checker what it must say."""

import shlex
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx

import qopt
from qopt.analysis.inputs import sample_inputs

from . import planting
from .planting import KINDS, Unsuited, plant, run_unoptimized
from .small_models import small_model

ROUTES = ("file", "scrambled", "command")


class Mutant(NamedTuple):
    model: str
    kind: str = "unchanged"
    node: str = ""

    def proto(self):
        source = small_model(self.model)
        return plant(source, self.kind, self.node) if self.node else source


@cache
def module(model):
    return qopt.load(small_model(model))


def mutants(model, kind):
    """That kind of fault at each node that it suits."""
    found = []
    for node in small_model(model).graph.node:
        if node.op_type in KINDS[kind][0]:
            with suppress(Unsuited):
                plant(small_model(model), kind, node.name)
                found.append(Mutant(model, kind, node.name))
    return found


def own_layer(mutant):
    """The name and the result of the node's layer. In these models a layer has one main op."""
    nodes = small_model(mutant.model).graph.node
    node = next(node for node in nodes if node.name == mutant.node)
    if node.op_type == "QuantizeLinear":
        main = next((other for other in nodes if node.input[0] in other.output), node)
        return main.name, node.output[0]
    readers = [other for other in nodes if node.output[0] in other.input]
    is_quantized = [other.op_type for other in readers] == ["QuantizeLinear"]
    return node.name, (readers[0] if is_quantized else node).output[0]


def _value(proto, name, inputs):
    watched = onnx.ModelProto()
    watched.CopyFrom(proto)
    del watched.graph.output[:]
    watched.graph.output.add(name=name)
    return run_unoptimized(watched, inputs)[name]


def is_beyond_bound(mutant):
    """Whether onnxruntime sees the layer's result move by more than any rounding could move it."""
    inputs, (_, name) = sample_inputs(module(mutant.model)), own_layer(mutant)
    right, got = (_value(m, name, inputs) for m in (small_model(mutant.model), mutant.proto()))
    distance = np.abs(got.astype(np.float64) - right)
    if right.dtype.kind == "f":  # Sums of under 100 float32 terms are good to 1e-5 of their size.
        return not distance.max() <= 1e-3 * np.abs(right).max()
    # Codes may differ by one at a tie, and an eighth of the seeded values are ties.
    return distance.max() > 1 or distance.mean() > 0.2


def is_cancelled(mutant):
    """Whether the mutant is the same function, as when Softmax cancels the bias of the keys."""
    source = small_model(mutant.model)
    inputs, name = sample_inputs(module(mutant.model)), source.graph.output[0].name
    right, got = (_value(proto, name, inputs) for proto in (source, mutant.proto()))
    return np.abs(got - right).max() <= 1e-5 * np.abs(right).max()


def scrambled(proto):
    """The model without its Identity nodes, and with no name left but its inputs' and outputs'."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    graph = copy.graph
    del graph.value_info[:]
    names = {port.name: port.name for port in (*graph.input, *graph.output)} | {"": ""}
    numbers = iter(np.random.default_rng(0).permutation(10_000))

    def rename(name):
        return names.setdefault(name, f"v{next(numbers)}")

    for tensor in graph.initializer:
        tensor.name = rename(tensor.name)
    for node in list(graph.node):
        node.input[:] = [rename(name) for name in node.input]
        if node.op_type == "Identity" and node.output[0] not in names:
            names[node.output[0]] = node.input[0]
            graph.node.remove(node)
        else:
            node.name, node.output[:] = f"n{next(numbers)}", [rename(name) for name in node.output]
    return copy


def check(mutant, route):
    """The checker's report, as JSON."""
    if route == "command":
        kind = mutant.kind if mutant.node else "zeros"  # At no node, a fault changes nothing.
        words = [sys.executable, "-P", planting.__file__, kind, mutant.node or "nowhere"]
        peer = {"against_command": shlex.join(words)}
    else:
        proto = mutant.proto()
        peer = {"against": qopt.load(scrambled(proto) if route == "scrambled" else proto)}
    return qopt.check(module(mutant.model), quiet=True, **peer).to_json()


def blamed(report):
    """The first wrong layer of a report whose verdict is `wrong`."""
    return (report["first_wrong"] or {}).get("name") if report["verdict"] == "wrong" else None


def raises_alarm(report):
    verdicts = {report["verdict"], *(layer["verdict"] for layer in report["layers"])}
    return not verdicts.isdisjoint({"wrong", "unjudged"})
