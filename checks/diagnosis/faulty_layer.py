"""A copy of a layer that a fault is written into, and the parameters that it can change."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue

from ...analysis.judging.evidence import Evidence
from ...dialects.base import Op
from ...dialects.interfaces import Dequantizes, Product, Quantizes
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.quantized import DynamicQuantizeLinearOp, QuantizeLinearOp
from ...dialects.onnx.weight_only import MatMulNBitsOp
from ...dialects.program import body_ops, entry, output_ports
from ...dialects.tensors import dtype_of
from ...interpreter import Interpreter, Routine, bind_inputs
from ...numerics.arrays import Array
from ...numerics.quantization import Quantization
from ...passes.rewriting import Builder, Decline, erase_unused

FaultInjection: TypeAlias = Callable[[Evidence, int], tuple[ModuleOp, str]]
"""A layer with a fault put in, and what that does to the element of this flat index."""
Field: TypeAlias = Literal["scale", "zero_point"]


class Candidate(NamedTuple):
    id: str
    injection: FaultInjection
    is_local: bool = False
    """It names channels by number, so it means nothing in a crop."""
    parts: tuple["Candidate", ...] = ()
    """The faults that it joins, if it is more than one."""


def result_of(module: ModuleOp, inputs: dict[str, Array]) -> Array:
    return next(iter(Interpreter(module, "numpy").run(inputs).values()))


def named_operands(op: Op) -> dict[str, SSAValue | None]:
    names = [name for name, _ in op.get_irdl_definition().operands]
    return {names[i] if i < len(names) else str(i): value for i, value in enumerate(op.inputs)}


def label(op: Op) -> str:
    return op.name.rpartition(".")[2]


@dataclass(frozen=True)
class Grid:
    """Where an op keeps one tensor's scale and zero point: in operands, or in a `setting`."""

    op: Op
    codes: str | None
    """The operand that they describe, or `None` for the result."""
    names: dict[Field, str]
    setting: str | None = None

    @property
    def tensor(self) -> SSAValue:
        return getattr(self.op, self.codes) if self.codes else self.op.result


def _grids(op: Op) -> Iterator[Grid]:
    operands = named_operands(op)
    own = None if op.has_trait(Quantizes) else "x"
    if op.has_trait(Quantizes) or op.has_trait(Dequantizes):
        names: dict[Field, str] = {"scale": "scale", "zero_point": "zero_point"}
        yield Grid(op, own, names) if "scale" in operands else Grid(op, own, {}, "quant")
    elif isinstance(op, MatMulNBitsOp):
        yield Grid(op, "b", {"scale": "scales", "zero_point": "zero_points"})
    for owner in ("x", "a", "w", "b", "bias", "y"):
        codes = None if owner == "y" else owner
        names = {"scale": f"{owner}_scale", "zero_point": f"{owner}_zero_point"}
        names = {field: name for field, name in names.items() if name in operands}
        if isinstance(getattr(op, f"{owner}_quant", None), Quantization):
            yield Grid(op, codes, {}, f"{owner}_quant")
        elif names and ("scale" not in names or operands[names["scale"]]):
            yield Grid(op, codes, names)


