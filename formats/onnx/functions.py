"""Replacing calls of a model's own functions by their bodies.

`onnx.inliner` does not serve: it drops attributes' defaults, and skips functions of another opset.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    helper,
)
from onnx.defs import onnx_opset_version

from ...errors import Error
from .tensors import text

_MOST_DEPTH, _MOST_NODES, _MOST_BYTES = 50, 100_000, 2**30

_Key = tuple[str, str, str]


class FlatNode(NamedTuple):
    proto: NodeProto
    opsets: dict[str, int]
    """Those of the function that it comes from, or else the model's."""


def domain_of(entry: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else text(entry.domain)


def node_name(node: NodeProto) -> str:
    return text(node.name or next(filter(None, node.output), ""))


def result_names(node: NodeProto) -> list[str]:
    """A first result that is left out, such as an LSTM's states, gets a name to be asked for by."""
    first = (
        name or f"qopt.first/{next(filter(None, node.output), '')}" for name in node.output[:1]
    )
    return [*first, *node.output[1:]]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _initializers(graph: GraphProto) -> list[TensorProto]:
    """A sparse one is named by its values."""
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def _defined_names(graph: GraphProto) -> set[str]:
    given = (value.name for value in (*graph.input, *_initializers(graph)))
    return {"", *given, *(name for node in graph.node for name in node.output)}


def read_names(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs read from outside."""
    captured = (name for graph in subgraphs(node) for name in outer_names(graph))
    return [*filter(None, node.input), *captured]


def outer_names(graph: GraphProto) -> Iterator[str]:
    defined, read = _defined_names(graph), [info.name for info in graph.output]
    read += (name for node in graph.node for name in read_names(node))
    return (name for name in read if name not in defined)


def _opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in owner.opset_import}
    opset, newest = opsets.get("", 1), onnx_opset_version()
    if not 1 <= opset <= newest:
        raise Error(f"opset {opset} is unknown; the installed onnx has 1 to {newest}")
    return opsets


class Inliner:
    def __init__(self, model: ModelProto) -> None:
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        if len(self.functions) != len(model.functions):
            raise Error("a function is defined twice")
        graph = model.graph
        self.taken = {name for node in graph.node for name in (*node.input, *node.output)}
        for values in (graph.input, graph.output, _initializers(graph), graph.value_info):
            self.taken.update(value.name for value in values)
        self.nodes = self.bytes = 0
        self._opsets = _opsets(model)

    def flat_nodes(self, graph: GraphProto, caller: FlatNode | None) -> list[FlatNode]:
        """The nodes of the model's graph, or of one of the `caller`'s, without calls.

        What a call brings in is named `call/inner`.
        """
        self.taken |= _defined_names(graph)
        return list(self._expand(graph.node, caller.opsets if caller else self._opsets, ()))

    def _expand(
        self, nodes: Iterable[NodeProto], opsets: dict[str, int], callers: tuple[_Key, ...]
    ) -> Iterator[FlatNode]:
        for node in nodes:
            key = (domain_of(node), node.op_type, node.overload)
            if (function := self.functions.get(key)) is None:
                yield FlatNode(node, opsets)
            elif key in callers:
                raise Error(f"function '{text(function.name)}' calls itself")
            elif len(callers) == _MOST_DEPTH:
                raise Error(f"calls of functions nest more than {_MOST_DEPTH} deep")
            else:
                body = self._body(node, function)
                yield from self._expand(body, opsets | _opsets(function), (*callers, key))

    def _body(self, call: NodeProto, function: FunctionProto) -> Iterator[NodeProto]:
        attributes, prefix = _attributes(call, function), node_name(call)
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise Error(f"'{prefix}' has more operands or results than '{text(function.name)}'")
        names = dict.fromkeys(["", *function.input], "")
        names.update(zip(function.input, call.input, strict=False))
        returned = [pair for pair in zip(function.output, call.output, strict=False) if pair[1]]
        for name in (name for node in function.node for name in node.output if name):
            if name in names:
                raise Error(f"function '{text(function.name)}' defines '{text(name)}' twice")
            names[name] = dict(returned).get(name) or self._fresh(f"{prefix}/{text(name)}")

        def outer(name: str) -> str:
            if name not in names:
                raise Error(f"function '{text(function.name)}' does not define '{text(name)}'")
            return text(names[name])

        for node in function.node:
            copy = NodeProto(op_type=text(node.op_type), domain=text(node.domain))
            copy.name, copy.overload = f"{prefix}/{node_name(node)}", text(node.overload)
            copy.input.extend(map(outer, node.input))
            copy.output.extend(map(outer, node.output))
            copy.attribute.extend(_bound(node, attributes, outer))
            yield self._counted(copy)
        for name, result in returned:
            if outer(name) != result:  # It is an input, or is returned twice.
                yield self._counted(helper.make_node("Identity", [outer(name)], [result], prefix))

    def _fresh(self, name: str) -> str:
        while name in self.taken:
            name += f".{len(self.taken)}"
        self.taken.add(name)
        return name

    def _counted(self, node: NodeProto) -> NodeProto:
        self.nodes, self.bytes = self.nodes + 1, self.bytes + node.ByteSize()
        if self.nodes > _MOST_NODES or self.bytes > _MOST_BYTES:
            raise Error(f"the functions expand to more than {_MOST_NODES:,} nodes or 1 GiB")
        return node


def _bound(
    node: NodeProto, given: dict[str, AttributeProto], outer: Callable[[str], str]
) -> Iterator[AttributeProto]:
    """A node's attributes in one call of its function, where `outer` renames the values."""
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if (found := given.get(reference) if reference else attribute) is not None:
            (copy := AttributeProto()).CopyFrom(found)
            copy.name = text(attribute.name)
            if copy.type == AttributeProto.GRAPH and not reference:
                # The graph's own names change too, so that they hide none of the caller's.
                rename_graph(copy.g, "{}'".format, outer, given)
            yield copy


def rename_graph(
    graph: GraphProto,
    own: Callable[[str], str],
    outer: Callable[[str], str],
    given: dict[str, AttributeProto],
) -> None:
    """Rename what it defines and what it reads from outside, and fill in the `given` attributes."""
    defined = _defined_names(graph)

    def renamed(name: str) -> str:
        return name and own(text(name)) if name in defined else outer(name)

    for node in graph.node:
        attributes = list(_bound(node, given, renamed))
        node.name = node_name(node)
        node.input[:] = [*map(renamed, node.input)]
        node.output[:] = [*map(renamed, node.output)]
        del node.attribute[:]
        node.attribute.extend(attributes)
    for value in (*graph.input, *graph.output, *_initializers(graph), *graph.value_info):
        value.name = renamed(value.name)


def _attributes(call: NodeProto, function: FunctionProto) -> dict[str, AttributeProto]:
    declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
    if unknown := [given.name for given in call.attribute if given.name not in declared]:
        raise Error(f"'{node_name(call)}': unknown attribute '{text(unknown[0])}'")
    return {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
