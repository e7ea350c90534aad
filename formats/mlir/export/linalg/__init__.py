"""Writing a lowered program in upstream MLIR's `linalg`, `tensor`, `arith` and `math`.

It is text, since xDSL lacks the quantized convolutions and most ops on tensors of mixed types.
"""

from collections.abc import Mapping
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from .....dialects.base import Op
from .....numerics.arrays import Array
from ..tensors import TensorLike
from ..writer import Writer
from . import elementwise, movement, products, windows
from .registry import EMITTERS, Destination
from .tensors import Function, type_of

__all__ = ["elementwise", "export_linalg", "movement", "products", "windows"]


def export_linalg(module: ModuleOp, sizes: Mapping[str, int]) -> str:
    """The text of the entry function as `main`, with its dynamic dimensions fixed at `sizes`."""
    return _LinalgWriter.export(module, sizes)


class _LinalgWriter(Writer):
    emitters = EMITTERS
    no_exact_form = "it has no exact form in linalg"

    @cached_property
    def function(self) -> Function:
        return Function()

    def emit(
        self, op: Op, operands: list[TensorLike | None], sample: Array
    ) -> TensorLike | list[TensorLike]:
        self.function.lines.append(self.comment(op))
        result = Destination(self.function, sample.shape, sample.dtype)
        return EMITTERS[type(op)](op, result, *operands)

    def function_text(self, returned: list[TensorLike]) -> list[str]:
        lines, header = self.function.lines, list[str]()
        lines.append(f"return {self.function.listed(*returned)}" if returned else "return")
        if any("f64" in line for line in lines):
            header.append("// It computes in f64: give IREE --iree-input-demote-f64-to-f32=false.")
        arguments = ", ".join(f"{value.name}: {type_of(value)}" for value in self.arguments)
        text = [f"func.func @main({arguments}) -> ({', '.join(map(type_of, returned))}) {{"]
        text += [*(f"  {line}" for line in lines), "}"]
        if self.module_attributes:
            text = [f"module attributes {{{', '.join(self.module_attributes)}}} {{", *text, "}"]
        return header + text
