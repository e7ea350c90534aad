"""What a rewrite appends its ops with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import Array
from .bodies import Fill, add_scan
from .node import ELEMENT_NAMES, Node, Result

if TYPE_CHECKING:
    from .importer import Importer

Operand: TypeAlias = SSAValue | Array | None
"""An array becomes a constant, and `None` is an optional operand that is left out."""


class Emitter:
    """Appends ONNX's ops in their newest form, each with the name of the node being rewritten."""

    def __init__(self, importer: "Importer", source: Node) -> None:
        self._importer, self._where = importer, source.location

    def __call__(self, op_type: str, /, *operands: Operand, **attributes: Any) -> SSAValue:
        return self.all(op_type, 1, *operands, **attributes)[0]

    def all(
        self, op_type: str, count: int, /, *operands: Operand, **attributes: Any
    ) -> Sequence[SSAValue]:
        """The first `count` results."""
        node = Node(op_type, [*operands], attributes, self._where, [Result()] * count, None)
        if not (results := self._importer.read(node)):
            raise Error(f"it cannot be read as onnx.{op_type}")
        return results

    def cast(self, x: SSAValue, dtype: DTypeLike) -> SSAValue:
        if dtype_of(x) == dtype:
            return x
        return self("Cast", x, to=ELEMENT_NAMES.index(np.dtype(dtype).name))

    def scan(
        self, carried: Sequence[SSAValue], scanned: Sequence[SSAValue], body: Fill, **axes: Any
    ) -> Sequence[SSAValue]:
        """`body` takes the carried values and a slice of each scanned one, and emits with `self`.

        It gives the carried values, then those to stack. `axes` are Scan's own attributes.
        """
        return add_scan(self._importer, carried, scanned, body, self._where, **axes)
