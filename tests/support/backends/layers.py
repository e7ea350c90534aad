"""The layers that are compared: a method of `Maker`, and its arguments."""

SEEDS = (0, 1, 2, 4, 7)  # Decimal scales tell float32 formulas apart, so there are three of those.
EDGES = {"quantize": ("quantize", {}), "dequantize": ("dequantize", {})}
COMMON = {
    "conv": ("conv", {}),
    "conv-per-tensor": ("conv", {"per_channel": False}),
    "conv-pointwise": ("conv", {"kernel": 1}),
    "conv-strided": ("conv", {"stride": 2}),
    "conv-dilated": ("conv", {"dilation": 2}),
    "depthwise": ("conv", {"channels": (16, 16), "group": 16}),
    "depthwise-strided": ("conv", {"channels": (6, 12), "group": 6, "stride": 2}),
    "depthwise-per-tensor": ("conv", {"channels": (8, 8), "group": 8, "per_channel": False}),
    "conv-grouped": ("conv", {"channels": (16, 16), "group": 4}),
    "matmul": ("matmul", {}),
    "matmul-per-tensor": ("matmul", {"per_channel": False}),
    "add": ("add", {}),
    "add-short": ("add", {"shape": (1, 7, 3, 6)}),
    "mul": ("mul", {}),
    "pool-global": ("pool", {"size": (2, 7)}),
    "pool-global-six": ("pool", {"size": (2, 3)}),
    "pool-window": ("pool", {"kernel": (2, 7)}),
    "pool-whole-window": ("pool", {"kernel": (2, 7), "size": (2, 7)}),
    "pool-strided": ("pool", {"kernel": (2, 2), "size": (8, 10), "stride": 2}),
    "pool-padded": ("pool", {"kernel": (3, 3), "pad": 1}),
}
LOUD = {
    "loud-conv": ("conv", {"loud": True}),
    "loud-grouped": ("conv", {"channels": (12, 12), "group": 4, "loud": True}),
    "loud-matmul": ("matmul", {"loud": True}),
    **{
        f"loud-depthwise-{n}-{k}x{k}": (
            "conv",
            {"channels": (n, n), "group": n, "kernel": k, "loud": True},
        )
        for n, k in ((6, 3), (8, 3), (8, 5), (8, 7), (8, 9))
    },
}
_COUNTED = {"pool-counts-pad": ("pool", {"kernel": (3, 4), "pad": 1, "count_include_pad": True})}
_CEIL = {"pool-ceil": ("pool", {"kernel": (4, 4), "stride": 2, "pad": 1, "ceil_mode": True})}
_LAST = {"add-channels-last": ("add", {"shape": (1, 7, 3, 6), "channels_last": True})}
_REPEATS = {
    "add-repeats-second": ("add", {"other": (7, 1, 1)}),
    "add-repeats-first": ("add", {"shape": (7, 1, 1), "other": (1, 7, 25, 25)}),
}
_ROWS = {
    "add-repeats-row": ("add", {"shape": (3, 20, 100), "other": (100,)}),
    "add-repeats-image": ("add", {"shape": (9, 7, 4, 4), "other": (1, 7, 4, 4)}),
    "add-repeats-pixel": (
        "add",
        {"shape": (2, 90, 5, 5), "other": (2, 90, 1, 1), "channels_last": True},
    ),
}
_ONNXRUNTIME = _REPEATS | {
    "pool-global-rescaled": ("pool", {"size": (2, 7), "rescale": True}),
    "pool-window-rescaled": ("pool", {"kernel": (2, 3), "rescale": True}),
}
LAYERS = {
    "onnxruntime": EDGES | COMMON | LOUD | _COUNTED | _CEIL | _ONNXRUNTIME,
    "fbgemm": EDGES | COMMON | LOUD | _COUNTED | _CEIL | _LAST | _REPEATS | _ROWS,
    "qnnpack": EDGES | COMMON | LOUD | _COUNTED | _LAST | _REPEATS | _ROWS,
    "xnnpack": EDGES | COMMON | LOUD,
    "tflite": EDGES | COMMON | LOUD,
    "tosa": EDGES | COMMON | LOUD,
}


def cases_of(back_end, layer, seeds=SEEDS):
    op, arguments = layer
    return [getattr(back_end.maker(seed), op)(**arguments) for seed in seeds]
