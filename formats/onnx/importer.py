"""Builds a function of `onnx` ops from nodes. It knows no op by name: the dialect does."""

import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, OpResult, SSAValue, SSAValues

from ...dialects.base import Op, declared_properties, ops_of
from ...dialects.locations import name_in, position_in
from ...dialects.program import Port, build_function
from ...dialects.tensors import Tensor, tensor_type
from ...errors import Error
from ...numerics.arrays import Array
from ...text import first_few, printable
from .emit import Emitter
from .known_values import KnownValues
from .node import NEWEST_OPSET, Node, Result
from .rewrites import REWRITES, Rewrite
from .upgrades import UPGRADES

_MICROSOFT = "com.microsoft"
_MICROSOFT_TWINS = ("QuantizeLinear", "DequantizeLinear")
_UNSUPPORTED = "unsupported op"
_MOST_CAUSES, _MOST_OPS = 8, 60


class Problems:
    """Everything that is wrong with a file, so that the user learns it all at once."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[LocationAttr]] = {}

    def add(self, what: str, where: LocationAttr, cause: str = _UNSUPPORTED) -> None:
        self._places.setdefault((printable(what, 80), printable(cause, 400)), []).append(where)

    @contextmanager
    def collect(self, what: str, where: LocationAttr) -> Generator[None]:
        """Note an `Error` raised inside, and carry on behind the block."""
        try:
            yield
        except Error as error:
            self.add(what, where, str(error))

    def refuse(self) -> None:
        if not self._places:
            return
        start = position_in(next(iter(self._places.values()))[0])
        ops: list[str] = []
        causes: list[str] = []
        for (what, cause), (first, *others) in self._places.items():
            name, place = printable(name_in(first)), position_in(first)
            what += f" '{name}'" if name else f" at {place}" * (place != start)
            what += f" (and {len(others)} more)" * bool(others)
            if cause == _UNSUPPORTED:
                ops.append(what)
            else:
                causes.append(f"{what}: {cause}")
        if ops:
            causes.insert(0, f"{_UNSUPPORTED}{'s' * (len(ops) > 1)} {first_few(ops, _MOST_OPS)}")
        raise Error(f"{printable(start, 1000)}: {first_few(causes, _MOST_CAUSES, '; ')}")


class Importer:
    """Carries on after a problem. What a refused node would have given is `unknown`."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.body = Block()
        self.unknown: SSAValue = Block(arg_types=[tensor_type((), np.float32)]).args[0]
        kinds = (cast(type[Op], kind) for kind in ops_of("onnx"))
        self._kinds = {kind.name: kind for kind in kinds if not kind.GIVES_CONTAINERS}
        self.known = KnownValues()

    def add_argument(self, type: Tensor) -> SSAValue:
        return self.body.insert_arg(type, len(self.body.args))

    @contextmanager
    def inside(self, body: Block) -> Generator[None]:
        """Append to another block for a while."""
        outer, self.body = self.body, body
        try:
            yield
        finally:
            self.body = outer

    def add_constant(self, values: Array, where: LocationAttr) -> SSAValue:
        return self.add(Node("Constant", [], {"value": values}, where))[0]

    def add(self, node: Node) -> list[SSAValue]:
        """Append the node's op, and give one value for each declared result."""
        results: Sequence[SSAValue] = ()
        if any(self._find(node)):
            with self.problems.collect(f"onnx.{node.op_type}", node.location):
                results = self.read(node)
        else:
            self.problems.add(f"{node.domain or 'onnx'}.{node.op_type}", node.location)
        return [*results, *[self.unknown] * (len(node.declared) - len(results))]

    def _find(self, node: Node) -> tuple[type[Op] | None, Rewrite | None]:
        """The node's op and its rewrite. Outside ONNX's domain, a rewrite's key has its domain."""
        kind = self._kinds.get(f"onnx.{node.op_type}")
        is_twin = node.domain == _MICROSOFT and node.op_type in _MICROSOFT_TWINS
        if is_twin or node.domain in (None, getattr(kind, "DOMAIN", "")):
            rewrite = REWRITES.get(node.op_type)
            if kind or rewrite or node.domain == "":
                return kind, rewrite
        domain = _MICROSOFT if node.domain is None else node.domain
        return None, REWRITES.get(f"{domain}.{node.op_type}")

    def read(self, original: Node) -> Sequence[SSAValue]:
        """Like `add`, but it raises what is wrong with the node as a whole."""
        node = replace(original, operands=[*original.operands], attributes={**original.attributes})
        kind, rewrite = self._find(node)
        for upgrade in UPGRADES.get(node.op_type, ()) if kind or not node.domain else ():
            upgrade(node)
        if (kind and not self._accepts_attributes(kind, node)) or any(
            operand is self.unknown for operand in node.operands
        ):
            return ()
        operands = [
            self.add_constant(operand, node.location)
            if isinstance(operand, np.ndarray)
            else operand
            for operand in node.operands
        ]
        node.operands = [*operands]
        if results := rewrite and rewrite(node, Emitter(self, node)):
            _check_results(node, len(results))
            return results[: len(node.declared)]
        if kind is None:
            raise Error("this form of it is not supported")
        _check_results(node, kind.MOST_RESULTS)
        return self._build(kind, node, operands)

    def _build(
        self, kind: type[Op], node: Node, operands: Sequence[SSAValue | None]
    ) -> Sequence[SSAValue]:
        # The op is asked for its result types, so it must exist before them.
        op = kind.of(operands, self.unknown.type, **node.attributes)
        op.results = SSAValues(())
        op.verify_operands()
        types = _result_types(op, node, self.known)
        op.results = SSAValues(OpResult(type, op, index) for index, type in enumerate(types))
        return self.append(op, node.location)

    def append(self, op: Op, where: LocationAttr) -> Sequence[SSAValue]:
        op.location = where
        op.verify_()
        self.body.add_op(op)
        self.known.learn(op)
        return op.results

    def _accepts_attributes(self, kind: type[Op], node: Node) -> bool:
        """Judge each attribute alone, which needs no operand."""
        declared, accepted = declared_properties(kind), 0
        for name, value in node.attributes.items():
            with self.problems.collect(kind.name, node.location):
                if name not in declared:
                    raise Error(f"unknown attribute '{name}'")
                # A tensor can be nothing else, and encoding it twice would copy it.
                if not (name == "value" and isinstance(value, np.ndarray)):
                    _check_property(declared[name], value)
                accepted += 1
        return accepted == len(node.attributes)

    def finish(
        self, name: str, inputs: Sequence[Port], outputs: Sequence[Port], where: LocationAttr
    ) -> FuncOp:
        function = build_function(name, self.body, inputs, outputs)
        for op in (function, function.get_return_op()):
            cast(Any, op).location = where
        return function


