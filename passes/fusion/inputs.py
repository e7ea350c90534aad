"""Finding the codes behind a float value, and sinking dequantizes through data movement."""

import math
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.onnx import movement
from ...dialects.onnx.indexing import GatherOp
from ...dialects.onnx.moves import MAX_POOLS, data_of, is_move
from ...dialects.onnx.quantized import DequantizeLinearOp
from ...dialects.tensors import CODES, dtype_of, rank_of, retyped, shape_of
from ...numerics.arrays import Array, Shape, collapse, is_integer, with_rank
from ...numerics.quantization import Quantization
from ..rewriting import Builder, Decline, Pattern, optional_constant, required_constant


class Codes(NamedTuple):
    value: SSAValue
    quant: Quantization


def is_dequantized(value: SSAValue) -> bool:
    return isinstance(value.owner, torch.DequantizeOp)


def codes_of(value: SSAValue, what: str) -> Codes:
    """The 8- or 16-bit codes that `value` is dequantized from."""
    op = value.owner
    if isinstance(op, DequantizeLinearOp):
        required_constant(op.scale, f"the scale of {what}")
        optional_constant(op.zero_point, f"the zero point of {what}")
        if op.block_size or not is_integer(dtype_of(op.x)):
            raise Decline(f"{what} has blocked scales or float codes")
    if not isinstance(op, torch.DequantizeOp):
        raise Decline(f"{what} is not quantized")
    if not CODES.accepts(dtype_of(op.x)):
        raise Decline(f"{what} is quantized to {dtype_of(op.x)}, which is too wide")
    if not np.isfinite(op.quant.scale).all():
        raise Decline(f"{what} has a scale that is not finite")
    return Codes(op.x, op.quant)


def pad_fill(op: Op) -> Array | None:
    """The value that the op adds to its operand's elements, if any."""
    if not isinstance(op, movement.PadOp) or op.mode != "constant":
        return None
    fill = optional_constant(op.fill, "the fill value")
    return np.zeros((), dtype_of(op.x)) if fill is None else fill.reshape(())


def move_codes(
    op: Op, builder: Builder, data: list[SSAValue], fill: Array | None
) -> list[SSAValue]:
    """`op` again, on codes."""
    operands = op.inputs
    operands[: len(data)] = data
    if isinstance(op, movement.PadOp):
        operands[2] = None if fill is None else builder.constant(fill)
    types = [retyped(result, dtype_of(data[0])) for result in op.results]
    return builder.emit_all(type(op), operands, *types, **op.settings())


def _reshaped(parameter: Array, old: Shape, new: Shape) -> Array:
    """Repeat the parameter over the last axes, on which both shapes agree, and fold it anew."""
    if not (parameter := collapse(parameter)).ndim:
        return parameter
    tail = [size or 0 for size in old[len(old) - parameter.ndim :]]
    tail[0] = len(parameter)
    period = math.prod(tail)
    for start in reversed(range(len(new))):
        sizes = [size or 0 for size in new[start:]]
        if period and math.prod(sizes) and math.prod(sizes) % period == 0:
            return collapse(np.resize(np.broadcast_to(parameter, tail), sizes))
    raise Decline("per-channel parameters cannot follow this change of shape")


def _touched_axes(op: Op, rank: int) -> set[int]:
    """The axes along which elements may change their index."""
    if isinstance(op, MAX_POOLS):
        return set(range(2, rank))
    if isinstance(op, movement.ConcatOp):
        return {op.axis % rank}
    if isinstance(op, movement.PadOp) and (widths := op.constant_widths()):
        return {axis for axis, pair in enumerate(widths) if any(pair)}
    return set(range(rank))


def _moved(op: Op, parameter: Array) -> Array:
    """A per-channel parameter of the operand, as one of the result."""
    source, rank = op.operands[0], rank_of(op.operands[0])
    if parameter.size == 1 and rank_of(op.result) != rank:
        return parameter.reshape(())
    if not parameter.ndim:
        return parameter
    if isinstance(op, movement.TransposeOp):
        return with_rank(parameter, rank).transpose(op.order)
    if isinstance(op, GatherOp) and collapse(parameter).ndim < rank - op.axis % rank:
        return collapse(parameter)  # It varies only along later axes, which stay last.
    if isinstance(op, movement.Reshaping):
        return _reshaped(parameter, shape_of(source), shape_of(op.result))
    parameter = collapse(parameter)
    shape = with_rank(parameter, rank).shape
    if any(shape[axis] > 1 for axis in _touched_axes(op, rank)):
        raise Decline("it moves elements between channels that have different parameters")
    return parameter


def _exact_code(fill: Array, quant: Quantization) -> Array:
    code = collapse(Quantization(quant.scale, quant.zero_point).quantize(fill))
    if code.ndim or (quant.dequantize(code, fill.dtype) != fill).any():
        raise Decline(f"no one code stands for the fill value {fill}")
    return code


def sink_dequantize(op: Op, builder: Builder) -> list[SSAValue] | None:
    if not is_move(op):
        return None
    owners = [value.owner for value in data_of(op)]
    sources = [owner for owner in owners if isinstance(owner, torch.DequantizeOp)]
    if len(sources) < len(owners) or not all(s.quant.same_grid(sources[0].quant) for s in sources):
        return None
    quant = sources[0].quant
    if isinstance(op, MAX_POOLS) and not (quant.scale > 0).all():
        raise Decline("a scale is not positive, so the largest code is not the largest value")
    moved = quant.map(lambda parameter: _moved(op, parameter))
    fill = None if (real := pad_fill(op)) is None else _exact_code(real, quant)
    codes = move_codes(op, builder, [source.x for source in sources], fill)
    builder.like(sources[0])
    return [
        builder.emit(torch.DequantizeOp, [part], result.type, quant=moved)
        for part, result in zip(codes, op.results, strict=True)
    ]


def sink_unless_requantized(op: movement.ConcatOp, builder: Builder) -> list[SSAValue] | None:
    """A concatenation that changes the grid may have a kernel of its own."""
    first, user = op.operands[0].owner, op.result.get_user_of_unique_use()
    if (
        isinstance(first, torch.DequantizeOp)
        and isinstance(user, torch.QuantizeOp)
        and not first.quant.same_grid(user.quant)
    ):
        return None
    return sink_dequantize(op, builder)


PATTERNS: dict[type[Op], Pattern] = {Op: sink_dequantize}
