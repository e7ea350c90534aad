"""Which ops compute on quantized values, and so need a row in a back end's table."""

from collections.abc import Callable, Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ....dialects import qint, torch
from ....dialects.base import Op
from ....dialects.interfaces import Borrowed, Clamps, Dequantizes, Quantizes
from ....dialects.onnx import quantized
from ....dialects.onnx.constant import constant_value
from ....dialects.onnx.control import ControlFlow
from ....dialects.onnx.microsoft import Microsoft
from ....dialects.onnx.movement import Movement
from ....dialects.onnx.moves import MAX_POOLS
from ....dialects.onnx.resize import ResizeOp
from ....dialects.onnx.sequences import ContainerOp
from ....dialects.onnx.shapes import Measure
from ....dialects.onnx.weight_only import WeightOnly
from ....dialects.program import all_ops
from ....dialects.tensors import CODES, dtype_of
from ....numerics.arrays import is_float
from .forms import is_softmax_beta

_COMPUTES_NOTHING = (Movement, Measure, ControlFlow, ContainerOp)
_ON_CODES = (torch.Fused, torch.LinearMap, qint.LookupOp, Microsoft, WeightOnly)


def quantized_ops(module: ModuleOp) -> list[Op]:
    """Ops on codes, and float ops that read a dequantize or lie between one and a quantize."""
    ops = all_ops(module)
    sources = [op.result for op in ops if isinstance(op, Dequantizes | torch.Fused)]
    sinks = [op.operands[0] for op in ops if isinstance(op, Quantizes)]
    real, after, before = (
        _floats(sources, _moved),
        _floats(sources, _later),
        _floats(sinks, _earlier),
    )

    def is_quantized(op: Op) -> bool:
        if isinstance(op, Dequantizes) and constant_value(op.operands[0]) is not None:
            return False  # Weights, which count for the op that reads them.
        if isinstance(op, _ON_CODES) or type(op).__module__ == quantized.__name__:
            return True
        if isinstance(op, Clamps) or is_softmax_beta(op) or op.dialect_name() == "qint":
            return False
        has_kernel = isinstance(op, (*MAX_POOLS, ResizeOp, Borrowed))
        if has_kernel and any(CODES.accepts(dtype_of(x)) for x in op.operands[:1]):
            return True
        if isinstance(op, _COMPUTES_NOTHING):
            # A concatenation that changes the grid has a kernel of its own.
            return op.name == "onnx.Concat" and op.result in before and real >= {*op.operands}
        is_between = not after.isdisjoint(op.operands) and not before.isdisjoint(op.results)
        return is_between or not real.isdisjoint(op.operands)

    return list(filter(is_quantized, ops))


def _floats(
    start: Iterable[SSAValue], step: Callable[[SSAValue], Iterable[SSAValue]]
) -> set[SSAValue]:
    """The float values that steps from one to the next can reach."""
    found, pending = set[SSAValue](), list(start)
    while pending:
        if (value := pending.pop()) not in found and is_float(dtype_of(value)):
            found.add(value)
            pending += step(value)
    return found


def _given(op: Operation) -> list[SSAValue]:
    """An op's results, and the arguments of its bodies."""
    return [*op.results, *(x for region in op.regions for x in region.block.args)]


def _later(value: SSAValue) -> Iterable[SSAValue]:
    for use in value.uses:
        user = use.operation
        holder = user if user.results else user.parent_op()
        if isinstance(holder, Op):
            yield from _given(holder)


def _moved(value: SSAValue) -> Iterable[SSAValue]:
    for user in (use.operation for use in value.uses):
        if isinstance(user, (_COMPUTES_NOTHING, Clamps)) or is_softmax_beta(user):
            yield from _given(user)


def _earlier(value: SSAValue) -> Iterable[SSAValue]:
    op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
    if isinstance(op, Op):
        yield from op.operands
        for end in (region.block.last_op for region in op.regions):
            yield from end.operands if end else ()
