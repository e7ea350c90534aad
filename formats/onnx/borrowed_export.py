"""Writing a borrowed node in an opset in which it still means the same."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from onnx import version_converter

from ...dialects.onnx.borrowed import BorrowedOp
from ...errors import Error
from ...interpreter.fallback_runtimes import model_of, schema_of
from .node_export import OnnxNode


def borrowed_in_opset(node: OnnxNode, op: BorrowedOp, opset: int) -> OnnxNode | None:
    """The node as the standard `opset` spells it, if one node there can."""
    own, wanted = (schema_of(op.op_type, "", number) for number in (op.opset, opset))
    if op.domain or own is None or own.deprecated:
        return node
    if wanted is None or wanted.deprecated or wanted.since_version < own.since_version:
        return None
    if wanted.since_version == own.since_version:
        return node
    model = model_of(op)
    try:
        converted: Any = version_converter.convert_version(model, opset).graph
    except Exception:  # It has no adapter for the op.
        return None
    if len(converted.node) != 1 or converted.node[0].input != model.graph.node[0].input:
        return None
    return replace(node, kept=list(converted.node[0].attribute))


def domain_versions(nodes: Iterable[OnnxNode]) -> dict[str, int]:
    """The version to import of each domain but the standard one."""
    versions: dict[str, int] = {}
    for node in nodes:
        version = node.source.opset if isinstance(node.source, BorrowedOp) else 1
        if node.domain and versions.setdefault(node.domain, version) != version:
            raise Error(f"one ONNX model cannot import two versions of domain '{node.domain}'")
    return dict(sorted(versions.items()))
