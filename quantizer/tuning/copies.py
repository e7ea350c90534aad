"""Quantized copies of one calibrated model, each with other layers spared."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.moves import data_of, is_move
from ...dialects.program import body_ops, entry
from ...passes.rewriting import erase_unused
from ..marks import keep_float, widen
from ..ranges.parameters import OpGroup

Rewrite = Callable[[FuncOp], Sequence[OpGroup]]
"""Quantizes the marked ops in place, and gives the layers."""


@dataclass(frozen=True)
class QuantizedCopy:
    module: ModuleOp
    layers: dict[Op, OpGroup]
    """The quantized layers, each under its main op in the calibrated model."""
    twins: dict[SSAValue, SSAValue]
    """The calibrated model's value for each one that was copied from it."""


def quantized_copy(
    calibrated: ModuleOp,
    rewrite: Rewrite,
    floats: Collection[Op] = (),
    wide: Collection[Op] = (),
    reason: str | None = None,
) -> QuantizedCopy:
    """With `floats` left in float for `reason`, and 16 bits for `wide`."""
    module = calibrated.clone()
    sources = dict(zip(body_ops(entry(module)), body_ops(entry(calibrated)), strict=True))
    twins: dict[SSAValue, SSAValue] = {}
    for op, source in sources.items():
        twins.update(zip(op.results, source.results, strict=True))
        if source in floats:
            keep_float(op, reason)
        elif source in wide:
            widen(op)
    layers = {sources[x.main]: x for x in rewrite(entry(module)) if not only_moves(x.main)}
    for layer in layers.values():
        if layer.result not in twins:  # New ops stand in for the main one.
            twins[layer.result] = twins[layer.main.result]
            erase_unused([layer.main])
    return QuantizedCopy(module, layers, twins)


def only_moves(op: Op) -> bool:
    """Whether it adds no error of its own. Picking from a quantized table does."""
    return is_move(op) and all(constant_value(x) is None for x in data_of(op))