def _check_property(declared: Any, value: Any) -> None:
    attribute = declared.encode(value)
    if value is None or (attribute is not None and declared.kind.decode(attribute) is None):
        raise Error(f"'{declared.name}' must be {declared.kind.description}, not {str(value)[:60]}")


def _check_results(node: Node, most: int) -> None:
    if not node.declared or any(result.used for result in node.declared[most:]):
        raise Error(f"{len(node.declared)} results are not supported")


def _result_types(op: Op, node: Node, values: KnownValues) -> list[Tensor]:
    """The op's own rule comes first, then the onnx library's, then what the file declares."""
    declared = node.declared[: op.MOST_RESULTS]
    dtype = op.infer_dtype() if node.dtype is None else node.dtype
    shape = values.partial_shape(op) or op.infer_shape(*op.operand_shapes())
    known = [Result(shape, dtype), *[Result()] * len(declared[1:])]
    if not all(map(_is_complete, known)):
        from .inference import infer_results

        known = list(
            map(_fill, known, infer_results(replace(node, opset=NEWEST_OPSET), values.get))
        )
        known = list(map(_fill, known, declared))
    if not all(map(_is_complete, known)):
        raise Error("the result's rank and element type can neither be inferred nor are declared")
    return [tensor_type(result.shape or (), np.dtype(result.dtype)) for result in known]


def _is_complete(result: Result) -> bool:
    return result.shape is not None and result.dtype is not None


def _fill(known: Result, other: Result) -> Result:
    return Result(
        other.shape if known.shape is None else known.shape,
        other.dtype if known.dtype is None else known.dtype,
    )


def suggest_name(value: SSAValue, name: str) -> None:
    """Call the value as nearly `name` as MLIR allows. xDSL would cut off a final `_1`."""
    hint = re.sub(r"[^A-Za-z0-9_.]+", "_", name[-80:]).strip("_.")
    hint = re.sub(r"_(\d+)$", r".\1", hint)
    if hint and not hint.isdigit():
        value.name_hint = "_" * hint[0].isdigit() + hint
