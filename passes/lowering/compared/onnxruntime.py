"""The forms that were compared with onnxruntime's CPU provider, as operators and in QDQ form."""

import numpy as np

from ....dialects import torch
from ...fusion import units
from .forms import Form
from .rows import BYTES, INT8, NEAREST, UINT8, Condition, Row, multipliers_within


def _not_written(note: str, otherwise: str) -> Condition:
    return Condition(otherwise, lambda form: units.note_of(form.op) != note)


def _is_unit(form: Form) -> bool:
    note = units.note_of(form.op)
    return form.y is None if note == units.OPEN else note != units.APART


def _drops_clamp(form: Form) -> bool:
    """It fuses a layer only if the clamp lies outside the codes' real range, in float32."""
    op, y = form.op, form.y
    if not (isinstance(op, torch.Fused) and y):
        return True
    low, high = y.dequantize(np.array(y.code_range, y.dtype), np.float32).ravel().tolist()
    return max(op.min - low, high - op.max) <= 2**-23


_IDLE_CLAMP = Condition("a clamp inside the codes' range", _drops_clamp)
_UNIT = Condition("no dequantize right before it or quantize right after it", _is_unit)
_ONE_READER = _not_written(units.SHARED, "codes that have several readers or none")
_UNSIGNED = _not_written(units.SIGNED, "codes that onnxruntime turns into uint8")
_ONE_PAIR = _not_written(units.TWO_PAIRS, "two pairs in a row, which onnxruntime merges,")

_WIDE = (*BYTES, "int16", "uint16")
_EDGE = ("per-channel activations", "16-bit zero point")
_WEIGHTS = ("per-channel weights", "weight zero point")
_CONV = ("depthwise", "grouped", "dilated", "1-D", "3-D")
_WINDOW = ("padded", "ceil_mode", "1-D", "3-D")
_FLOAT = ("broadcast", "float operand", "float result")
_DYNAMIC = (*_WEIGHTS, "per-channel zero points")
_BINARY = ("broadcast",)


def _table(fused: tuple[Condition, ...], unsigned: tuple[Condition, ...]) -> tuple[Row, ...]:
    """`fused` holds for the products, and `unsigned` for the other layers."""
    products = (
        ("conv", (*_WEIGHTS, *_CONV, "float bias")),
        ("conv", (*_WEIGHTS, *_CONV, "run-time weights")),
        ("matmul", (*_DYNAMIC, "alpha", "float result")),
        ("matmul", (*_WEIGHTS, "float bias")),
        ("matmul", ("weight zero point", "batched", "run-time weights")),
    )
    pools = (*_WINDOW, "global", "new grid", "count_include_pad")
    return (
        Row("quantize", _WIDE, options=_EDGE),
        Row("dequantize", _WIDE, options=_EDGE),
        Row("requantize", BYTES, (), ("new grid", "clamp"), (_ONE_PAIR,)),
        *(Row(name, UINT8, BYTES, options, fused) for name, options in products),
        *(Row(name, INT8, INT8, options, fused) for name, options in products),
        Row("add", BYTES, (), _BINARY, (*unsigned, multipliers_within(0, 2**16))),
        Row("mul", BYTES, (), _BINARY, unsigned),
        Row("average_pool", BYTES, (), pools, (*unsigned, multipliers_within(2**-12, 256))),
        Row("MaxPool", BYTES, options=(*_WINDOW, "dilated")),
        Row("Resize", BYTES, when=(NEAREST,)),
        Row("DynamicQuantizeLinear", UINT8),
        Row("ConvInteger", BYTES, BYTES, ("weight zero point", "run-time weights", *_CONV)),
        Row("MatMulInteger", BYTES, BYTES, (*_DYNAMIC[1:], "run-time weights")),
        Row("MatMulInteger", BYTES, BYTES, ("weight zero point", "run-time weights", "batched")),
        # These stay float, in which each has one right result.
        *(Row(name, BYTES, options=_FLOAT) for name in ("Add", "Sub", "Mul", "Div")),
    )


_ON_ARM = (_UNIT, _IDLE_CLAMP)
_FUSED = (*_ON_ARM, _ONE_READER)
_STRICT = (*_FUSED, _UNSIGNED)
# On Arm these two round their bias otherwise.
_TO_FLOAT = (
    Row("MatMulIntegerToFloat", UINT8, BYTES, _DYNAMIC),
    Row("DynamicQuantizeMatMul", UINT8, BYTES, _DYNAMIC),
)
TABLES = {
    "onnxruntime": (*_table(_FUSED, _STRICT), *_TO_FLOAT),
    "onnxruntime-avx2": (*_table(_STRICT, _STRICT), *_TO_FLOAT),
    "onnxruntime-arm": _table(_ON_ARM, _ON_ARM),
}
