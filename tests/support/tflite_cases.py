"""Small `.tflite` files of one op each, and ways to damage them."""

import contextlib
from typing import NamedTuple

import flatbuffers
import numpy as np

from . import mutations
from .tflite import RELU6, SAME, VALID, File, run_litert, schema


class In(NamedTuple):
    shape: tuple
    dtype: str = "float32"
    quant: tuple | None = None


class Weight(In):
    pass


GRID, IMAGE = (0.05, -3), (2, 6, 8, 4)
X, Q, FLAGS = In(IMAGE), In(IMAGE, "int8", GRID), In(IMAGE, "bool")
FLOAT, CODES, BOOL, INT = ("float32", None), ("int8", GRID), ("bool", None), ("int32", None)
SCALES = [0.004, 0.002, 0.003, 0.001]
STEPS = {"strideH": 2, "strideW": 3}
WINDOW = {**STEPS, "filterHeight": 3, "filterWidth": 2}
MARGINS = [[0, 0], [1, 2], [2, 0], [0, 0]]
CASES = {}


def case(kind, operands, result=FLOAT, table=None, results=1, **options):
    number = sum(name.startswith(f"{kind}-") for name in CASES)
    CASES[f"{kind}-{number}"] = kind, operands, result, table, results, options


def _bias(dtype, scales, x=GRID[0]):
    return Weight((4,), dtype, (np.float32(x) * np.float32(scales), 0))


for padding in (SAME, VALID):
    conv = {"padding": padding, **STEPS}
    case("CONV_2D", [X, Weight((4, 3, 2, 4)), Weight((4,))], FLOAT, "Conv2D", **conv)
    case(
        "CONV_2D",
        [X, Weight((4, 2, 2, 2)), Weight((4,))],
        FLOAT,
        "Conv2D",
        dilationHFactor=3,
        **conv,
    )
    case(
        "DEPTHWISE_CONV_2D",
        [X, Weight((1, 3, 2, 8)), Weight((8,))],
        FLOAT,
        "DepthwiseConv2D",
        depthMultiplier=2,
        fusedActivationFunction=RELU6,
        **conv,
    )
    for pool in ("AVERAGE", "MAX", "L2"):
        case(f"{pool}_POOL_2D", [X], FLOAT, "Pool2D", padding=padding, **WINDOW)
    for size in ([12, 24], [11, 22]) if padding == SAME else ([13, 23], [14, 25]):
        operands = [[2, *size, 3], Weight((3, 3, 2, 4)), X, Weight((3,))]
        case("TRANSPOSE_CONV", operands, FLOAT, "TransposeConv", **conv)
for bits in ("int8", "int4"):
    weight, bias = Weight((4, 3, 3, 4), bits, (SCALES, 0, 0)), _bias("int32", SCALES)
    case("CONV_2D", [Q, weight, bias], CODES, "Conv2D", fusedActivationFunction=RELU6, **STEPS)
    weight = Weight((1, 3, 3, 4), bits, (SCALES, 0, 3))
    case(
        "DEPTHWISE_CONV_2D", [Q, weight, bias], CODES, "DepthwiseConv2D", depthMultiplier=1, **STEPS
    )
    case(
        "FULLY_CONNECTED", [Q, Weight((4, 32), bits, (SCALES, 0, 0)), bias], CODES, "FullyConnected"
    )
operands = [In(IMAGE, "uint8", (0.05, 120)), Weight((4, 3, 3, 4), "uint8", (0.002, 131))]
case("CONV_2D", [*operands, _bias("int32", 0.002)], ("uint8", (0.05, 100)), "Conv2D", **STEPS)
operands = [In(IMAGE, "int16", (1e-4, 0)), Weight((4, 3, 3, 4), "int8", (SCALES, 0, 0))]
case("CONV_2D", [*operands, _bias("int64", SCALES, 1e-4)], ("int16", (1e-3, 0)), "Conv2D", **STEPS)
case("FULLY_CONNECTED", [X, Weight((5, 4)), None], FLOAT, "FullyConnected", keepNumDims=True)
case("BATCH_MATMUL", [X, In((6, 3, 4))], FLOAT, "BatchMatMul", adjY=True)
case("BATCH_MATMUL", [X, Weight((8, 3))], FLOAT, "BatchMatMul", adjX=True)
for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
    for size in ([11, 13], [3, 4], [12, 16]):
        case("RESIZE_BILINEAR", [X, size], FLOAT, "ResizeBilinear", **options)
        case("RESIZE_NEAREST_NEIGHBOR", [Q, size], CODES, "ResizeNearestNeighbor", **options)
UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGISTIC NEG SIGN SIN SQRT TANH ROUND RELU RELU6"
for kind in f"{UNARY} RELU_N1_TO_1 RELU_0_TO_1 RSQRT SQUARE LOG_SOFTMAX ZEROS_LIKE".split():
    case(kind, [X])
for kind in ("ADD", "SUB", "MUL", "DIV"):
    case(kind, [X, In((8, 1))], FLOAT, kind.title(), fusedActivationFunction=RELU6)
for kind in ("POW", "PRELU", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM"):
    case(kind, [X, Weight((4,))])
for kind in ("FLOOR_DIV", "FLOOR_MOD"):
    case(kind, [In(IMAGE, "int32"), [3, -3, 7, -1]], INT)
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(kind, [Q, Q], BOOL)
for axes, keeps in (([1, 2], False), ([-1], False), ([2, 1], True), ([0], False)):
    case("MEAN", [X, axes], FLOAT, "Reducer", keepDims=keeps)
    case("REDUCE_MAX", [Q, axes], CODES, "Reducer", keepDims=keeps)
case("SUM", [X, [1]], FLOAT, "Reducer")
case("REDUCE_PROD", [X, [3]], FLOAT, "Reducer")
case("REDUCE_MIN", [Q, [3]], CODES, "Reducer")
case("REDUCE_ANY", [FLAGS, [0]], BOOL, "Reducer")
case("REDUCE_ALL", [FLAGS, [0]], BOOL, "Reducer")
case("ARG_MAX", [Q, [3]], ("int64", None), "ArgMax", outputType=schema.TensorType.INT64)
case("ARG_MIN", [Q, [1]], INT, "ArgMin", outputType=schema.TensorType.INT32)
case("TOPK_V2", [Q, 2], [CODES, INT], results=2)
case("CUMSUM", [X, 1], FLOAT, "Cumsum", exclusive=True, reverse=True)
case("MINIMUM", [Q, Q], CODES)
case("ADD_N", [X, X, X])
case("LOGICAL_AND", [FLAGS, FLAGS], BOOL)
case("LOGICAL_OR", [FLAGS, FLAGS], BOOL)
case("LOGICAL_NOT", [FLAGS], BOOL)
case("SELECT", [In((2,), "bool"), Q, Q], CODES)
case("SELECT_V2", [In((4,), "bool"), X, X])
case("LEAKY_RELU", [X], FLOAT, "LeakyRelu", alpha=0.3)
case("GELU", [X], FLOAT, "Gelu", approximate=True)
case("SOFTMAX", [X], FLOAT, "Softmax", beta=0.5)
case("L2_NORMALIZATION", [X], FLOAT, "L2Norm")
case("QUANTIZE", [X], CODES)
case("QUANTIZE", [In(IMAGE, "int16", (0.75, 0))], ("int32", (0.25, 0)))
case("QUANTIZE", [In(IMAGE, "int32", (0.75, 0))], ("int16", (0.25, 0)))
case("DEQUANTIZE", [Q])
case("DEQUANTIZE", [Weight((3, 2), "float16")])
case("CAST", [X], INT)
case("RESHAPE", [Q, [-1, 16]], CODES)
case("RESHAPE", [Q], CODES, "Reshape", newShape=[12, 32])
case("SQUEEZE", [In((2, 1, 1, 4))], FLOAT, "Squeeze", squeezeDims=[-2])
case("EXPAND_DIMS", [Q, -2], CODES)
for permutation in ([0, 3, 1, 2], [0, 2, 3, 1], [2, 0, 3, 1], [0, 1, 2, 3]):
    case("TRANSPOSE", [Q, permutation], CODES)
case("PAD", [Q, MARGINS], CODES)
case("PADV2", [X, [[1, 0], [0, 0], [0, 1], [2, 1]], Weight((1,))])
for mode in (0, 1):
    case("MIRROR_PAD", [Q, MARGINS], CODES, "MirrorPad", mode=mode)
case("CONCATENATION", [Q, Q], CODES, "Concatenation", axis=-1)
case("PACK", [Q, Q], CODES, "Pack", axis=-2, valuesCount=2)
case("UNPACK", [Q], CODES, "Unpack", 4, axis=3, num=4)
case("SPLIT", [2, Q], CODES, "Split", 2, numSplits=2)
case("SPLIT_V", [Q, [1, -1, 2], 1], CODES, "SplitV", 3, numSplits=3)
case("SLICE", [Q, [0, 1, 2, 1], [-1, 3, -1, 2]], CODES)
for masks in (
    {},
    {"beginMask": 4, "endMask": 6},
    {"shrinkAxisMask": 2},
    {"ellipsisMask": 1},
    {"newAxisMask": 2, "shrinkAxisMask": 1},
):
    case("STRIDED_SLICE", [Q, [0, 1, -1], [2, 5, 1], [1, 1, -2]], CODES, "StridedSlice", **masks)
case("REVERSE_V2", [Q, [2]], CODES)
case("GATHER", [Q, [[3, 0], [1, 1]]], CODES, "Gather", axis=2)
case("GATHER", [Q, [[3, 0], [1, 5]]], CODES, "Gather", axis=1, batchDims=1)
case("GATHER_ND", [Q, [[1, 4], [0, 2]]], CODES)
case("EMBEDDING_LOOKUP", [[2, 0, 2], Weight((3, 4))])
case("TILE", [Q, [1, 2, 1, 3]], CODES)
case("BROADCAST_TO", [In((3, 1)), [2, 3, 4]])
case("FILL", [[2, 3], In(())])
case("SHAPE", [X], INT, "Shape", outType=schema.TensorType.INT32)
case("RANK", [X], INT)
case("RANGE", [2, 11, 3], INT)
case("ONE_HOT", [[[0, 2], [-1, 1]], 3, 7, 1], INT, "OneHot", axis=1)
case("SPACE_TO_DEPTH", [Q], CODES, "SpaceToDepth", blockSize=2)
case("DEPTH_TO_SPACE", [In((1, 2, 3, 8), *CODES)], CODES, "DepthToSpace", blockSize=2)
case("SPACE_TO_BATCH_ND", [Q, [3, 2], MARGINS[1:3]], CODES)
case("SPACE_TO_BATCH_ND", [In((2, 5, 3)), [2], [[1, 2]]])
case("BATCH_TO_SPACE_ND", [In((12, 2, 3, 2), *CODES), [3, 2], MARGINS[1:3]], CODES)
case("BATCH_TO_SPACE_ND", [In((4, 5, 3)), [2], [[1, 2]]])


def _values(spec, rng):
    if spec.dtype.startswith("float"):
        return (3 * rng.standard_normal(spec.shape)).astype(spec.dtype)
    limits = {"bool": (0, 1), "int4": (-7, 7), "int8": (-127, 127), "uint8": (0, 255)}
    values = rng.integers(*limits.get(spec.dtype, (-9000, 9000)), spec.shape, endpoint=True)
    return values.astype("int8" if spec.dtype == "int4" else spec.dtype)


def build(name, after_pool=False):
    """The file and its inputs. `after_pool` puts the images through a pool that changes nothing."""
    kind, operands, result, table, results, options = CASES[name]
    file, rng, inputs, indices = File(), np.random.default_rng(0), [], []
    for spec in operands:
        if isinstance(spec, Weight):
            index = file.constant(_values(spec, rng), spec.dtype, spec.quant)
        elif isinstance(spec, In):
            index = file.input(*spec)
            inputs.append(_values(spec, rng))
            if after_pool and spec in (X, Q):
                window = dict.fromkeys(WINDOW, 1)
                index = file.op("MAX_POOL_2D", [index], file.tensor(*spec), "Pool2D", **window)
        else:
            index = None if spec is None else file.constant(spec)
        indices.append(index)
    types = result if isinstance(result, list) else [result] * results
    outputs = file.op(kind, indices, [file.tensor((), *type) for type in types], table, **options)
    for index, values in zip(outputs, run_litert(file.finish(*outputs), inputs), strict=True):
        file.graph.tensors[index].shape = list(values.shape)
    return file.finish(*outputs), inputs


def _fields(node):
    for name, value in vars(node).items():
        children = value if isinstance(value, list) else [value]
        tables = [child for child in children if hasattr(child, "Pack")]
        for table in tables:
            yield from _fields(table)
        if value is not None:
            yield node, name, value


def damage(rng, data):
    """Change one field of the model, or some of its bytes."""
    with contextlib.suppress(Exception):  # The schema may neither read nor write the result.
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        node, name, value = rng.choice(list(_fields(model)))
        number = rng.choice((-2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 9, 17, 127, 2**16, 2**31 - 1))
        if isinstance(value, list | np.ndarray):
            items = list(value)
            place = rng.randrange(len(items))
            changed = [] if isinstance(value, list) else [number]
            items[place : place + 1] = rng.choice(([], [items[place]] * 2, changed, changed))
            setattr(node, name, items)
        else:
            setattr(node, name, number if isinstance(value, int | float) else None)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        if rng.random() < 0.85:
            return bytes(builder.Output())
    return mutations.damage_bytes(rng, data)
