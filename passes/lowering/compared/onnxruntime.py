"""The forms that were compared with onnxruntime's CPU provider."""

from .rows import BYTES, Row

_LAYER = ("per-channel weights", "weight zero point", "float bias")
_ROWS = (
    Row("quantize", BYTES),
    Row("dequantize", BYTES),
    Row("requantize", BYTES, options=("new grid", "clamp")),
    Row("conv", BYTES, BYTES, (*_LAYER, "depthwise", "grouped", "dilated")),
    Row("matmul", BYTES, BYTES, (*_LAYER, "float result")),
    Row("add", BYTES, options=("broadcast",)),
    Row("mul", BYTES, options=("broadcast",)),
    Row(
        "average_pool",
        BYTES,
        options=("global", "padded", "new grid", "ceil_mode", "count_include_pad"),
    ),
    Row("MaxPool", BYTES, options=("padded",)),
    Row("MatMulInteger", BYTES, BYTES),
    Row("ConvInteger", BYTES, BYTES),
    Row("DynamicQuantizeLinear", BYTES),
)
TABLES = dict.fromkeys(("onnxruntime", "onnxruntime-avx2", "onnxruntime-arm"), _ROWS)
