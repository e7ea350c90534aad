"""Writing a lowered program as TOSA 1.0, in MLIR's generic syntax, which all its tools read."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from .....dialects.base import Op
from .....errors import Error
from .....numerics.arrays import Array, is_integer
from ..tensors import Tensor, TensorLike
from ..writer import Writer
from . import elementwise, floats, movement, pools, products, rescales
from .graph import Graph, offset_of, type_of
from .registry import EMITTERS

__all__ = ["elementwise", "export_tosa", "floats", "movement", "pools", "products", "rescales"]


def export_tosa(module: ModuleOp, sizes: Mapping[str, int]) -> str:
    """The text of the entry function as `main`, with its dynamic dimensions fixed at `sizes`."""
    return _TosaWriter.export(module, sizes)


class _TosaWriter(Writer):
    emitters = EMITTERS
    no_exact_form = "it has no exact form in TOSA"
    advice = ("TOSA's own arithmetic is that of -p 'lower-to-integer{target=tosa}' or tosa-double",)

    @cached_property
    def graph(self) -> Graph:
        return Graph()

    def _at_edge(self, x: TensorLike) -> Tensor:
        """Callers pass unsigned codes with their own bits, and the graph holds them centred."""
        if is_integer(x.dtype) and x.dtype.itemsize >= 4 and x.dtype != np.int32:
            raise Error(f"TOSA has no inputs or outputs of {x.dtype}")
        x = self.graph.laid(x)
        if not offset_of(x.dtype):
            return x
        return self.graph.map("bitwise_xor", [x, np.zeros((), x.dtype)], x.dtype)

    def receive(self, argument: Tensor) -> Tensor:
        return self._at_edge(argument)

    def emit(
        self, op: Op, operands: list[TensorLike | None], sample: Array
    ) -> TensorLike | list[TensorLike]:
        self.graph.lines.append(self.comment(op))
        return EMITTERS[type(op)](op, self.graph, sample, *operands)

    def function_text(self, returned: list[TensorLike]) -> list[str]:
        results = [*map(self._at_edge, returned)]
        inputs, outputs = (", ".join(map(type_of, side)) for side in (self.arguments, results))
        arguments = ", ".join(f"{x.name}: {type_of(x)}" for x in self.arguments)
        extensions = sorted(self.graph.extensions) or ["int16"]  # IREE cannot read an empty list.
        environment = (
            'specification_version = "1.0", level = "8k", '
            f"profiles = [{', '.join(sorted(self.graph.profiles, reverse=True))}], "
            f"extensions = [{', '.join(extensions)}]"
        )
        attributes = [*self.module_attributes, f"tosa.target_env = #tosa.target_env<{environment}>"]
        return [
            '"builtin.module"() ({',
            f'"func.func"() <{{function_type = ({inputs}) -> ({outputs}), sym_name = "main"}}> ({{',
            f"^bb0({arguments}):",
            *(f"  {line}" for line in self.graph.lines),
            f'  "func.return"({", ".join(x.name for x in results)}) : ({outputs}) -> ()',
            "}) : () -> ()",
            f"}}) {{{', '.join(attributes)}}} : () -> ()",
        ]
