"""A function under construction."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from ...dialects.base import Op
from ...dialects.onnx.constant import constant_value
from ...dialects.program import Port, build_function
from ...dialects.tensors import Tensor, tensor_type
from ...numerics.arrays import Array
from .known_values import KnownValues
from .node import Node
from .problems import Problems


class Graph(ABC):
    """Carries on after a problem. What a refused node would have given is `unknown`."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.body = Block()
        self.unknown: SSAValue = Block(arg_types=[tensor_type((), np.float32)]).args[0]
        self.known = KnownValues()

    @abstractmethod
    def read(self, node: Node, /) -> Sequence[SSAValue]:
        """Append the node's ops and give its results, or raise what is wrong with it."""

    @abstractmethod
    def add(self, node: Node) -> list[SSAValue]:
        """Like `read`, but it notes a problem, and gives one value for each declared result."""

    def elements(self, value: SSAValue) -> Array | None:
        """Those of a constant of any size, or of a small tensor that follows from constants."""
        found = constant_value(value)
        return self.known.get(value) if found is None else found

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


def suggest_name(value: SSAValue, name: str) -> None:
    """Call the value as nearly `name` as MLIR allows. xDSL would cut off a final `_1`."""
    hint = re.sub(r"[^A-Za-z0-9_.]+", "_", name[-80:]).strip("_.")
    hint = re.sub(r"_(\d+)$", r".\1", hint)
    if hint and not hint.isdigit():
        value.name_hint = "_" * hint[0].isdigit() + hint