class FaultyLayer:
    """Edits a copy of `evidence.module`. Its element `index` is wrong."""

    def __init__(self, evidence: Evidence, index: int = 0) -> None:
        self.evidence, self.index = evidence, index
        self.module = evidence.module.clone()
        self.function = entry(self.module)
        for op in self.find(DynamicQuantizeLinearOp):
            # As a quantize of its own, it has parameters that can be changed.
            if len(op.results) == 3 and op.result.first_use:
                types: list[Any] = [*op.result_types]
                results = Builder(op).emit_all(DynamicQuantizeLinearOp, [op.operands[0]], *types)
                codes = Builder(op).emit(QuantizeLinearOp, [op.operands[0], results[1], results[2]])
                self.substitute(op, [codes, *results[1:]])

    @property
    def ops(self) -> Sequence[Op]:
        return body_ops(self.function)

    @property
    def output(self) -> SSAValue:
        return output_ports(self.function)[0].value

    def find(self, kind: type[Any]) -> list[Any]:
        return [op for op in self.ops if isinstance(op, kind)]

    def compute(self, value: SSAValue) -> Array:
        if (values := constant_value(value)) is not None:
            return values
        return Routine(self.ops, [value])(bind_inputs(self.function, self.evidence.inputs))[0]

    def is_fixed(self, value: SSAValue) -> bool:
        """Whether it depends on no input."""
        varying = set[SSAValue](self.function.args)
        for op in self.ops:
            if not varying.isdisjoint(op.operands):
                varying.update(op.results)
        return value not in varying

    def grids(self) -> dict[str, Grid]:
        """By the tensor's role, which is the same in a crop: `input`, `weight`, `input 2`."""
        found: dict[str, Grid] = {}
        counts = Counter[str]()
        has_product = any(op.has_trait(Product) for op in self.ops)
        for grid in (grid for op in self.ops for grid in _grids(op)):
            if not grid.codes:
                role = "output" if grid.tensor is self.output else "inner quantize"
            elif not self.is_fixed(grid.tensor):
                role = "input" if grid.tensor in self.function.args else "dequantize"
            elif dtype_of(grid.tensor) == np.int32:
                role = "bias"
            else:
                role = "weight" if has_product else "constant"
            counts[role] += 1
            found[role if counts[role] == 1 else f"{role} {counts[role]}"] = grid
        return found

    def grid(self, role: str) -> Grid:
        if not (grid := self.grids().get(role)):
            raise Decline
        return grid

    def read(self, grid: Grid, field: Field) -> Array:
        if grid.setting:
            return getattr(getattr(grid.op, grid.setting), field)
        if field not in grid.names:
            raise Decline
        value = getattr(grid.op, grid.names[field])
        if field == "zero_point" and isinstance(grid.op, MatMulNBitsOp):
            return self._block_zero_points(grid.op)
        if value is None:
            return np.zeros((), dtype_of(grid.tensor))
        values = self.compute(value)
        return values.reshape(grid.op.N, -1) if isinstance(grid.op, MatMulNBitsOp) else values

    def _block_zero_points(self, op: MatMulNBitsOp) -> Array:
        """Those of MatMulNBits, unpacked into floats, which it takes too."""
        scales = self.compute(op.scales).reshape(op.N, -1)
        if not op.zero_points:
            return np.full_like(scales, 2 ** (op.bits - 1))
        values = self.compute(op.zero_points).reshape(op.N, -1)
        if values.dtype == np.uint8:
            values = (values[..., None] >> np.arange(0, 8, op.bits)) % 2**op.bits
        return values.reshape(op.N, -1)[:, : scales.shape[1]].astype(scales.dtype)

    def write(
        self,
        grid: Grid,
        fields: dict[Field, Array],
        codes: SSAValue | None = None,
        result: Attribute | None = None,
    ) -> Op:
        """Give a grid other parameters, and perhaps other codes."""
        op = grid.op
        operands: dict[str, SSAValue | None] = {grid.codes: codes} if grid.codes and codes else {}
        if grid.setting:
            quant = replace(getattr(op, grid.setting), **{str(k): v for k, v in fields.items()})
            return self.rebuild(op, operands, result, **{grid.setting: quant})
        operands |= {grid.names[field]: Builder(op).constant(v) for field, v in fields.items()}
        return self.rebuild(op, operands, result)

    def rebuild(
        self,
        op: Op,
        operands: dict[str, SSAValue | None],
        result: Attribute | None = None,
        **settings: Any,
    ) -> Op:
        """Replace an op with one that differs in these operands and settings."""
        inputs = [*(named_operands(op) | operands).values()]
        types = [result] if result else op.result_types
        new = Builder(op).insert(type(op).of(inputs, *types, **op.settings() | settings))
        self.substitute(op, new.results)
        return new

    def substitute(self, op: Op, values: Sequence[SSAValue]) -> None:
        for old, new in zip(op.results, values, strict=False):
            old.replace_all_uses_with(new)
        erase_unused([op])

    def follow(self, value: SSAValue, emit: Callable[[Builder], SSAValue]) -> None:
        """Let what reads `value` read what `emit` makes of it instead."""
        uses = list(value.uses)
        owner = value.owner
        anchor: Any = owner.next_op if isinstance(owner, Op) else self.function.body.block.first_op
        new = emit(Builder(anchor))
        for use in uses:
            use.operation.operands[use.index] = new


def edit(id: str, change: Callable[..., str], *arguments: Any, is_local: bool = False) -> Candidate:
    """The fault that `change(faulty, *arguments)` writes and explains, unless it declines."""

    def injection(evidence: Evidence, index: int) -> tuple[ModuleOp, str]:
        faulty = FaultyLayer(evidence, index)
        explanation = change(faulty, *arguments)
        return faulty.module, explanation

    return Candidate(id, injection, is_local)


def edit_op(
    id: str, change: Callable[..., str], layer: FaultyLayer, op: Op, *more: Any
) -> Candidate:
    """As `edit`, for the op that stands in any copy where `op` stands in `layer`."""
    kind, position = type(op), layer.find(type(op)).index(op)

    def at_op(faulty: FaultyLayer) -> str:
        if position >= len(ops := faulty.find(kind)):
            raise Decline
        return change(faulty, ops[position], *more)

    return edit(id, at_op)
