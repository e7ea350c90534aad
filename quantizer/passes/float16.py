"""A float16 model computes in float32 once it is quantized: int8 kernels take no other scales."""

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue

from ...dialects.base import Op
from ...dialects.containers import Container
from ...dialects.interfaces import Borrowed
from ...dialects.onnx.constant import ConstantOp, constant_value
from ...dialects.onnx.elementwise import CastOp
from ...dialects.onnx.logic import BitCastOp
from ...dialects.program import body_ops
from ...dialects.tensors import dtype_of, shape_of, tensor_type
from ...passes.rewriting import Builder, erase_unused
from ..naming import step

_LARGE_CONSTANT = 1024


def _is_half(value: SSAValue) -> bool:
    return not isinstance(value.type, Container) and dtype_of(value) == np.float16


def _wide_type(value: SSAValue) -> Attribute:
    return tensor_type(shape_of(value), np.float32) if _is_half(value) else value.type


def _can_widen(op: Op) -> bool:
    has_container = any(isinstance(x.type, Container) for x in (*op.operands, *op.results))
    is_bound_to_type = isinstance(op, BitCastOp) or op.regions
    return not (is_bound_to_type or isinstance(op, Borrowed) or has_container)


def widen_float16(function: FuncOp) -> bool:
    """Compute in float32, with casts where float16 must stay. Says whether anything changed."""
    wide: dict[SSAValue, SSAValue] = {}

    def widened(op: Op, value: SSAValue | None) -> SSAValue | None:
        if value is None or not _is_half(value):
            return value
        if value not in wide:
            if (values := constant_value(value)) is None:
                wide[value] = step(op, "float32").emit(CastOp, [value], _wide_type(value))
            else:
                assert isinstance(value.owner, Op)
                wide[value] = Builder(op).like(value.owner).constant(values.astype(np.float32))
        return wide[value]

    for op in body_ops(function):
        if not (any(map(_is_half, op.operands)) and _can_widen(op)):
            continue
        operands, types = [widened(op, x) for x in op.inputs], [*map(_wide_type, op.results)]
        if isinstance(op, CastOp) and (x := widened(op, op.x)) and [x.type] == types:
            results = [x]
        else:
            results = Builder(op).insert(type(op).of(operands, *types, **op.settings())).results
        for old, new in zip(op.results, results, strict=True):
            narrow = step(op, "float16").emit(CastOp, [new], old.type) if _is_half(old) else new
            wide[narrow] = new
            old.replace_all_uses_with(narrow)
    erase_unused(body_ops(function))
    return bool(wide)


def narrow_constants(function: FuncOp) -> None:
    """Store as float16 again the large constants that stayed float, where that loses nothing."""
    for op in body_ops(function):
        values = constant_value(op.result) if isinstance(op, ConstantOp) else None
        if values is None or values.dtype != np.float32 or values.size < _LARGE_CONSTANT:
            continue
        with np.errstate(over="ignore"):
            halves = values.astype(np.float16)
        if np.array_equal(halves, values):
            stored = step(op, "float16").constant(halves)
            op.result.replace_all_uses_with(Builder(op).emit(CastOp, [stored], op.result.type))
            erase_unused([op])
