"""Ops on weights that are quantized in blocks: each unpacks what it needs, and is then float."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ...dialects.onnx import weight_only as ops
from ...numerics.arrays import Array, along, check_size, widened
from ...numerics.quantization import Quantization
from ..registry import kernel
from .n_bits import n_bits_weight, unpacked

_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_FP4 = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]).astype(np.float32)
# The quantiles of a normal distribution that the QLoRA paper lists in its appendix.
_NF4 = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)


def _bnb4(op: ops.MatMulBnb4Op, dtype: DTypeLike, b: Array, absmax: Array) -> Array:
    count = op.N * op.K
    codes = unpacked(b.reshape(-1, 1), 4)[:, ::-1].ravel()[:count]  # The high half comes first.
    levels = (_NF4 if op.quant_type else _FP4).astype(dtype)
    scales = absmax.astype(dtype).ravel().repeat(min(op.block_size, count))[:count]
    weight = (levels[codes] * scales).reshape(op.N, op.K)
    return weight.T if op.transB else weight


def _fp_q4(op: ops.MatMulFpQ4Op, dtype: DTypeLike, b: Array, b_shape: Array) -> Array:
    rows, columns = b_shape.tolist()
    blocks = b.reshape(-1, op.block_bytes)
    scales = blocks[:, :4].copy().view("<f4")
    zero_points = blocks[:, 4:5] if op.blk_quant_type == 1 else np.array(8)
    # In each 16 bytes, the low halves are the first 16 codes and the high halves the next.
    halves = unpacked(blocks[:, -op.block_size // 2 :], 4).reshape(-1, 16, 2)
    codes = halves.swapaxes(1, 2).reshape(-1, op.block_size)
    weight = Quantization(scales, zero_points).dequantize(codes, dtype)
    return weight.reshape(columns, -1)[:, :rows].T


_WEIGHTS: dict[type[ops.PackedProduct], Callable[..., Array]] = {
    ops.MatMulNBitsOp: n_bits_weight,
    ops.MatMulBnb4Op: _bnb4,
    ops.MatMulFpQ4Op: _fp_q4,
}


def real_weight(op: ops.PackedProduct, dtype: DTypeLike, *operands: Any) -> Array:
    """The second factor, from the operands that follow the first."""
    return _WEIGHTS[type(op)](op, dtype, *operands)


@kernel(ops.MatMulBnb4Op, ops.MatMulFpQ4Op)
def packed_product(op: ops.PackedProduct, a: Array, *operands: Any) -> Array:
    return widened(a) @ real_weight(op, widened(a).dtype, *operands)


@kernel(ops.GatherBlockQuantizedOp)
def gather(
    op: ops.GatherBlockQuantizedOp,
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None,
) -> Array:
    shape = cast(tuple[int, ...], op.infer_shape(data.shape, indices.shape, scales.shape, None))
    check_size(shape, scales.dtype)
    (gathered, blocked), is_packed = op.axes, op.codes_per_element > 1
    size: int = data.shape[gathered]
    rows = indices.ravel()
    inside = (-size <= rows) & (rows < size)
    if not data.size or not inside.any():
        return np.zeros(shape, scales.dtype)
    rows = np.where(inside, rows, 0) % size
    codes: Array = data.take(rows, gathered)
    codes = unpacked(codes, op.bits) if is_packed else codes
    block_size: int = op.block_size or data.shape[blocked]

    def spread(parameter: Array, is_packed: bool = False) -> Array:
        """One for each of the gathered codes."""
        if gathered == blocked:
            return parameter.take(rows // block_size, gathered)
        parameter = parameter.take(rows, gathered, mode="clip")  # One row may serve for all.
        parameter = unpacked(parameter, op.bits) if is_packed else parameter
        return parameter.take(np.arange(np.size(codes, blocked)) // block_size, blocked)

    if zero_points is None:
        zero_points = np.array(2 ** (op.bits - 1) if data.dtype == np.uint8 else 0)
    else:
        zero_points = spread(zero_points, is_packed)
    real = Quantization(spread(scales), zero_points).dequantize(codes, widened(scales).dtype)
    return np.where(along(inside, gathered, real.ndim), real, 0).reshape(shape)
