"""Writing a module of `onnx` ops as a standard model."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.metadata import version

from onnx import ModelProto, helper, numpy_helper
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, OpResult, SSAValue

from ...dialects.locations import blame, source_name
from ...dialects.onnx.constant import constant_value
from ...dialects.program import Port, body_ops, entry, input_ports, output_ports
from ...errors import Error
from ...text import printable
from .opsets import in_lowest_opset
from .spelling import OnnxNode, nodes_of, type_proto

_MOST_BYTES = 2**31 - 1


class _Names:
    """Hands out names that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken, self._repeats = set(reserved), Counter[str]()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self.taken.add(name)
        return name


def export_model(module: ModuleOp) -> ModelProto:
    return export_with_names(module)[0]


def export_with_names(module: ModuleOp) -> tuple[ModelProto, dict[SSAValue, str]]:
    """Also gives each value's name in the model."""
    function = entry(module)
    inputs, outputs = input_ports(function), output_ports(function)
    nodes = nodes_of(body_ops(function))
    with blame(function):
        names, copies = _name_ports(inputs, outputs)
    opset, nodes = in_lowest_opset([*nodes, *copies])

    domains = sorted({node.domain for node in nodes} - {""})
    standard = helper.make_opsetid("", opset)
    model = ModelProto(
        # The library's newest version may be beyond what runtimes accept.
        ir_version=helper.find_min_ir_version_for([standard]),
        opset_import=[standard, *(helper.make_opsetid(domain, 1) for domain in domains)],
        producer_name="qopt",
        producer_version=version("qopt-compiler"),
    )
    graph = model.graph
    graph.name = function.sym_name.data or "main"
    for infos, ports in ((graph.input, inputs), (graph.output, outputs)):
        infos.extend(helper.make_value_info(p.name, type_proto(p.value, p.dims)) for p in ports)

    tensors, size = _Names(names.values()), 0
    for node, node_name in zip(nodes, _node_names(nodes), strict=True):
        for value in (*node.inputs, *node.outputs):
            if value is None or value in names:
                continue
            name = names[value] = tensors.fresh(_tensor_name(value, node_name))
            if (array := constant_value(value)) is None:
                graph.value_info.append(helper.make_value_info(name, type_proto(value)))
            else:
                _check_size(size := size + array.nbytes)
                graph.initializer.append(numpy_helper.from_array(array, name))
        operands = [names[value] if value else "" for value in node.inputs]
        while operands and not operands[-1]:
            operands.pop()
        results = [names[value] for value in node.outputs]
        graph.node.append(
            helper.make_node(
                node.op_type, operands, results, node_name, None, node.domain, **node.attributes
            )
        )
    return model, names


def _check_size(size: int) -> None:
    # The rest is room for the graph itself.
    if size > _MOST_BYTES - 2**25:
        raise Error("the weights exceed the 2 GiB that an .onnx file holds; write .mlir instead")


def _name_ports(
    inputs: Sequence[Port], outputs: Sequence[Port]
) -> tuple[dict[SSAValue, str], list[OnnxNode]]:
    """A tensor has one name, so an output that is an input, a constant or a repeat is a copy."""
    names = {port.value: port.name for port in inputs}
    values = {port.name: port.value for port in inputs}
    copies: list[OnnxNode] = []
    if not outputs or not all(port.name for port in (*inputs, *outputs)):
        raise Error("an ONNX model needs an output, and a name for every input and output")
    for port in outputs:
        value = port.value
        if port.name in values:
            if values[port.name] is not value:
                raise Error(f"in ONNX, '{printable(port.name)}' cannot name an input and an output")
            continue
        if value in names or constant_value(value) is not None:
            value = Block(arg_types=[value.type]).args[0]
            copies.append(OnnxNode("Identity", [port.value], [value], {}))
        names[value], values[port.name] = port.name, port.value
    return names, copies


def _node_names(nodes: Sequence[OnnxNode]) -> list[str]:
    """Where several nodes come from one, the layer gets its name, not a quantize around it."""
    sources = [source_name(node.source) if node.source else "" for node in nodes]
    owners: dict[str, OnnxNode] = {}
    for name, node in zip(sources, nodes, strict=True):
        if name and (name not in owners or (_is_boundary(owners[name]) and not _is_boundary(node))):
            owners[name] = node
    others = _Names(owners)
    return [
        name if owners.get(name) is node else others.fresh(f"{name}_" * bool(name) + node.op_type)
        for name, node in zip(sources, nodes, strict=True)
    ]


def _is_boundary(node: OnnxNode) -> bool:
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


def _tensor_name(value: SSAValue, node_name: str) -> str:
    """The IR's name for a value lacks the punctuation that its op's name may still have."""
    if not (hint := value.name_hint):
        return f"{node_name}_{'output' if constant_value(value) is None else 'constant'}"
    if isinstance(value, OpResult):
        name = source_name(value.op)
        for original in (name, f"{name}_output_{value.index}"):
            if original and _letters(original[-80:]) == _letters(hint):
                return original
    return hint


def _letters(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "", name)
