"""Builds a function of `onnx` ops from nodes. It knows no op by name: the dialect does."""

import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, OpResult, SSAValue, SSAValues

from ...dialects.base import Op, declared_properties, ops_of
from ...dialects.locations import name_in, position_in
from ...dialects.onnx.borrowed import BorrowedOp, with_gaps
from ...dialects.program import Port, build_function
from ...dialects.tensors import Tensor, rank_of, tensor_type
from ...errors import Error, Unsupported
from ...numerics.arrays import Array
from ...text import first_few, printable
from .emit import Emitter
from .known_values import KnownValues
from .node import NEWEST_OPSET, Node, Result
from .rewrites import REWRITES, Rewrite, all_rewrites
from .upgrades import upgrade

_MICROSOFT = "com.microsoft"
_MICROSOFT_TWINS = ("QuantizeLinear", "DequantizeLinear")
_UNSUPPORTED = "unsupported op"
_QUANTIZED = re.compile(r"[Qq]uant|^Q[A-Z]|Integer|NBits|Bnb4")
"""Ops whose arithmetic is qopt's to vouch for, in whatever form."""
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
            for cause in error.args:
                self.add(what, where, str(cause))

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
        del self._kinds[BorrowedOp.name]
        self.known = KnownValues()
        self._borrowed = 0
        self._guessed = set[SSAValue]()
        """The values whose types rest on a guess."""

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
        with self.problems.collect(f"onnx.{node.op_type}", node.location):
            results = self._read_or_borrow(node)
        if self._is_guessed(node):
            self._guessed.update(results)
        return [*results, *[self.unknown] * (len(node.declared) - len(results))]

    def _is_guessed(self, node: Node) -> bool:
        return any(isinstance(x, SSAValue) and x in self._guessed for x in node.operands)

    def is_certain(self, value: SSAValue) -> bool:
        """Whether its type is more than a guess or a stand-in."""
        return value is not self.unknown and value not in self._guessed

    def _read_or_borrow(self, node: Node) -> Sequence[SSAValue]:
        if any(operand is self.unknown for operand in node.operands):
            return self.read(node) if any(self._find(node)) else ()
        if not any(self._find(node)):
            return self._borrow(node)
        try:
            with self._undone_on_error(node):
                return self.read(node)
        except Error as error:
            if self._is_guessed(node):  # The guess may be what is wrong.
                return self._borrow(node)
            if isinstance(error, Unsupported) and not _QUANTIZED.search(node.op_type):
                with suppress(Error), self._undone_on_error(node):
                    return self._borrow(node, is_declined=True)
            raise

    @contextmanager
    def _undone_on_error(self, node: Node) -> Generator[None]:
        last = self.body.last_op
        try:
            yield
        except Error:
            while (op := self.body.last_op) and op is not last:
                self.body.erase_op(op, safe_erase=False)
            for value in node.operands:
                for use in list(value.uses) if isinstance(value, SSAValue) else ():
                    if use.operation.parent is None:
                        use.operation.operands = ()
            raise

    def _borrow(self, node: Node, is_declined: bool = False) -> Sequence[SSAValue]:
        """Read the node as ONNX's function for it, or else keep it as it is."""
        from .borrowing import borrow, check_declined
        from .definitions import expand

        is_sound = not self._is_guessed(node)
        given = self._operands(node)
        signal = given[0] if node.op_type == "STFT" and not node.domain and given else None
        # PyTorch leaves out a real signal's last axis, and onnxruntime accepts that.
        if signal and rank_of(signal) == 2:
            given[0] = Emitter(self, node)("Unsqueeze", signal, np.array([2], np.int64))
        node = replace(node, operands=[*given])
        op = borrow(node, self.known.get, self._borrowed, is_sound)
        if is_declined:
            check_declined(op, self.known.get)
        self._borrowed += 1
        operands = op.operands[:]
        with suppress(Error), self._undone_on_error(node):
            if is_sound and not op.guessed and (results := expand(op, self.read)):
                op.drop_all_references()
                return self._placed(results, op)
        op.operands = operands
        if op.guessed:
            self._guessed.update(op.results)
        return self._placed(self.append(op, node.location), op)

    def _placed(self, results: Sequence[SSAValue], op: BorrowedOp) -> list[SSAValue]:
        return [value or self.unknown for value in with_gaps(results, op.omitted_results)]

    def _find(self, node: Node) -> tuple[type[Op] | None, Rewrite | None]:
        """The node's op and its rewrite. Outside ONNX's domain, a rewrite's key has its domain."""
        kind = self._kinds.get(f"onnx.{node.op_type}")
        is_twin = node.domain == _MICROSOFT and node.op_type in _MICROSOFT_TWINS
        if is_twin or node.domain in (None, getattr(kind, "DOMAIN", "")):
            rewrite = (REWRITES if kind else all_rewrites()).get(node.op_type)
            if kind or rewrite or node.domain == "":
                return kind, rewrite
        domain = _MICROSOFT if node.domain is None else node.domain
        return None, all_rewrites().get(f"{domain}.{node.op_type}")

    def read(self, original: Node) -> Sequence[SSAValue]:
        """Like `add`, but it raises what is wrong with the node as a whole."""
        node = replace(original, operands=[*original.operands], attributes={**original.attributes})
        kind, rewrite = self._find(node)
        if kind or not node.domain:
            with _as_unsupported():
                upgrade(node)
        if kind:
            _check_attributes(kind, node)
        if any(operand is self.unknown for operand in node.operands):
            return ()
        operands = self._operands(node)
        node.operands = [*operands]
        with _as_unsupported():
            results = rewrite and rewrite(node, Emitter(self, node))
        if results:
            _check_results(node, len(results))
            return results[: len(node.declared)]
        if kind is None:
            raise Unsupported("this form of it is not supported")
        _check_results(node, kind.MOST_RESULTS)
        return self._build(kind, node, operands)

    def _operands(self, node: Node) -> list[SSAValue | None]:
        operands = [
            self.add_constant(x, node.location) if isinstance(x, np.ndarray) else x
            for x in node.operands
        ]
        for index, dtype in node.casts.items():
            if x := operands[index]:
                operands[index] = Emitter(self, node).cast(x, dtype)
        return operands

    def _build(
        self, kind: type[Op], node: Node, operands: Sequence[SSAValue | None]
    ) -> Sequence[SSAValue]:
        # The op is asked for its result types, so it must exist before them.
        with _as_unsupported():
            op = kind.of(operands, self.unknown.type, **node.attributes)
            op.results = SSAValues(())
            op.verify_operand_types()
        op.verify_properties()
        types = _result_types(op, node, self.known)
        op.results = SSAValues(OpResult(type, op, index) for index, type in enumerate(types))
        return self.append(op, node.location)

    def append(self, op: Op, where: LocationAttr) -> Sequence[SSAValue]:
        op.location = where
        op.verify_()
        self.body.add_op(op)
        self.known.learn(op)
        return op.results

    def finish(
        self, name: str, inputs: Sequence[Port], outputs: Sequence[Port], where: LocationAttr
    ) -> FuncOp:
        function = build_function(name, self.body, inputs, outputs)
        for op in (function, function.get_return_op()):
            cast(Any, op).location = where
        return function


