"""Replacing If nodes by the branches that a run takes."""

from collections.abc import Mapping

from onnx import GraphProto, ModelProto, NodeProto, helper

from .functions import rename_graph


def with_branches(model: ModelProto, taken: Mapping[str, str]) -> ModelProto:
    """`taken` names a branch for the first output of each If to replace."""
    (flat := ModelProto()).CopyFrom(model)
    nodes: list[NodeProto] = []
    for node in flat.graph.node:
        name = taken.get(next(iter(node.output), ""))
        branch = next((attribute.g for attribute in node.attribute if attribute.name == name), None)
        nodes += [node] if branch is None else _inlined(node, branch, flat.graph)
    names = set[str]()
    for index, node in enumerate(nodes):
        if node.name and node.name in names:  # Graphs need not agree on their nodes' names.
            node.name += f".{index}"
        names.add(node.name)
    del flat.graph.node[:]
    flat.graph.node.extend(nodes)
    return flat


def _inlined(node: NodeProto, branch: GraphProto, graph: GraphProto) -> list[NodeProto]:
    computed = {name for inner in branch.node for name in inner.output}
    pairs = zip((info.name for info in branch.output), node.output, strict=True)
    results = {name: result for name, result in pairs if name in computed and result}
    rename_graph(branch, lambda name: results.get(name, f"{node.output[0]}/{name}"), str, {})
    graph.initializer.extend(branch.initializer)
    graph.sparse_initializer.extend(branch.sparse_initializer)
    pairs = zip((info.name for info in branch.output), node.output, strict=True)
    copies = [helper.make_node("Identity", [a], [b]) for a, b in pairs if b and a != b]
    return [*branch.node, *copies]
