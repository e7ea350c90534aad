"""The one way in which readers and rewrites append ops."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, SSAValue

from ...dialects.base import Op
from ...dialects.locations import location
from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import Array
from .bodies import Fill, add_scan
from .graph import Graph
from .node import Node, Result, element_code

Operand: TypeAlias = SSAValue | Array | None
"""An array becomes a constant, and `None` is an optional operand that is left out."""


def int64s(values: Any) -> Array:
    return np.array(values, np.int64)


class GraphBuilder:
    """Appends ONNX's ops in their newest form, each with the current `location`."""

    def __init__(self, graph: Graph, where: LocationAttr | None = None) -> None:
        self.graph, self.location = graph, where or location()

    def emit(self, op_type: str, /, *operands: Operand, **attributes: Any) -> SSAValue:
        return self.emit_all(op_type, 1, *operands, **attributes)[0]

    def emit_all(
        self, op_type: str, count: int, /, *operands: Operand, **attributes: Any
    ) -> Sequence[SSAValue]:
        """The first `count` results."""
        node = Node(op_type, [*operands], attributes, self.location, [Result()] * count, None)
        if not (results := self._read(node)):
            raise Error(f"it cannot be read as onnx.{op_type}")
        return results

    def _read(self, node: Node) -> Sequence[SSAValue]:
        return self.graph.read(node)

    def insert(
        self, kind: type[Op], operands: Sequence[SSAValue | None], *types: Attribute, **given: Any
    ) -> Op:
        """Append an op of any dialect. Without `types`, it infers its result's."""
        op = kind.of(operands, *types, **given)
        op.verify_operands()
        self.graph.append(op, self.location)
        return op

    def constant(self, values: Array) -> SSAValue:
        return self.emit("Constant", value=values)

    def cast(self, x: SSAValue, dtype: DTypeLike, **attributes: Any) -> SSAValue:
        if dtype_of(x) == dtype:
            return x
        return self.emit("Cast", x, to=element_code(dtype), **attributes)

    def scan(
        self, carried: Sequence[SSAValue], scanned: Sequence[SSAValue], body: Fill, **axes: Any
    ) -> Sequence[SSAValue]:
        """`body` takes the carried values and a slice of each scanned one, and emits with `self`.

        It gives the carried values, then those to stack. `axes` are Scan's own attributes.
        """
        return add_scan(self.graph, carried, scanned, body, self.location, **axes)
