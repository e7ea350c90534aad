"""How a layer was written, which fusing erases, but by which onnxruntime chooses its kernel.

A *unit* is a float op that reads dequantizes alone and feeds one quantize. onnxruntime fuses only
those, and runs any other layer in float.
"""

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.interfaces import Clamps, Product
from ...dialects.onnx import elementwise, layers
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.movement import IdentityOp, ReshapeOp
from ...dialects.program import all_ops
from ..rewriting import WRITTEN

APART, OPEN, TWO_PAIRS = "apart", "no quantize", "two pairs"
SHARED, SIGNED = "shared int8", "int8"
_ROUNDS_BY_ZERO_POINT = (elementwise.AddOp, elementwise.MulOp, layers.AveragePoolOp)
_LAYERS = (
    *_ROUNDS_BY_ZERO_POINT,
    layers.GlobalAveragePoolOp,
    layers.FloatConvolution,
    layers.MatMulOp,
    layers.GemmOp,
)


def note_units(module: ModuleOp) -> None:
    for op in all_ops(module):
        if note := _note(op):
            op.attributes[WRITTEN] = StringAttr(note)


def drop_notes(module: ModuleOp, keep: type[Op] | tuple[()] = ()) -> None:
    for op in all_ops(module):
        if not isinstance(op, keep):
            op.attributes.pop(WRITTEN, None)


def note_of(op: Op) -> str | None:
    note = op.attributes.get(WRITTEN)
    return note.data if isinstance(note, StringAttr) else None


def _note(op: Op) -> str | None:
    if isinstance(op, torch.QuantizeOp) and isinstance(before := _source(op.x), torch.DequantizeOp):
        is_pair = isinstance(_source(before.x), torch.QuantizeOp)
        return TWO_PAIRS if is_pair and not before.quant.same_grid(op.quant) else None
    if not isinstance(op, _LAYERS):
        return None
    owners = [_maker(x) for x in op.operands[:2]]
    inputs = [owner for owner in owners if isinstance(owner, torch.DequantizeOp)]
    user = _sole_user(op.result)
    if isinstance(user, Clamps):
        user = _sole_user(user.results[0])
    quantize = user if isinstance(user, torch.QuantizeOp) else None
    # Only a matrix product has a kernel with a float result, and fusing would add a bias to it.
    is_matmul = isinstance(op, layers.MatMulOp | layers.GemmOp)
    may_be_open = is_matmul and not isinstance(user, elementwise.AddOp)
    is_scaled = op.settings().get("alpha", 1) != 1
    if len(inputs) < len(owners) or is_scaled or not (quantize or may_be_open):
        return APART
    # On x86 it has QDQ kernels for uint8 alone, and converts the int8 pairs that have one reader.
    inputs = [x for x in inputs if not isinstance(op, Product) or constant_value(x.x) is None]
    edges = [(x.quant, x.x.owner) for x in inputs]
    edges += [(quantize.quant, quantize)] if quantize else []
    signed = [maker for quant, maker in edges if quant.dtype == np.int8]
    if not all(map(_is_lone_pair, signed)):
        return SHARED if quantize else APART
    # Converted weights do not saturate, and other zero points round otherwise.
    has_signed_weights = len(inputs) == 2 and inputs[1].quant.dtype == np.int8
    if has_signed_weights or (signed and isinstance(op, _ROUNDS_BY_ZERO_POINT)):
        return SIGNED if quantize else APART
    return None if quantize else OPEN


def _source(value: SSAValue) -> object:
    """onnxruntime removes every Identity first."""
    while isinstance(value.owner, IdentityOp):
        value = value.owner.operands[0]
    return value.owner


def _maker(value: SSAValue) -> object:
    """onnxruntime moves a dequantize past a Reshape, though not past a Flatten."""
    op = value.owner
    if isinstance(op, ReshapeOp) and value.has_one_use():
        before = op.operands[0].owner
        if isinstance(before, torch.DequantizeOp) and constant_value(before.x) is None:
            return before if before.quant.dtype == np.uint8 else op
    return op


def _sole_user(value: SSAValue) -> Operation | None:
    return value.get_user_of_unique_use()


def _is_lone_pair(op: object) -> bool:
    after = _sole_user(op.result) if isinstance(op, torch.QuantizeOp) else None
    return isinstance(after, torch.DequantizeOp) and after.result.has_one_use()
