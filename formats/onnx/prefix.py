"""A model that is cut off after one of its values."""

from onnx import ModelProto, NodeProto, helper

from .functions import read_names


def cut_off(model: ModelProto, name: str, result: str, prunes: bool = True) -> None:
    """Make the output `name` the only one, and call it `result`. The inputs all stay.

    Unless it `prunes`, so do the nodes that nothing reads any more.
    """
    graph = model.graph
    output = helper.make_value_info(result, next(x.type for x in graph.output if x.name == name))
    del graph.output[:]
    graph.output.append(output)
    if result != name:
        graph.node.append(helper.make_node("Identity", [name], [result]))
    if not prunes:
        return
    live, nodes = {result, *(port.name for port in graph.input)}, list[NodeProto]()
    for node in reversed(graph.node):
        if live.intersection(node.output):
            live.update(filter(None, read_names(node)))
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(reversed(nodes))
    for listed in (graph.initializer, graph.value_info):
        for index in reversed(range(len(listed))):
            if listed[index].name not in live:
                del listed[index]
