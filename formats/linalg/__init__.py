"""Writing a lowered program in upstream MLIR's `linalg`, `tensor`, `arith` and `math`.

It is text, since xDSL lacks the quantized convolutions and most ops on tensors of mixed types.
"""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.locations import describe, label, position, source_name
from ...dialects.onnx.shapes import ShapeOp, SizeOp
from ...dialects.program import body_ops, entry, input_ports, output_ports, verify
from ...errors import Error
from ...interpreter.routine import evaluate
from ...numerics.arrays import Array, format_shape
from ...text import first_few, printable
from . import elementwise, movement, products, windows
from .dimensions import fixed_shapes
from .registry import EMITTERS, Destination
from .tensors import Function, Tensor, TensorLike, type_of

__all__ = ["elementwise", "export_linalg", "movement", "products", "windows"]

_NO_EXACT_FORM = "it has no exact form in linalg"
_NAMES_SHOWN = 3


def export_linalg(module: ModuleOp, sizes: Mapping[str, int]) -> str:
    """The text of the entry function as `main`, with its dynamic dimensions fixed at `sizes`."""
    verify(module)
    source = entry(module)
    try:
        with np.errstate(all="ignore"):
            return _Writer(source, sizes).text()
    except Error as error:
        file = position(source)
        if not file or str(error).startswith(file.partition(":")[0]):
            raise
        raise Error(f"{file}: {error}") from None


def _stand_in(value: TensorLike | None) -> Array | None:
    """Zeros for what is computed at run time, from which the interpreter finds the shapes."""
    if isinstance(value, Tensor):
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    return value


def _obstacle(op: Op, operands: list[TensorLike | None]) -> str:
    """Why the op cannot be written, as far as that shows before its result's shape is known."""
    if type(op) not in EMITTERS:
        return _NO_EXACT_FORM
    if any(isinstance(operand, Tensor) for operand in movement.parameters(op, operands)):
        return "its shape, axes or indices depend on the values of the inputs"
    if any(isinstance(operand, Tensor) and 0 in operand.shape for operand in operands):
        return "an operand is empty"
    return ""


class _Writer:
    def __init__(self, source: FuncOp, sizes: Mapping[str, int]) -> None:
        self.source, self.function, ports = source, Function(), input_ports(source)
        self.arguments = [
            Tensor(f"%arg{index}", shape, ports[index].dtype)
            for index, shape in enumerate(fixed_shapes(ports, sizes))
        ]
        self.values = dict[SSAValue, TensorLike](zip(source.args, self.arguments, strict=True))
        self.refused: dict[tuple[str, str], list[Op]] = {}

    def text(self) -> str:
        for op in body_ops(self.source):
            self._write(op)
        if self.refused:
            raise Error(self._refusal())
        inputs, outputs = input_ports(self.source), output_ports(self.source)
        returned = [self.values[port.value] for port in outputs]
        lines = self.function.lines
        lines.append(f"return {self.function.listed(*returned)}" if returned else "return")
        header = [
            f"// {kind} '{printable(port.name)}': {port.dtype} "
            f"{format_shape(self.values[port.value].shape)}"
            for kind, ports in (("Input", inputs), ("Output", outputs))
            for port in ports
        ]
        if any("f64" in line for line in lines):
            header.append("// It computes in f64: give IREE --iree-input-demote-f64-to-f32=false.")
        arguments = ", ".join(f"{value.name}: {type_of(value)}" for value in self.arguments)
        header.append(f"func.func @main({arguments}) -> ({', '.join(map(type_of, returned))}) {{")
        return "\n".join([*header, *(f"  {line}" for line in lines), "}\n"])

    def _write(self, op: Op) -> None:
        if not all(operand in self.values for operand in op.operands):
            return None if type(op) in EMITTERS else self._refuse(op, _NO_EXACT_FORM)
        operands = [None if value is None else self.values[value] for value in op.inputs]
        stand_ins = [*map(_stand_in, operands)]
        if isinstance(op, ShapeOp | SizeOp) or Tensor not in map(type, operands):
            # The inputs' values cannot change these results, so any op will do.
            return self.values.update(zip(op.results, evaluate(op, stand_ins), strict=True))
        reason, samples = _obstacle(op, operands), list[Array]()
        try:
            samples = evaluate(op, stand_ins)
            if not reason:
                results = self._emit(op, operands, samples[0])
                return self.values.update(zip(op.results, results, strict=True))
        except Error as error:
            reason = reason or str(error).removeprefix(f"{describe(op)}: ")
        self._refuse(op, reason)
        # With their shapes, the ops that follow can be judged too.
        for result, sample in zip(op.results, samples, strict=False):
            self.values[result] = Tensor("", sample.shape, sample.dtype)

    def _emit(self, op: Op, operands: list[TensorLike | None], sample: Array) -> list[TensorLike]:
        if not sample.size and len(op.results) == 1:
            return [sample]
        self.function.lines.append(f"// {op.name} {printable(source_name(op))}".rstrip())
        result = Destination(self.function, sample.shape, sample.dtype)
        results = EMITTERS[type(op)](op, result, *operands)
        return results if isinstance(results, list) else [results]

    def _refuse(self, op: Op, reason: str) -> None:
        self.refused.setdefault((op.name, reason), []).append(op)

    def _refusal(self) -> str:
        lines = ["these ops cannot be exported; lower the model first with -p lower-to-integer"]
        if any(op.dialect_name() == "qint" for op in body_ops(self.source)):
            lines = ["these ops cannot be exported"]
        for (kind, reason), ops in self.refused.items():
            names = first_few([f"'{printable(label(op))}'" for op in ops], _NAMES_SHOWN)
            lines.append(f"  {kind} {names}: {reason}")
        return "\n".join(lines)
