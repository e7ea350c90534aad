"""The libraries that run borrowed ops. This module imports onnx, so it is imported late."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from importlib import import_module
from threading import Lock
from typing import Any, TypeAlias, cast

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, defs, helper, numpy_helper

from ..dialects.locations import source_name
from ..dialects.onnx.borrowed import BorrowedOp, with_gaps
from ..dialects.tensors import dtype_of, shape_of
from ..errors import Error
from ..numerics.arrays import Array
from ..text import printable

REFERENCE, RUNTIME = "onnx.reference", "onnxruntime"
_Run: TypeAlias = Callable[[dict[str, Array]], Sequence[Any]]

# The reference loops over elements in Python for these, so it is second choice for many of them.
_SLOW = {
    *("AveragePool", "Col2Im", "DeformConv", "GridSample", "LpPool", "MaxPool", "MaxUnpool"),
    *("NonMaxSuppression", "RoiAlign", "ScatterElements", "ScatterND", "TfIdfVectorizer"),
    *("SVMClassifier", "SVMRegressor", "TreeEnsemble"),
    *("TreeEnsembleClassifier", "TreeEnsembleRegressor"),
}
_MANY_ELEMENTS = 10_000
# The reference ignores some of their attributes and operands, so it is always second choice.
_PARTIAL = {"GRU", "LSTM", "RNN"}
_LENDING = Lock()
"""The filters of warnings, and the seed of some reference ops, are the whole process's."""


def schema_of(op_type: str, domain: str, opset: int) -> Any:
    """ONNX's own, or `None`."""
    try:
        return defs.get_schema(op_type, min(opset, 2**31 - 1), domain)
    except (defs.SchemaError, TypeError):
        return None


@cache
def runtime() -> Any:
    """The module onnxruntime, or `None`."""
    try:
        return import_module("onnxruntime")
    except ImportError:
        return None


def attribute_protos(op: BorrowedOp) -> list[AttributeProto]:
    schema = schema_of(op.op_type, op.domain, op.opset)
    return [_attribute(name, value, schema) for name, value in op.given.items()]


def _attribute(name: str, value: Any, schema: Any) -> AttributeProto:
    from google.protobuf.message import DecodeError

    def plain(item: Any) -> Any:
        return numpy_helper.from_array(item) if hasattr(item, "dtype") else item

    try:
        if isinstance(value, bytes):
            return AttributeProto.FromString(value)
        if type(value) is not list:
            return helper.make_attribute(name, plain(value))
        items = cast(list[Any], value)
        known = schema.attributes.get(name) if schema else None
        kind: Any = None if items else int(known.type) if known else AttributeProto.INTS
        return helper.make_attribute(name, list(map(plain, items)), attr_type=kind)
    except (DecodeError, TypeError, ValueError):
        raise Error(f"attribute '{printable(name)}' has no form in ONNX") from None


def model_of(op: BorrowedOp, constants: Mapping[int, Array] | None = None) -> ModelProto:
    """The node alone, with operands x0, x1, ... and results y0, y1, ... that have no types."""
    inputs = [f"x{index}" for index in range(len(op.operands))]
    outputs = [f"y{index}" for index in range(len(op.results))]
    node = helper.make_node(
        op.op_type,
        [name or "" for name in with_gaps(inputs, op.omitted_operands)],
        [name or "" for name in with_gaps(outputs, op.omitted_results)],
        domain=op.domain,
    )
    node.attribute.extend(attribute_protos(op))
    # onnxruntime may know this version of the op, and yet not the model's opset.
    schema = schema_of(op.op_type, op.domain, op.opset)
    opsets = {"": 21, op.domain: schema.since_version if schema else op.opset}
    if not op.domain:
        opsets[""] = max(opsets[""], min(op.opset, 7)) if schema else min(op.opset, 21)
    model = ModelProto(ir_version=10)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    graph = model.graph
    graph.name = "borrowed"
    graph.node.append(node)
    for index, (name, value) in enumerate(zip(inputs, op.operands, strict=True)):
        if constants and index in constants:
            graph.initializer.append(numpy_helper.from_array(constants[index], name))
        else:
            code = helper.np_dtype_to_tensor_dtype(dtype_of(value))
            graph.input.append(helper.make_tensor_value_info(name, code, shape_of(value)))
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def session(model: ModelProto) -> Any:
    """Raises whatever onnxruntime does."""
    options = runtime().SessionOptions()
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.log_severity_level = 4
    return runtime().InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def _from_runtime(model: ModelProto) -> _Run:
    opened, options = session(model), runtime().RunOptions()
    options.log_severity_level = 4
    return lambda feeds: opened.run(None, feeds, options)


