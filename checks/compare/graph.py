"""One of the two models: its values, which of them are codes, and where its layers may end."""

from collections.abc import Container, Iterable

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.layers.cuts import varying_values
from ...analysis.layers.split import Slice, Slicer, Values
from ...dialects.base import Op
from ...dialects.containers import is_container
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.moves import is_move
from ...dialects.onnx.quantized import LinearMap
from ...dialects.program import body_ops, returned_values
from ...dialects.tensors import CODES, dtype_of
from ...dialects.traits import Clamps, Dequantizes, Product, Quantizes
from ...interpreter import Routine
from ...interpreter.runner import native_engine
from ...numerics.arrays import is_float
from ...numerics.quantization import Quantization, grid


class Graph:
    def __init__(self, function: FuncOp) -> None:
        self.function, self.ops = function, body_ops(function)
        self.values = [value for value in varying_values(function) if not is_container(value)]
        self.varying, self.returned = set(self.values), set(returned_values(function))
        self.products = [
            op for op in self.ops if op.has_trait(Product) and op.result in self.varying
        ]
        self._slicer = Slicer(function, {value: value for value in self.values})
        self.origins: dict[SSAValue, int] = {x: 1 << x.index for x in function.args}
        """For each value, the bits of the inputs and products that its elements come from."""
        self.bit = {op: 1 << n for n, op in enumerate(self.products, len(function.args))}
        for op in self.ops:
            bits = self.bit.get(op, 0)
            for value in () if op.name in ("onnx.Shape", "onnx.Size") else op.operands:
                bits |= self.origins[value]
            self.origins.update(dict.fromkeys(op.results, bits))

    def run(self, given: Values, wanted: Iterable[SSAValue]) -> Values:
        kept = list(wanted)
        is_lowered = any(op.dialect_name() == "qint" for op in self.ops)
        scheduler = native_engine(floats=False) if is_lowered else None
        return dict(zip(kept, Routine(self.ops, kept, scheduler=scheduler)(given), strict=True))

    def slice(self, output: SSAValue, known: Container[SSAValue]) -> Slice:
        return self._slicer.slice(output, known)

    def downstream(self, value: SSAValue, passes_products: bool = True) -> list[Op]:
        """The ops that depend on the value, and those that give them constants."""
        reached, found = {value}, list[Op]()
        for op in self.ops:
            if not reached.isdisjoint(op.operands):
                found.append(op)
                reached.update(op.results if passes_products or op not in self.bit else ())
            elif self.varying.isdisjoint(op.results):
                found.append(op)
        return found

    def ends(self) -> set[SSAValue]:
        """Where a layer of a quantized model may end.

        A quantize belongs to the layer before it if that one is quantized, and else to its readers.
        """
        found, inside = set[SSAValue](), set[SSAValue]()
        for op in self.ops:
            if op.result not in self.varying:
                continue
            if op.has_trait(Quantizes):
                if grid_of(op.result) and (tail := self._quantized_tail(op.operands[0])):
                    inside.update(tail)
                    found.add(op.result)
            elif _operator_grid(op, "y"):
                found.add(op.result)
            elif op.has_trait(Dequantizes) and _unmoved(op.operands[0]) in self.varying:
                inside.add(op.result)
            elif (is_move(op) or op.has_trait(Clamps)) and op.operands[0] in inside:
                inside.update(op.results)
            elif op.name != "onnx.Cast":
                found.update(x for x in op.results if x in self.varying and is_float(dtype_of(x)))
            if self._is_epilogue(op):
                inside.update(x for x in op.operands if x.has_one_use() and not _is_looked_up(x))
        return found - inside

    def _is_epilogue(self, op: Op) -> bool:
        """A bias or a constant factor."""
        return op.name in ("onnx.Add", "onnx.Mul") and not self.varying.issuperset(op.operands)

    def _quantized_tail(self, value: SSAValue) -> list[SSAValue]:
        """The floats between a quantized op and the quantize of `value`, if there is such an op."""
        tail: list[SSAValue] = []
        while isinstance(op := value.owner, Op):
            if op.has_trait(Dequantizes):
                return [*tail, value]
            if not value.has_one_use():
                break
            tail.append(value)
            if any(_is_dequantized(operand) for operand in op.operands if operand in self.varying):
                return tail
            if not (self._is_epilogue(op) or op.has_trait(Clamps) or is_move(op)):
                break
            value = next(x for x in op.operands if x in self.varying)
        return []


def _unmoved(value: SSAValue) -> SSAValue:
    while isinstance(op := value.owner, Op) and (is_move(op) or op.has_trait(Clamps)):
        value = op.operands[0]
    return value


def _is_looked_up(value: SSAValue) -> bool:
    """Rows of a table are a layer of their own."""
    op = value.owner
    return isinstance(op, Op) and (op.has_trait(Dequantizes) or op.name.startswith("onnx.Gather"))


def _is_dequantized(value: SSAValue) -> bool:
    return isinstance(op := _unmoved(value).owner, Op) and op.has_trait(Dequantizes)


def is_clamped(value: SSAValue) -> bool:
    """Whether a clamp reads it, as it is or dequantized."""
    readers = [use.operation for use in value.uses]
    return any(
        op.has_trait(Clamps)
        or ((op.has_trait(Dequantizes) or op.has_trait(Quantizes)) and is_clamped(op.results[0]))
        for op in readers
    )


def _operator_grid(op: Op, operand: str) -> Quantization | None:
    """Of an op such as QLinearConv, which holds its operands' parameters."""
    scale, zero_point = (getattr(op, f"{operand}_{x}", None) for x in ("scale", "zero_point"))
    codes = op.result if operand == "y" else op.operands[0]
    if (scales := constant_value(scale)) is None or scales.size != 1:
        return None
    return grid(scales, constant_value(zero_point), dtype_of(codes))


def _linear_grid(op: object) -> Quantization | None:
    if not isinstance(op, LinearMap) or op.block_size:
        return None
    _, scale, zero_point = op.inputs
    scales, zero_points = constant_value(scale), constant_value(zero_point)
    if scales is None or (zero_point and zero_points is None):
        return None
    return op.quantization(None, scales, zero_points)


def written_grid(codes: SSAValue) -> Quantization | None:
    if not isinstance(op := _unmoved(codes).owner, Op):
        return None
    return _linear_grid(op) if op.has_trait(Quantizes) else _operator_grid(op, "y")


def _read_grids(codes: SSAValue) -> list[Quantization]:
    found: list[Quantization] = []
    for use in codes.uses:
        if use.index or not isinstance(op := use.operation, Op):
            continue
        if is_move(op):
            found += _read_grids(op.result)
        elif op.has_trait(Dequantizes) and (read := _linear_grid(op)):
            found.append(read)
    return found


def grid_of(value: SSAValue) -> Quantization | None:
    """What the value's codes mean, if that is constant. Its dequantizes have the last word."""
    if not CODES.accepts(dtype_of(value)):
        return None
    written, read = written_grid(value), _read_grids(value)
    return read[0] if read and not (written and any(map(written.same_grid, read))) else written
