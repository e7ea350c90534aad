"""Ops that move elements."""

from functools import lru_cache
from typing import Any, Literal, cast

import numpy as np

from ...dialects.onnx import movement as ops
from ...dialects.onnx.constant import ConstantOp
from ...errors import Error
from ...numerics.arrays import Array, check_size
from ..registry import Kernel, kernel, prepares


@kernel(ConstantOp)
def constant(op: ConstantOp) -> Array:
    return op.value


@kernel(ops.IdentityOp, ops.FlattenOp)
def reshape_by_rule(op: ops.Reshaping, x: Array) -> Array:
    shape: Any = op.infer_shape(x.shape)
    return x.reshape(shape)


@prepares(ops.ReshapeOp)
def reshape(op: ops.ReshapeOp) -> Kernel:
    @lru_cache(maxsize=1)
    def resolve(old: tuple[int, ...], *wanted: int) -> Any:
        return op.resolve(old, np.array(wanted, np.int64))

    def run(x: Array, wanted: Array) -> Array:
        return x.reshape(resolve(x.shape, *wanted.tolist()))

    return run


@kernel(ops.TransposeOp)
def transpose(op: ops.TransposeOp, x: Array) -> Array:
    return x.transpose(op.order)


@kernel(ops.ConcatOp)
def concat(op: ops.ConcatOp, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)


@kernel(ops.PadOp)
def pad(op: ops.PadOp, x: Array, pads: Array, fill: Array | None, axes: Array | None) -> Array:
    widths = list(zip(x.shape, op.widths(pads, axes), strict=True))
    if any(min(before, 0) + min(after, 0) < -size for size, (before, after) in widths):
        raise Error("pads crop more than there is")
    check_size((size + sum(pair) for size, pair in widths), x.dtype)
    kept = x[
        tuple(slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in widths)
    ]
    added = [(max(before, 0), max(after, 0)) for _, (before, after) in widths]
    if not added:
        return x
    if op.mode == "constant":
        return np.pad(kept, added, constant_values=0 if fill is None else fill.reshape(()))
    return np.pad(kept, added, cast(Literal["reflect", "edge", "wrap"], op.mode))