def _from_reference(model: ModelProto) -> _Run:
    from onnx.reference import ReferenceEvaluator

    copy = ModelProto()
    copy.CopyFrom(model)
    _spell_out(copy.graph.node[0], {entry.domain: entry.version for entry in model.opset_import})
    evaluator: Any = ReferenceEvaluator(copy)
    node = copy.graph.node[0]
    needs_own_types = node.op_type == "BitCast" or any(x.HasField("g") for x in node.attribute)

    def given(x: Array) -> Array:
        """Its ops may write to their operands, and round or overflow at each step of a formula."""
        is_half = x.dtype.name in ("float16", "bfloat16")
        return x.astype(np.float32 if is_half and not needs_own_types else x.dtype)

    return lambda feeds: evaluator.run(None, {name: given(x) for name, x in feeds.items()})


def _spell_out(node: NodeProto, opsets: Mapping[str, int]) -> None:
    """The reference reads most nodes as if they were in the newest opset."""
    schema = schema_of(node.op_type, node.domain, opsets[node.domain])
    if schema is None:
        raise NotImplementedError
    given = {attribute.name for attribute in node.attribute}
    for name, declared in schema.attributes.items():
        if name not in given and declared.default_value.name:
            node.attribute.append(declared.default_value)
    if node.op_type == "RoiAlign" and schema.since_version < 16:
        mode = helper.make_attribute("coordinate_transformation_mode", "output_half_pixel")
        node.attribute.append(mode)
    for attribute in node.attribute:
        if node.op_type == "GridSample" and attribute.s in (b"bilinear", b"bicubic"):
            attribute.s = attribute.s.removeprefix(b"bi")
    # It moves a point to the border, where onnxruntime and PyTorch move each of the point's taps.
    if node.op_type == "GridSample" and {b"cubic", b"border"} <= {a.s for a in node.attribute}:
        raise NotImplementedError


def summary(error: Exception) -> str:
    """A library's message on one line."""
    return printable(" ".join(str(error).split()) or type(error).__name__, 240)


class Loan:
    """One borrowed op, with the libraries that can run it."""

    def __init__(self, op: BorrowedOp) -> None:
        self._op, self._model = op, model_of(op)
        self._opened: dict[str, _Run | None] = {}

    def _open(self, lender: str) -> _Run | None:
        if lender not in self._opened:
            opener = _from_reference if lender == REFERENCE else _from_runtime
            try:
                self._opened[lender] = opener(self._model)
            except Exception:  # Neither library has one class for what it lacks.
                self._opened[lender] = None
        return self._opened[lender]

    @cached_property
    def lenders(self) -> list[str]:
        return [lender for lender in (REFERENCE, RUNTIME) if self._open(lender)]

    def _reseed(self, draw: int) -> None:
        op, node = self._op, self._model.graph.node[0]
        first = op.given.get("seed", zlib.crc32(f"{op.stream} {source_name(op)}".encode()))
        seed = (int(np.nan_to_num(first)) + 7919 * draw) % 2**24  # It is kept in a float32.
        others = [attribute for attribute in attribute_protos(op) if attribute.name != "seed"]
        del node.attribute[:]
        typed = seed if op.op_type == "Dropout" else float(seed)
        node.attribute.extend([*others, helper.make_attribute("seed", typed)])
        self._opened.clear()

    def run(self, operands: Sequence[Array], draw: int = 0) -> tuple[str, list[Array]]:
        """Who ran it, and the results. A random op gives the same for the same `draw`."""
        op = self._op
        if op.is_random:
            self._reseed(draw)
        # The checker widens floats, but a library may have the op only for the declared type.
        feeds = {
            f"x{index}": np.asarray(array, dtype_of(value), order="C")
            for index, (array, value) in enumerate(zip(operands, op.operands, strict=True))
        }
        is_slow = op.op_type in _SLOW and sum(x.size for x in operands) > _MANY_ELEMENTS
        order = (RUNTIME, REFERENCE) if is_slow or op.op_type in _PARTIAL else (REFERENCE, RUNTIME)
        failure = ""
        for lender in order:
            if run := self._open(lender):
                try:
                    with _LENDING, warnings.catch_warnings(action="ignore"):
                        return lender, list(map(np.asarray, run(feeds)))
                except Exception as error:
                    failure = f"{op.title} fails in {lender}: {summary(error)}"
        raise Error(failure or self.refusal)

    @property
    def refusal(self) -> str:
        op = self._op
        if runtime() is not None:
            return f"neither {REFERENCE} nor {RUNTIME} can run {op.title}"
        may_help = op.domain in ("", "ai.onnx.ml") or op.domain.startswith("com.microsoft")
        advice = "; `pip install onnxruntime` may help" if may_help else ""
        return f"{REFERENCE} cannot run {op.title}{advice}"
