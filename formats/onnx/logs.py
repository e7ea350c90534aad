"""A value inside a body cannot be an output, but a log of it can: its elements from every run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx.control import ControlFlow
from ...dialects.tensors import dtype_of, shape_of
from ...numerics.arrays import Array, DType
from .functions import result_names
from .node_export import type_proto

Route = list[tuple[NodeProto, GraphProto]]
"""The nodes around a value, from the outermost, each with its graph that leads to the value."""


def route_to(value: SSAValue, graph: GraphProto, names: Mapping[SSAValue, str]) -> Route | None:
    """`None` if the file has no such place, as for the inside of a function or of an LSTM."""
    if not isinstance(value.owner, Op) or value.owner.parent is None:
        return None
    outer, route = value.owner.parent_op(), Route()
    if isinstance(outer, ControlFlow):
        named = next((result for result in outer.results if result in names), None)
        if named is None or (route := route_to(named, graph, names)) is None:
            return None
        node = _node_of(names[named], route[-1][1] if route else graph)
        name = outer.BODIES[outer.bodies.index(value.owner.parent)]
        inner = next((x.g for x in node.attribute if x.name == name), None) if node else None
        if node is None or inner is None or (node.op_type != "If" and not _has_all(node, inner)):
            return None
        route.append((node, graph := inner))
    return route if _node_of(names.get(value), graph) else None


def _node_of(name: str | None, graph: GraphProto) -> NodeProto | None:
    return next((node for node in graph.node if name in node.output), None)


def _has_all(loop: NodeProto, body: GraphProto) -> bool:
    """Whether it lists every operand and result, so that one more can follow them."""
    is_loop = loop.op_type == "Loop"
    return len(loop.output) == len(body.output) - is_loop and len(loop.input) == len(body.input)


def with_tensors(
    model: ModelProto, wanted: Mapping[str, SSAValue], names: Mapping[SSAValue, str]
) -> ModelProto:
    """A model whose main graph has these names: logs of bodies' values, or results left out."""
    present = {name for node in model.graph.node for name in node.output}
    if present.issuperset(wanted):
        return model
    (logged := ModelProto()).CopyFrom(model)
    for node in logged.graph.node:
        if node.output and (first := result_names(node)[0]) in wanted:
            node.output[0] = first
            present.add(first)
    for name, value in (item for item in wanted.items() if item[0] not in present):
        route = route_to(value, logged.graph, names) or []
        graphs = [logged.graph, *(graph for _, graph in route)]
        source, shape = names[value], shape_of(value)
        for depth, (node, body) in reversed(list(enumerate(route))):
            log = _Log(f"{name}.{depth}" if depth else name, dtype_of(value), node, graphs[depth])
            if node.op_type == "If":
                log.choose(source, body)
            elif node.op_type == "Scan" or None not in shape:
                log.stack(source, body, type_proto(value) if source == names[value] else None)
            else:
                log.carry(source, body)
            source, shape = log.name, (None,)
    return logged


class _Log:
    """Takes a tensor out through one node, which stands in `graph`, as the vector `name`."""

    def __init__(self, name: str, dtype: DType, node: NodeProto, graph: GraphProto) -> None:
        self.name, self._node, self._graph = name, node, graph
        self._empty = np.zeros(0, dtype)
        self._vector = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), [None])

    def choose(self, source: str, body: GraphProto) -> None:
        for attribute in self._node.attribute:
            name, branch = f"{self.name}.{attribute.name}", attribute.g
            if branch is body:
                self._flatten(branch, source, name)
            else:
                self._add(branch, "Identity", [self._constant(branch, name, self._empty)], name)
            branch.output.append(helper.make_value_info(name, self._vector))
        self._node.output.append(self.name)

    def stack(self, source: str, body: GraphProto, type: TypeProto | None) -> None:
        row, rows = f"{self.name}.row", f"{self.name}.rows"
        self._add(body, "Identity", [source], row)
        body.output.append(helper.make_value_info(row, type or self._vector))
        self._node.output.append(rows)
        for attribute in self._node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        self._flatten(self._graph, rows, self.name)

    def carry(self, source: str, body: GraphProto) -> None:
        """The rows of a stack must have one shape, but a carried value may grow."""
        before, row, after = (f"{self.name}.{part}" for part in ("before", "row", "after"))
        carried = len(body.input) - 2
        self._flatten(body, source, row)
        self._add(body, "Concat", [before, row], after, axis=0)
        body.input.append(helper.make_value_info(before, self._vector))
        body.output.insert(1 + carried, helper.make_value_info(after, self._vector))
        self._node.input.append(self._constant(self._graph, self.name, self._empty))
        self._node.output.insert(carried, self.name)

    def _flatten(self, graph: GraphProto, source: str, name: str) -> None:
        shape = self._constant(graph, f"{name}.shape", np.array([-1], np.int64))
        self._add(graph, "Reshape", [source, shape], name)

    @staticmethod
    def _constant(graph: GraphProto, name: str, array: Array) -> str:
        tensor = numpy_helper.from_array(array, name := f"{name}.constant")
        graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        return name

    @staticmethod
    def _add(graph: GraphProto, kind: str, operands: list[str], name: str, **how: Any) -> None:
        graph.node.append(helper.make_node(kind, operands, [name], **how))