@contextmanager
def _as_unsupported() -> Generator[None]:
    """For the steps that judge a node's form, and not whether its operands fit together."""
    try:
        yield
    except Error as error:
        raise Unsupported(*error.args) from None


def _check_attributes(kind: type[Op], node: Node) -> None:
    """Judge each attribute alone, which needs no operand."""
    declared, causes, refusal = declared_properties(kind), list[str](), Unsupported
    for name, value in node.attributes.items():
        try:
            if name not in declared:
                raise Error(f"unknown attribute '{name}'")
            # A tensor can be nothing else, and encoding it twice would copy it.
            if not (name == "value" and isinstance(value, np.ndarray)):
                _check_property(declared[name], value)
        except Error as error:
            causes.append(str(error))
            if name in declared and not isinstance(value, str):  # Only a choice can be a new one.
                refusal = Error
    if causes:
        raise refusal(*causes)


def _check_property(declared: Any, value: Any) -> None:
    attribute = declared.encode(value)
    if value is None or (attribute is not None and declared.kind.decode(attribute) is None):
        raise Error(f"'{declared.name}' must be {declared.kind.description}, not {str(value)[:60]}")


def _check_results(node: Node, most: int) -> None:
    if not node.declared or any(result.used for result in node.declared[most:]):
        raise Unsupported(f"{len(node.declared)} results are not supported")


def _result_types(op: Op, node: Node, values: KnownValues) -> list[Tensor]:
    """The op's own rule comes first, then the onnx library's, then what the file declares."""
    declared = node.declared[: op.MOST_RESULTS]
    dtype = op.infer_dtype() if node.dtype is None else node.dtype
    shape = values.partial_shape(op) or op.infer_shape(*op.operand_shapes())
    known = [Result(shape, dtype), *[Result()] * len(declared[1:])]
    if not all(result.is_complete for result in known):
        from .inference import infer_results

        known = list(
            map(Result.filled, known, infer_results(replace(node, opset=NEWEST_OPSET), values.get))
        )
        known = list(map(Result.filled, known, declared))
    if not all(result.is_complete for result in known):
        raise Error("the result's rank and element type can neither be inferred nor are declared")
    return [tensor_type(result.shape or (), np.dtype(result.dtype)) for result in known]


def suggest_name(value: SSAValue, name: str) -> None:
    """Call the value as nearly `name` as MLIR allows. xDSL would cut off a final `_1`."""
    hint = re.sub(r"[^A-Za-z0-9_.]+", "_", name[-80:]).strip("_.")
    hint = re.sub(r"_(\d+)$", r".\1", hint)
    if hint and not hint.isdigit():
        value.name_hint = "_" * hint[0].isdigit() + hint
