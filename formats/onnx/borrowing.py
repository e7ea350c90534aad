"""Keeping a node as a borrowed op: whether it is legal, and what types its results have."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, TypeProto, shape_inference
from xdsl.ir import SSAValue

from ...dialects.onnx.borrowed import BorrowedOp
from ...dialects.tensors import ANY, dtype_of, shape_of, tensor_type
from ...errors import Error
from ...interpreter.fallback_runtimes import Loan, model_of, runtime, schema_of, session, summary
from ...numerics.arrays import Array
from ..building.importer import Known
from ..building.node import NEWEST_OPSET, Node, Result, onnx_dtype
from .functions import outer_names
from .inference import result_of
from .tensors import external_tensors

_TRIAL_SIZES = (1, 8)
_MOST_TRIAL_ELEMENTS = 2**24
# What onnxruntime says of an op that it lacks, as opposed to a node that is wrong.
_LACKS = r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered|is deprecated|[Oo]pset"


def borrow(node: Node, known: Known, stream: int, is_checked: bool) -> BorrowedOp:
    """Raises `Error` for a node that is invalid, if it `is_checked`.

    `stream` tells it from the model's other random ops.
    """
    operands: list[Any] = node.operands
    if any(value is not None and not ANY.accepts(dtype_of(value)) for value in operands):
        raise Error("a borrowed op can take only tensors")
    settings = {
        "op_type": node.op_type,
        "domain": node.domain or "",
        "opset": _opset(node),
        "given": _given(node),
    }
    names = node.proto.output if node.proto else [True] * len(node.declared)
    declared = [result for result, name in zip(node.declared, names, strict=True) if name]
    if not declared:
        raise Error("it has no result")

    def build(results: Sequence[Result], **more: Any) -> BorrowedOp:
        types = (
            tensor_type(x.shape or (), np.float32 if x.dtype is None else x.dtype) for x in results
        )
        placed = [next(types) if name else None for name in names]
        op = BorrowedOp.keeping(operands, placed, **settings, **more)
        op.location = node.location
        return op

    def from_file(op: BorrowedOp, values: dict[int, Array]) -> list[Result]:
        return declared

    draft = build([Result()] * len(declared))
    values = _known_operands(draft, known)
    results = [Result()] * len(declared)
    sources: list[Callable[[BorrowedOp, dict[int, Array]], Sequence[Result]]]
    sources = [_from_onnx, _from_runtime] if is_checked else []
    sources += [from_file, _from_trial]
    for source in sources:
        if not all(result.is_complete for result in results):
            results = list(map(Result.filled, results, source(draft, values) or results))
    is_guessed = not all(result.is_complete for result in results)
    results = [result.filled(_guess(draft)) for result in results]
    op = build(results, guessed=is_guessed, stream=stream if draft.is_random else 0)
    draft.drop_all_references()
    return op


def _known_operands(op: BorrowedOp, known: Known) -> dict[int, Array]:
    return {i: array for i, value in enumerate(op.operands) if (array := known(value)) is not None}


def _opset(node: Node) -> int:
    if node.opset != NEWEST_OPSET:
        return node.opset
    schema = schema_of(node.op_type, node.domain or "", node.opset)
    return schema.since_version if schema else 1 if node.domain else 13


def _given(node: Node) -> dict[str, Any]:
    given = dict(node.attributes)
    for attribute in node.proto.attribute if node.proto else ():
        if not isinstance(attribute.name, str):
            raise Error("an attribute's name is not UTF-8")
        if not _is_plain(attribute, given.get(attribute.name)):
            for graph in (attribute.g, *attribute.graphs):
                if outer := next(outer_names(graph), None):
                    raise Error(f"its graph '{attribute.name}' reads '{outer}' from outside")
            if list(external_tensors(attribute)):
                raise Error(f"attribute '{attribute.name}' has external data")
            given[attribute.name] = attribute.SerializeToString()
    return given


def _is_plain(attribute: AttributeProto, value: Any) -> bool:
    """Whether `value`, as the reader gave it, tells all of the attribute."""
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return True
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return bool(value)
        case AttributeProto.STRING:
            return value.encode() == attribute.s
        case AttributeProto.STRINGS:
            return bool(value) and [item.encode() for item in value] == list(attribute.strings)
        case _:
            return attribute.type == AttributeProto.TENSOR and isinstance(value, np.ndarray)


def _from_onnx(op: BorrowedOp, values: dict[int, Array]) -> list[Result]:
    if (schema := schema_of(op.op_type, op.domain, op.opset)) is None:
        return []
    model, constants = model_of(op), model_of(op, values).graph.initializer
    graph = model.graph
    types, data = {x.name: x.type for x in graph.input}, {x.name: x for x in constants}
    try:
        found = shape_inference.infer_node_outputs(
            schema, graph.node[0], types, data, opset_imports=list(model.opset_import)
        )
    except Exception as error:
        if schema.deprecated:  # onnxruntime still has some of these.
            return []
        raise Error(summary(error)) from None
    results = [found.get(output.name, TypeProto()) for output in graph.output]
    if any(type.WhichOneof("value") not in (None, "tensor_type") for type in results):
        raise Error("a borrowed op can give only tensors")
    return list(map(result_of, results))


def _from_runtime(op: BorrowedOp, values: dict[int, Array]) -> list[Result]:
    is_foreign = op.domain not in ("", "ai.onnx.ml") and not op.domain.startswith("com.microsoft")
    if is_foreign or runtime() is None:
        return []
    try:
        outputs = session(model_of(op, values)).get_outputs()
    except Exception as error:
        if re.search(_LACKS, str(error)) or schema_of(op.op_type, op.domain, op.opset):
            return []
        raise Error(summary(error)) from None
    results: list[Result] = []
    for output in outputs:
        if not (element := re.fullmatch(r"tensor\((\w+)\)", output.type)):
            raise Error("a borrowed op can give only tensors")
        shape = tuple(size if isinstance(size, int) else None for size in output.shape)
        # It spells an unknown rank as it does a scalar's.
        results.append(
            Result(shape or None, onnx_dtype(TensorProto.DataType.Value(element[1].upper())))
        )
    return results


def _from_trial(op: BorrowedOp, values: dict[int, Array]) -> list[Result]:
    """Ranks and element types. Sizes may depend on the data."""
    loan = Loan(op)
    for size in _TRIAL_SIZES:
        operands = [values.get(i, _stand_in(value, size)) for i, value in enumerate(op.operands)]
        if sum(operand.size for operand in operands) <= _MOST_TRIAL_ELEMENTS:
            with suppress(Error):
                return [Result((None,) * x.ndim, x.dtype) for x in loan.run(operands)[1]]
    return []


def _stand_in(value: SSAValue, size: int) -> Array:
    shape = [size if length is None else length for length in shape_of(value)]
    return np.broadcast_to(np.ones((), dtype_of(value)), shape)


def _guess(op: BorrowedOp) -> Result:
    """Most ops keep the rank and the element type of their first operand."""
    if not op.operands:
        return Result((None,), np.dtype(np.float32))
    return Result((None,) * len(shape_of(op.operands[0])), dtype_of(op.operands[0]))


def check_declined(op: BorrowedOp, known: Known) -> None:
    """Raise `Error` unless a node that qopt's own op has declined is legal, and can be run."""
    schema, values = schema_of(op.op_type, op.domain, op.opset), _known_operands(op, known)
    # Before opset 7 only the reference has the ops, and it ignores what has since been dropped.
    is_legal = not op.guessed and (op.opset >= 7 or bool(op.domain)) and bool(Loan(op).lenders)
    for name, value in op.given.items() if schema else ():
        if isinstance(value, str) and name in schema.attributes:  # Only prose lists the choices.
            is_legal &= value in re.findall(r"\w+", schema.attributes[name].description)
    # Only a run shows whether the operands fit together.
    if not is_legal or not _from_trial(op, values):
        raise Error("it is not legal")
