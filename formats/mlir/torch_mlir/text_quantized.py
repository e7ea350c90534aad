"""Quantized tensors whose scales or zero points only the run tells. ONNX's ops take such."""

from typing import Any

from xdsl.ir import SSAValue

from ....dialects.onnx.constant import constant_value
from ....dialects.tensors import dtype_of, rank_of
from ....errors import Error
from ....numerics.arrays import DType
from ...pytorch.aten_builder import FLOAT, is_value
from ...pytorch.quantized import QuantizedTranslator, Varying, code_type, codes_of
from .text_scalars import Scalar, tensor_of

_MAKING = ("aten._make_per_tensor_quantized_tensor", "aten._make_per_channel_quantized_tensor")
_QUANTIZING = ("aten.quantize_per_tensor", "aten.quantize_per_channel")


def _varies(x: Any) -> bool:
    return isinstance(x, Scalar) or (is_value(x) and constant_value(x) is None)


def _parameter(t: QuantizedTranslator, x: Any, dtype: DType) -> SSAValue:
    return t.cast(x if is_value(x) else tensor_of(t, x), dtype)


def call(t: QuantizedTranslator, name: str, operands: list[Any]) -> Any:
    """`None` if the op is not one that makes or dequantizes such a tensor."""
    if name.startswith("aten.dequantize") and isinstance(x := operands[0], Varying):
        return t.emit("DequantizeLinear", x.codes, x.scale, x.zero_point, axis=x.axis)
    if name not in (*_MAKING, *_QUANTIZING) or not any(map(_varies, operands[1:3])):
        return None
    x, scale, zero_point, *rest = operands
    dtype = code_type(rest.pop()) if name in _QUANTIZING else dtype_of(codes_of(x))
    scale, zero_point = _parameter(t, scale, FLOAT), _parameter(t, zero_point, dtype)
    if not rank_of(scale) == rank_of(zero_point) == len(rest):
        raise Error("the scale and the zero point must be numbers, or with an axis vectors")
    axis = rest[0] if rest else 0
    if name in _QUANTIZING:
        x = t.emit("QuantizeLinear", x, scale, zero_point, axis=axis)
    return Varying(codes_of(x), scale, zero_point, axis)
