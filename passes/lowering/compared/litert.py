"""The forms that were compared with LiteRT's reference kernels, tflite-micro and XNNPACK."""

from .rows import BYTES, INT8, Row

_ALL = (*BYTES, "int16")
_LAYER = ("per-channel weights", "weight zero point", "int64 bias", "clamp")
_WINDOW = ("padded", "global", "clamp")


def _shared(codes: tuple[str, ...]) -> tuple[Row, ...]:
    weights = (*BYTES, "int4")
    return (
        Row("quantize", codes),
        Row("dequantize", codes),
        Row("conv", codes, weights, (*_LAYER, "depthwise", "grouped", "dilated")),
        Row("matmul", codes, weights, _LAYER),
        Row("matmul", codes, codes, ("batched", "run-time weights", "weight zero point")),
        Row("add", codes, options=("broadcast", "clamp")),
        Row("mul", codes, options=("broadcast", "clamp")),
        Row("average_pool", codes, options=_WINDOW),
        Row("MaxPool", codes, options=_WINDOW),
        Row("Resize", codes),
        Row("requantize", codes, options=("clamp",)),
        Row("lstm_product", _ALL, options=("mixed types",)),
        Row("lstm_mul", _ALL, options=("mixed types",)),
        Row("lstm_activation", ("int16",)),
    )


TFLITE = (
    *_shared(_ALL),
    Row("requantize", _ALL, options=("new grid", "mixed types", "clamp")),
    Row("transposed_conv", _ALL, BYTES, _LAYER),
    *(Row(name, _ALL) for name in ("Softmax", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu")),
    *(Row(name, _ALL) for name in ("PRelu", "ReduceMean", "ReduceSum")),
    Row("Sub", _ALL, options=("broadcast", "clamp")),
    Row("Concat", _ALL, options=("new grid",)),
    Row("ConvInteger", INT8, INT8, ("depthwise", "grouped", "dilated")),
    Row("MatMulInteger", INT8, INT8),
    Row("detection_post_process", BYTES, options=("float result",)),
)
TABLES = {
    "tflite": TFLITE,
    "tflite-micro": TFLITE,
    "xnnpack": _shared(INT8),
    "xnnpack-arm": _shared(INT8),
}
