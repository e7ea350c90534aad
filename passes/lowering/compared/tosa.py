"""The forms that were compared with TOSA's reference model."""

from .rows import INT8, Row

_LAYER = ("per-channel weights", "clamp")
_ROWS = (
    Row("quantize", INT8),
    Row("dequantize", INT8),
    Row("requantize", INT8, options=("new grid", "clamp")),
    Row("conv", INT8, INT8, (*_LAYER, "depthwise", "grouped", "dilated")),
    Row("matmul", INT8, INT8, _LAYER),
    Row("add", INT8, options=("broadcast", "clamp")),
    Row("mul", INT8, options=("broadcast", "clamp")),
    Row("average_pool", INT8, options=("global", "padded")),
    Row("MaxPool", INT8, options=("padded",)),
    Row("Softmax", INT8),
)
TABLES = dict.fromkeys(("tosa", "tosa-double"), _ROWS)
