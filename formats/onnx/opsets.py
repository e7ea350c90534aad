"""The lowest opset that can spell all of some nodes. The schemas decide."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from onnx import defs, helper, shape_inference
from xdsl.ir import SSAValue

from ...dialects.onnx.borrowed import BorrowedOp
from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of, shape_of
from ...errors import Error
from ...numerics.arrays import compatible, is_float
from .borrowed_export import borrowed_in_opset
from .node_export import OnnxNode, refusal, type_proto
from .schemas import Form, misfit, standard_schema
from .tensors import declared_shape

_OLDEST_OPSET = 13
# A schema does not list an attribute's choices.
_CHOICE_SINCE = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18}
_FLOORED_FLOAT_MOD_SINCE = 28


def in_lowest_opset(nodes: Sequence[OnnxNode]) -> tuple[int, list[OnnxNode]]:
    newest = defs.onnx_opset_version()
    for opset in range(_OLDEST_OPSET, newest + 1):
        if all(_spell(node, opset) for node in nodes):
            return opset, [spelled for node in nodes if (spelled := _spell(node, opset))]
    misfits = [node.source for node in nodes if node.source and not _spell(node, newest)]
    cause = f"no ONNX opset up to {newest} has the types and attributes of"
    raise refusal(cause, misfits) if misfits else Error(f"{cause} the outputs")


def _spell(node: OnnxNode, opset: int) -> OnnxNode | None:
    if isinstance(node.source, BorrowedOp):
        return borrowed_in_opset(node, node.source, opset)
    if node.domain:
        return node
    schema = standard_schema(node.op_type, opset)
    if schema is None or schema.deprecated:
        return None
    node = _older_spelling(node, schema)
    choices = [value for value in node.attributes.values() if isinstance(value, str)]
    fits = (
        not misfit(Form.of(node.op_type, node.attributes, node.inputs, node.outputs), opset)
        and all(_CHOICE_SINCE.get(choice, 0) <= opset for choice in choices)
        and (opset >= _FLOORED_FLOAT_MOD_SINCE or not _is_floored_float_mod(node))
        and (not node.attributes.get("ceil_mode") or _infers_shape(node, schema))
    )
    return node if fits else None


def _is_floored_float_mod(node: OnnxNode) -> bool:
    is_floored = node.op_type == "Mod" and not node.attributes.get("fmod")
    return is_floored and is_float(dtype_of(node.outputs[0]))


def _older_spelling(node: OnnxNode, schema: Any) -> OnnxNode:
    attributes = dict(node.attributes)
    if node.op_type.startswith("Reduce") and "axes" in schema.attributes:
        if (axes := constant_value(node.inputs[1])) is not None:
            if axes.size:
                attributes["axes"] = axes.ravel().tolist()
                attributes.pop("noop_with_empty_axes", None)
            return replace(node, inputs=node.inputs[:1], attributes=attributes)
    elif "num_outputs" in attributes and "num_outputs" not in schema.attributes:
        shapes = {shape_of(output) for output in node.outputs}
        if len(shapes) == 1 and shapes.pop()[attributes.get("axis", 0)] is not None:
            del attributes["num_outputs"]
    return replace(node, attributes=attributes)


def _infers_shape(node: OnnxNode, schema: Any) -> bool:
    """Before opset 22, a pool's `ceil_mode` counts a last window that starts in the padding."""
    proto = helper.make_node(node.op_type, ["x"], ["y"], **node.attributes)
    types = {"x": type_proto(cast(SSAValue, node.inputs[0]))}
    shape = declared_shape(shape_inference.infer_node_outputs(schema, proto, types)["y"])
    return shape is None or compatible(shape, shape_of(node.outputs[0]))
