"""Reading an op as the function body that ONNX defines it by."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, ModelProto, OperatorSetIdProto, helper
from xdsl.ir import SSAValue

from ...dialects.onnx.borrowed import BorrowedOp, with_gaps
from ...dialects.tensors import dtype_of
from ...errors import Error
from ...interpreter.fallback_runtimes import model_of, schema_of
from ...numerics.arrays import is_narrow_float
from ..building.node import Node, Result
from .functions import Inliner, domain_of
from .tensors import read_tensor, text


def expand(op: BorrowedOp, read: Callable[[Node], Sequence[SSAValue]]) -> list[SSAValue] | None:
    """The op's results, from `read` on each node of its body. `None` if no body serves."""
    # In a narrow float, a body would round after each of its steps, where the op rounds once.
    if any(is_narrow_float(dtype_of(x)) for x in op.operands):
        return None
    model = model_of(op)
    if (function := _function(op, model)) is None:
        return None
    model.functions.append(function)
    graph = model.graph
    values: dict[str, Any] = {x.name: v for x, v in zip(graph.input, op.operands, strict=True)}
    for proto, opsets in Inliner(model).flat_nodes(graph, None):
        domain = domain_of(proto)
        node = Node(
            proto.op_type,
            [values[name] if name else None for name in proto.input],
            {attribute.name: _value(attribute) for attribute in proto.attribute},
            op.location,
            [Result(used=bool(name)) for name in proto.output],
            domain,
            opsets[domain],
        )
        values.update(zip(proto.output, read(node), strict=False))
    if not all(output.name in values for output in graph.output):
        return None
    return [values[output.name] for output in graph.output]


def _function(op: BorrowedOp, model: ModelProto) -> FunctionProto | None:
    if (schema := schema_of(op.op_type, op.domain, op.opset)) is None:
        return None
    node = model.graph.node[0]
    if schema.has_context_dependent_function:
        types = with_gaps(
            [x.type.SerializeToString() for x in model.graph.input], op.omitted_operands
        )
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                min(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [type or b"" for type in types],
            )
        except (ValueError, RuntimeError):
            return None
    elif schema.has_function:
        data = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        return None
    function = FunctionProto.FromString(data)
    function.name, function.domain = op.op_type, op.domain
    if not function.opset_import:
        function.opset_import.append(OperatorSetIdProto(version=schema.since_version))
    del function.attribute[:]
    function.attribute.extend(schema.attributes)
    defaults = (declared.default_value for declared in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None


def _value(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t)
        case AttributeProto.STRING:
            return text(attribute.s)
        case AttributeProto.GRAPH:
            raise Error("the body has control flow")
        case _:
            return helper.get_attribute_value(attribute)
