"""PT2E's `quantized_decomposed` ops, which work on plain integer tensors, and fake quantization."""

from typing import Any

import numpy as np

from ...dialects import torch
from ...dialects.tensors import dtype_of, rank_of, retyped
from ...errors import Error
from ...numerics.arrays import Array, DType, along, integer_range, is_float
from ...numerics.quantization import Quantization
from .aten_builder import FLOAT, AtenBuilder, Value, known, require, torch_dtype, translates

_DECOMPOSED = "quantized_decomposed"


def _quantization(
    x: Value, scale: Array, zero_point: Any, axis: int, dtype: DType, limits: Any = None
) -> Quantization:
    zero = known(0 if zero_point is None else zero_point, "the zero point")
    if (zero.astype(dtype) != zero).any():
        raise Error(f"the zero point is no {dtype} code")
    return Quantization(scale, zero.astype(dtype), limits).map(lambda p: along(p, axis, rank_of(x)))


def _narrowed(scale: Any) -> Array:
    return known(scale, "the scale").astype(FLOAT)


def _quantize(b: AtenBuilder, x: Value, quant: Quantization) -> Value:
    return b.insert(torch.QuantizeOp, [b.widened(x)], quant=quant, reciprocal=True).result


def _dequantize(b: AtenBuilder, x: Value, quant: Quantization, dtype: object) -> Value:
    result = retyped(x, FLOAT if dtype is None else torch_dtype(dtype))
    return b.insert(torch.DequantizeOp, [x], result, quant=quant).result


@translates("quantize_per_tensor", _DECOMPOSED)
def _quantize_per_tensor(
    b: AtenBuilder,
    x: Value,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    dtype: object,
) -> Value:
    """PyTorch inverts the scale in float64, so it is narrowed only if that changes nothing."""
    wide, narrow = known(scale, "the scale").astype(np.float64), _narrowed(scale)
    with np.errstate(all="ignore"):
        same = dtype_of(x) != np.float64 and (1 / wide).astype(FLOAT) == 1 / narrow
    limits = (quant_min, quant_max)
    quant = _quantization(x, narrow if same else wide, zero_point, 0, torch_dtype(dtype), limits)
    return _quantize(b, x, quant)


@translates("quantize_per_channel", _DECOMPOSED)
def _quantize_per_channel(
    b: AtenBuilder,
    x: Value,
    scales: Value,
    zero_points: Value,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: object,
) -> Value:
    scale, limits = known(scales, "the scale"), (quant_min, quant_max)
    if scale.size == 1 and scale.dtype == np.float64:
        x = b.cast(x, scale.dtype)  # A vector widens the product, and a scalar would not.
    return _quantize(b, x, _quantization(x, scale, zero_points, axis, torch_dtype(dtype), limits))


@translates("dequantize_per_channel", _DECOMPOSED)
def _dequantize_per_channel(
    b: AtenBuilder,
    x: Value,
    scales: Any,
    zero_points: Any,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: object,
    out_dtype: object = None,
) -> Value:
    """As in PyTorch, the limits only describe the codes: nothing is clamped."""
    if dtype_of(x) != torch_dtype(dtype):
        raise Error(f"the codes are {dtype_of(x)}, not {torch_dtype(dtype)}")
    quant = _quantization(x, known(scales, "the scale"), zero_points, axis, dtype_of(x))
    return _dequantize(b, x, quant, out_dtype)


@translates("dequantize_per_tensor", _DECOMPOSED)
def _dequantize_per_tensor(
    b: AtenBuilder,
    x: Value,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    dtype: object,
    out_dtype: object = None,
) -> Value:
    result = FLOAT if out_dtype is None else torch_dtype(out_dtype)
    require(result.itemsize >= 4, f"dequantizing per tensor to {result}")
    scale = known(scale, "the scale").astype(result)
    return _dequantize_per_channel(b, x, scale, zero_point, 0, quant_min, quant_max, dtype, result)


@translates("fake_quantize_per_channel_affine")
def _fake_per_channel(
    b: AtenBuilder, x: Value, scale: Any, zero_point: Any, axis: int, quant_min: int, quant_max: int
) -> Value:
    require(not is_float(known(zero_point, "the zero point").dtype), "a float zero point")
    for dtype in map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32")):
        low, high = integer_range(dtype)
        if low <= quant_min and quant_max <= high:
            limits = (quant_min, quant_max)
            quant = _quantization(x, _narrowed(scale), zero_point, axis, dtype, limits)
            codes = _quantize(b, x, quant)
            return _dequantize(b, codes, Quantization(quant.scale, quant.zero_point), dtype_of(x))
    raise Error(f"codes in {quant_min}..{quant_max} need more than 32 bits")


@translates("fake_quantize_per_tensor_affine")
def _fake_per_tensor(
    b: AtenBuilder, x: Value, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Value:
    return _fake_per_channel(b, x, scale, zero_point, 0, quant_min, quant_max)
