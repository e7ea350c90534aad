"""The forms that were compared with PyTorch's quantized engines."""

from .rows import INT8, UINT8, Row

_LAYER = ("per-channel weights", "float bias", "clamp")
_ROWS = (
    Row("quantize", UINT8),
    Row("dequantize", UINT8),
    Row("requantize", UINT8, options=("new grid", "clamp")),
    Row("conv", UINT8, INT8, (*_LAYER, "depthwise", "grouped", "dilated")),
    Row("matmul", UINT8, INT8, _LAYER),
    Row("add", UINT8, options=("broadcast", "clamp")),
    Row("mul", UINT8, options=("broadcast", "clamp")),
    Row("average_pool", UINT8, options=("global", "padded", "ceil_mode", "count_include_pad")),
    Row("MaxPool", UINT8, options=("padded", "dilated", "ceil_mode")),
)
TABLES = dict.fromkeys(("fbgemm", "fbgemm-avx2", "qnnpack"), _ROWS)
