"""Result types from the onnx library, for ops that have no rule of their own."""

from collections.abc import Callable
from typing import Any, cast

import onnx
from onnx import defs, helper, numpy_helper, shape_inference
from xdsl.ir import SSAValue

from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of, shape_of
from ...errors import Error
from ...numerics.arrays import Array
from ..building.node import Node, Result, element_code, onnx_dtype
from .tensors import declared_shape


def infer_results(
    node: Node, known: Callable[[SSAValue], Array | None] = constant_value
) -> list[Result]:
    """One entry for each declared result. `known` gives operands such as axes and sizes."""
    try:
        opset = min(node.opset, defs.onnx_opset_version())
        schema = defs.get_schema(node.op_type, opset, node.domain or "")
    except defs.SchemaError:
        return [Result()] * len(node.declared)
    inputs = ["" if value is None else f"x{i}" for i, value in enumerate(node.operands)]
    outputs = [f"y{i}" for i in range(len(node.declared))]
    types: dict[str, onnx.TypeProto] = {}
    data: dict[str, onnx.TensorProto] = {}
    for name, value in zip(inputs, node.operands, strict=True):
        if isinstance(value, SSAValue):
            code = element_code(dtype_of(value))
            types[name] = helper.make_tensor_type_proto(code, shape_of(value))
            if (array := known(value)) is not None:
                data[name] = numpy_helper.from_array(array, name)
    try:
        proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        proto.attribute.extend(_attribute(schema, *entry) for entry in node.attributes.items())
        found = shape_inference.infer_node_outputs(schema, proto, types, data)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise Error(" ".join(str(error).split())) from None
    return [result_of(found.get(name, onnx.TypeProto())) for name in outputs]


def _attribute(schema: defs.OpSchema, name: str, value: Any) -> onnx.AttributeProto:
    if name not in schema.attributes:
        raise Error(f"attribute '{name}' does not exist in this opset")
    kind: Any = int(cast(Any, schema.attributes[name].type))
    if kind == onnx.AttributeProto.TENSOR:
        value = numpy_helper.from_array(value)
    try:
        return helper.make_attribute(name, value, attr_type=kind)
    except TypeError:
        raise Error(f"attribute '{name}' has the wrong type") from None


def result_of(type: onnx.TypeProto) -> Result:
    code = type.tensor_type.elem_type
    return Result(declared_shape(type), onnx_dtype(code) if code else None)
