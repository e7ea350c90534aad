"""The fixed suite: each op and pattern, crossed with the features that apply to it."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ml_dtypes import int4, uint4
from onnx import ModelProto

from ....errors import Error
from ....formats import load
from . import ops, patterns
from .case_builder import CaseBuilder, Scheme
from .graphs import random_graph
from .reference import Array

Graph: TypeAlias = tuple[ModelProto, dict[str, Array]]
"""A model and its inputs."""
RANDOM = "random"


@dataclass(frozen=True)
class Case:
    op: str
    feature: str
    variant: str
    build: Callable[[], Graph]

    @property
    def name(self) -> str:
        """Baselines hold it, and it seeds the case's numbers. So it never changes."""
        return "/".join(filter(None, (self.op, self.feature, self.variant)))


class Form(NamedTuple):
    """`choices` are fields of the `Scheme`, and else arguments of the op's function."""

    feature: str
    variant: str
    choices: dict[str, Any]


def _forms(feature: str, **variants: dict[str, Any]) -> list[Form]:
    return [Form(feature, name.replace("_", "-"), choices) for name, choices in variants.items()]


def _form(feature: str, **choices: Any) -> list[Form]:
    return [Form(feature, "", choices)]


_BARE = {"float_ends": False}
_UNSIGNED = {"codes": np.uint8, **_BARE}
_CHANNELS = {"weight_scales": "channel"}
_INT8 = _form("int8")
_UINT8 = _form("uint8", **_UNSIGNED, weights=np.uint8, weight_zero_points=True)
_BYTES = _INT8 + _UINT8
_INT16 = _forms("16-bit", signed={"codes": np.int16, **_BARE})
_UINT16 = _forms("16-bit", unsigned={"codes": np.uint16, **_BARE})
_ZERO_POINTS = _forms("zero-points", lowest={"zero_point": 0}, highest={"zero_point": 1})
_FINE = _forms("scales", fine_result={"result_scale": 0.11})
_EXTREME = _forms("scales", tiny={"input_scale": 2.0**-30}, huge={"input_scale": 2.0**30})
_SCALES = _FINE + _EXTREME + _forms("scales", coarse_result={"result_scale": 23})
_NEGATIVE = _forms("scales", negative={"result_scale": -1})
_CLAMPS = _forms("clamp", relu={"clamp": "Relu"}, clip={"clamp": "Clip"})
_FLOAT_RESULT = _forms("float-result", per_tensor={"has_float_result": True})
_FUNCTION = _BYTES + _INT16 + _FINE
_ARITHMETIC = _BYTES + _INT16 + _ZERO_POINTS + _SCALES + _CLAMPS
_WEIGHTS = [
    *_BYTES,
    *_forms("int8", codes=_BARE),
    *_forms("uint8", int8_weights=_UNSIGNED),
    *_forms(
        "per-channel",
        int8=_CHANNELS,
        uint8=_CHANNELS | _UNSIGNED,
        zero_points=_CHANNELS | _UNSIGNED | {"weights": np.uint8, "weight_zero_points": True},
    ),
    *_ZERO_POINTS,
    *_forms("zero-points", weights={"weight_zero_points": True}),
    *_forms(
        "extreme-codes",
        int8={"has_extreme_codes": True},
        uint8={"has_extreme_codes": True, **_UNSIGNED},
    ),
]
_QDQ_PRODUCT = [
    *_WEIGHTS,
    *_INT16,
    *_UINT16,
    *_forms("16-bit", weights={"codes": np.int16, "weights": np.int16, **_BARE}),
    *_forms("4-bit", weights={"weights": int4, **_CHANNELS}),
    *_forms("per-channel", summed_axis={"weight_scales": "summed"}),
    *_forms("int8", opset_13={"opset": 13}),
    *_SCALES,
    *_NEGATIVE,
    *_CLAMPS,
    *_FLOAT_RESULT,
    *_forms("float-result", per_channel={"has_float_result": True, **_CHANNELS}),
]
_BIASES = _forms(
    "bias",
    none={"bias": "none"},
    float={"bias": "float"},
    off_grid={"bias": "off grid"},
    int8={"bias": "int8"},
    beyond_int32={"bias": "huge"},
)
_PADS = _forms("padding", even={"pads": [1, 1, 1, 1]}, uneven={"pads": [0, 1, 1, 0]})
_SAME = _forms(
    "padding",
    same_upper={"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    same_lower={"auto_pad": "SAME_LOWER", "strides": [2, 2]},
)
_STRIDES = _forms("strides", strides={"strides": [2, 1]})
_DILATIONS = _forms("strides", dilations={"dilations": [2, 1]})
_WINDOWS = _PADS + _SAME + _STRIDES + _DILATIONS
_CONVOLUTIONS = [
    *_WINDOWS,
    *_forms("padding", uint8={"pads": [1, 1, 1, 1], **_UNSIGNED}),
    *_forms(
        "groups",
        two={"group": 2},
        two_per_channel={"group": 2, **_CHANNELS},
        depthwise={"group": 4, "pads": [1, 1, 1, 1]},
        depthwise_per_channel={"group": 4, **_CHANNELS},
        multiplier={"group": 4, "outputs": 8, **_CHANNELS},
    ),
    *_forms(
        "shapes", pointwise={"kernel": [1, 1]}, line={"kernel": [3]}, volume={"kernel": [2] * 3}
    ),
]
_SIZES = _forms(
    "shapes", stack={"rows": (2, 3)}, row={"rows": (1,)}, odd={"depth": 67, "columns": 19}
)
_MATRICES = _SIZES + _forms(
    "extreme-codes",
    long_sum={
        "depth": 16384,
        "rows": (2,),
        "columns": 2,
        "has_extreme_codes": True,
        "zero_point": 0,
    },
)
_TRANSPOSED = _forms("shapes", transposed_b={"transB": 1, **_CHANNELS})
_ALPHA = _forms("scales", alpha={"alpha": 0.5})
_OPERANDS = [
    *_forms("shapes", channels={"other": (4, 1, 1)}, scalar={"other": (1,)}),
    *_forms("scales", unequal={"ratio": 2.0**-12}),
]
_CEIL = {"ceil_mode": 1, "strides": [2, 2]}
_POOLS = _PADS + _SAME + _STRIDES + _forms("padding", ceil=_CEIL)
_COUNTED = _forms(
    "padding",
    counted={"pads": [1, 1, 1, 1], "count_include_pad": 1},
    counted_ceil={"count_include_pad": 1, **_CEIL},
)
_CONVERSIONS = [
    *_BYTES,
    *_INT16,
    *_UINT16,
    *_EXTREME,
    *_forms("per-channel", first={"axis": 0}, last={"axis": -1}),
    *_forms("blocks", whole={"axis": 1, "block_size": 2}, ragged={"axis": 0, "block_size": 4}),
]
_NIBBLES = _forms("4-bit", signed={"codes": int4}, unsigned={"codes": uint4})
_KERNEL = {"kernel_shape": [3, 3]}


def _with(function: Callable[..., str], *arguments: Any, **fixed: Any) -> Callable[..., str]:
    def build(g: CaseBuilder, **choices: Any) -> str:
        return function(g, *arguments, **(fixed | choices))

    return build


def _both(**variants: dict[str, Any]) -> list[Form]:
    """Each variant in both types of bytes."""
    unsigned = {name: choices | {"codes": np.uint8} for name, choices in variants.items()}
    return _forms("int8", **variants) + _forms("uint8", **unsigned)


def _each(*names: str, **choices: Any) -> dict[str, dict[str, Any]]:
    return {name.lower(): {"op": name, **choices} for name in names}


_Row: TypeAlias = tuple[Callable[..., str], Iterable[Form]]
_OPS: dict[str, _Row] = {
    "QuantizeLinear": (
        ops.quantize,
        _CONVERSIONS
        + _NIBBLES
        + _forms("zero-points", ties={"steps": [n + 0.5 for n in range(-6, 6)]})
        + _forms("extreme-codes", saturated={"steps": [300, -300, 7e4, -7e4, 3e9, -3e9, 1e30]}),
    ),
    "DequantizeLinear": (ops.dequantize, _CONVERSIONS),
    "DynamicQuantizeLinear": (
        ops.dynamic_quantize,
        _form("uint8") + _EXTREME + _forms("zero-points", lowest={"low": 1}, highest={"high": -1}),
    ),
    "Conv": (ops.conv, _QDQ_PRODUCT + _BIASES + _CONVOLUTIONS),
    "ConvTranspose": (
        ops.conv_transpose,
        _WEIGHTS
        + _FINE
        + _FLOAT_RESULT
        + _WINDOWS
        + _forms("padding", output={"strides": [2, 2], "output_padding": [1, 1]})
        + _forms("groups", two={"group": 2}),
    ),
    "MatMul": (ops.matmul, _QDQ_PRODUCT + _MATRICES),
    "Gemm": (
        ops.gemm,
        _QDQ_PRODUCT
        + _BIASES
        + _TRANSPOSED
        + _ALPHA
        + _forms("shapes", transposed_a={"transA": 1})
        + _forms("bias", beta={"beta": 2.0}),
    ),
    **{op: (_with(ops.binary, op), _ARITHMETIC + _OPERANDS) for op in ("Add", "Mul")},
    "Sub": (_with(ops.binary, "Sub"), _FUNCTION + _OPERANDS),
    "Concat": (_with(ops.binary, "Concat", axis=1), _FUNCTION + _ZERO_POINTS),
    "Where": (ops.where, _BYTES),
    "MaxPool": (
        _with(ops.on_one_grid, "MaxPool", **_KERNEL),
        _FUNCTION + _POOLS + _DILATIONS + _forms("scales", negative={"input_scale": -1}),
    ),
    "AveragePool": (
        _with(ops.on_one_grid, "AveragePool", kernel_shape=[2, 3]),
        _FUNCTION + _ZERO_POINTS + _POOLS + _COUNTED,
    ),
    "GlobalAveragePool": (_with(ops.unary, "GlobalAveragePool"), _FUNCTION + _EXTREME),
    "ReduceMean": (_with(ops.unary, "ReduceMean", [2, 3]), _FUNCTION),
    "Relu": (_with(ops.unary, "Relu"), _FUNCTION + _NEGATIVE),
    "LeakyRelu": (_with(ops.unary, "LeakyRelu", alpha=0.1), _FUNCTION),
    "HardSwish": (_with(ops.unary, "HardSwish"), _BYTES),
    "Gelu": (_with(ops.unary, "Gelu"), _BYTES),
    "Sigmoid": (_with(ops.bounded, "Sigmoid", 0), _FUNCTION),
    "Tanh": (_with(ops.bounded, "Tanh", -1), _FUNCTION),
    "Softmax": (
        _with(ops.bounded, "Softmax", 0),
        _FUNCTION
        + _forms("scales", fitted={"is_fitted": True})
        + _forms("shapes", axis={"axis": 1}),
    ),
    "LayerNormalization": (ops.layer_norm, _BYTES),
    "Resize": (ops.resize, _both(nearest={"mode": "nearest"}, linear={"mode": "linear"})),
    "Pad": (
        _with(ops.on_one_grid, "Pad", [0, 0, 1, 2, 0, 0, 2, 1]),
        _FUNCTION + _forms("padding", reflect={"mode": "reflect"}, edge={"mode": "edge"}),
    ),
    "Transpose": (_with(ops.on_one_grid, "Transpose", perm=[0, 2, 3, 1]), _BYTES + _FINE),
    "Reshape": (_with(ops.on_one_grid, "Reshape", [4, -1]), _BYTES + _FINE),
    "Slice": (_with(ops.on_one_grid, "Slice", [1], [5], [3], [2]), _BYTES + _FINE),
    "Gather": (_with(ops.on_one_grid, "Gather", [3, 0, -1], axis=1), _BYTES + _FINE),
    "QLinearConv": (ops.qlinear_conv, _WEIGHTS + _SCALES + _BIASES[:1] + _CONVOLUTIONS),
    "QLinearMatMul": (ops.qlinear_matmul, _WEIGHTS + _SCALES + _MATRICES),
    "ConvInteger": (
        ops.conv_integer,
        _WEIGHTS + _PADS + _STRIDES + _forms("groups", two={"group": 2}),
    ),
    "MatMulInteger": (ops.matmul_integer, _WEIGHTS + _MATRICES),
    "QGemm": (ops.qgemm, _BYTES + _FINE + _TRANSPOSED + _ALPHA),
    **{f"QLinear{op}": (_with(ops.qlinear, op, 2), _BYTES + _FINE) for op in ("Add", "Mul")},
    "QLinearConcat": (_with(ops.qlinear, "Concat", 2, axis=1), _BYTES),
    "QLinearAveragePool": (_with(ops.qlinear, "AveragePool", **_KERNEL), _BYTES + _PADS),
    "QLinearGlobalAveragePool": (_with(ops.qlinear, "GlobalAveragePool"), _BYTES),
    "QLinearLeakyRelu": (_with(ops.qlinear, "LeakyRelu", alpha=0.1), _BYTES),
    "QLinearSigmoid": (_with(ops.qlinear, "Sigmoid"), _BYTES),
    "QLinearSoftmax": (_with(ops.qlinear, "Softmax", axis=-1), _BYTES),
    "MatMulNBits": (
        ops.matmul_n_bits,
        _form("4-bit")
        + _form("uint8", bits=8)
        + _form("zero-points", has_zero_points=True)
        + _forms("blocks", ragged={"depth": 48}),
    ),
}
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_PATTERNS: dict[str, _Row] = {
    "two-pairs": (
        patterns.two_pairs,
        _both(coarser={"ratio": 7}, finer={"ratio": 0.3}, alike={"ratio": 1})
        + _forms("16-bit", widened={"ratio": 1, "dtype": np.int16}),
    ),
    "move-between-pairs": (
        patterns.move_between_pairs,
        _both(**_each("Identity", "Flatten"), **_each("MaxPool", **_KERNEL)),
    ),
    "move-then-floats": (
        patterns.move_then_floats,
        _both(zero_point={"has_zero_point": True}, implied={"has_zero_point": False, **_BARE}),
    ),
    "pool-indices": (patterns.pool_indices, _both(plain={})),
    "clamp-then-quantize": (
        patterns.clamp_then_quantize,
        _both(
            relu_at_end={"bounds": (), "span": 6, "place": 0},
            relu_inside={"bounds": (), "span": 9, "place": 0.3},
            clip_at_ends={"bounds": (0, 6), "span": 6, "place": 0},
            clip_inside={"bounds": (0, 6), "span": 6.2, "place": 0},
        )
        + _forms("scales", negative={"bounds": (), "span": -6, "place": 0}),
    ),
    "activation-between-pairs": (
        patterns.activation_between_pairs,
        _both(relu={"op": "Relu", "is_one_grid": True}, clip={"op": "Clip", "is_one_grid": False}),
    ),
    "float-weights": (patterns.float_weights, _both(**_each(*_PRODUCTS))),
    "weights-quantized-in-graph": (
        _with(patterns.float_weights, is_quantized_in_graph=True),
        _forms("int8", **_each("Conv")) + _forms("per-channel", **_each(*_PRODUCTS, **_CHANNELS)),
    ),
    "float-bias-fine-result": (patterns.fine_result, _both(**_each(*_PRODUCTS))),
    "matmul-then-bias": (
        _with(patterns.product_with_bias, "MatMul"),
        _BYTES + _form("per-channel", **_CHANNELS) + _BIASES[1:] + _FLOAT_RESULT,
    ),
    "conv-then-constants": (
        patterns.product_then,
        _forms("int8", **_each("Add", "Mul", "BatchNormalization"))
        + _forms("uint8", **_each("Add", "Mul", codes=np.uint8, is_quantized_between=True)),
    ),
    "pad-then-window": (
        patterns.pad_then,
        _forms(
            "padding", **_each("Conv", "MaxPool", "AveragePool"), filled={"op": "Conv", "fill": 1}
        ),
    ),
    "transposed-weights": (patterns.transposed_weights, _BYTES + _form("per-channel", **_CHANNELS)),
    "transposes-around-pair": (
        patterns.transposes_around,
        _forms("per-channel", first={"axis": 0}, default={"axis": 1}, last={"axis": -1}),
    ),
    "residual": (patterns.residual, _BYTES),
    "two-readers": (patterns.two_readers, _BYTES),
    "shared-weights": (patterns.shared_weights, _BYTES),
    "gated-sigmoid": (patterns.gated, _BYTES),
    "attention": (patterns.attention, _BYTES),
    "weights-only": (
        patterns.weights_only,
        _BYTES
        + _forms("per-channel", **_each("MatMul", "Gemm", **_CHANNELS))
        + _form("4-bit", weights=int4, **_CHANNELS)
        + _forms("blocks", int8={"block": 32}, int4={"block": 32, "weights": int4}),
    ),
    "dynamic-product": (
        patterns.dynamic_product,
        _form("int8", has_bias=False)
        + _form("bias", has_bias=True)
        + _form("per-channel", has_bias=True, **_CHANNELS),
    ),
}
FEATURES = (
    *("int8", "uint8", "16-bit", "4-bit", "per-channel", "blocks", "zero-points", "scales"),
    *("extreme-codes", "bias", "clamp", "float-result", "padding", "strides", "groups", "shapes"),
)


def _build(name: str, function: Callable[..., str], choices: dict[str, Any]) -> Graph:
    fields = {key: value for key, value in choices.items() if hasattr(Scheme, key)}
    g = CaseBuilder(zlib.crc32(name.encode()), Scheme(**fields))
    g.outputs.append(function(g, **{k: v for k, v in choices.items() if k not in fields}))
    read = {name for node in g.nodes for name in node.input}
    g.constants = {name: array for name, array in g.constants.items() if name in read}
    return g.model(), g.inputs


def fixed_cases() -> Iterator[Case]:
    for op, (function, forms) in (_OPS | _PATTERNS).items():
        for feature, variant, choices in forms:
            case = Case(op, feature, variant, partial(_build, "", function, choices))
            yield replace(case, build=partial(_build, case.name, function, choices))


@lru_cache(maxsize=32)
def _drawn(seed: int, suits_tflite: bool) -> Graph:
    return random_graph(seed, True, suits_tflite)


def random_cases(suits_tflite: bool) -> Iterator[Case]:
    for seed in count():
        build = partial(_drawn, seed, suits_tflite)
        try:
            load(build()[0])
        except Error:  # The specification leaves its result open.
            continue
        yield Case(RANDOM, "", str(seed), build)
