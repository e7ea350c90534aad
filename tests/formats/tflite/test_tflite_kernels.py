"""Where LiteRT's kernels do what an op's name does not say, the reader follows or refuses."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

import qopt
from qopt.dialects.program import FILE_FLAWS
from support.tflite import File, load, run_litert, run_qopt, schema
from support.tflite_cases import SCALES

ONE_STEP = {"strideH": 1, "strideW": 1}
INT32 = schema.TensorType.INT32


def codes(*shape, dtype="int8", peak=127):
    return np.random.default_rng(len(shape)).integers(-peak, peak + 1, shape).astype(dtype)


def one_op(kind, operands, result, table=None, **options):
    """Arrays are inputs, and lists constants. A tuple holds the arguments of `File.constant`."""
    f, indices = File(), []
    for x in operands:
        if isinstance(x, np.ndarray):
            indices.append(f.input(x.shape, x.dtype.name))
        else:
            indices.append(f.constant(*x) if isinstance(x, tuple) else f.constant(x))
    data = f.finish(f.op(kind, indices, f.tensor((), result), table, **options))
    return data, [x for x in operands if isinstance(x, np.ndarray)]


def assert_same(data, inputs):
    (expected,) = run_litert(data, inputs)
    np.testing.assert_array_equal(run_qopt(data, inputs, "tflite")[0], expected, strict=True)


@pytest.mark.parametrize("kind", ["FLOOR_DIV", "FLOOR_MOD"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_floored_integers_do_not_overflow(kind, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a = np.array([low, low + 1, -100, -1, 0, 1, 100, high], dtype)[:, None]
    b = np.array([low, -90, -3, 1, 3, 90, high], dtype)
    expected = a.astype(object) // b if kind == "FLOOR_DIV" else a.astype(object) % b
    assert run_qopt(*one_op(kind, [a, b], dtype))[0].tolist() == expected.tolist()


def test_a_float_quotient_is_floored_before_it_is_rounded():
    operands = [np.float32([1, 3, -1]), np.float32([0.1, 0.3, 0.1])]
    assert run_qopt(*one_op("FLOOR_DIV", operands, "float32"))[0].tolist() == [9, 9, -10]


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_a_cast_to_integers_saturates(source, dtype):
    ends = [0.9, 127.9, 128, 255.5, 256, 2**15, 2**31, 2**32, 2**63, 1e30, np.inf]
    with np.errstate(over="ignore"):
        x = np.array([*ends, *np.negative(ends), np.nan], source)
    assert_same(*one_op("CAST", [x], dtype))


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("flags", [0, 1, 2, 3])
def test_a_nearest_resize_finds_its_rows_in_float32(flags, is_open):
    options = {"alignCorners": bool(flags & 1), "halfPixelCenters": bool(flags & 2)}
    for old, new in [((480, 26), (224, 22)), ((2, 14), (83, 23)), ((6, 2), (1, 41))]:
        f, x = File(), np.arange(np.prod(old), dtype=np.float32).reshape(1, *old, 1)
        operands = [f.input((1, -1, -1, 1) if is_open else x.shape), f.constant(new)]
        y = f.tensor((1, *new, 1))
        f.op("RESIZE_NEAREST_NEIGHBOR", operands, y, "ResizeNearestNeighbor", **options)
        assert_same(f.finish(y), [x])


def test_a_resize_takes_its_size_at_run_time():
    f, x = File(), np.float32(codes(2, 3, 4, 5))
    operands = [f.input(x.shape), f.input((2,), "int32")]
    y = f.op("RESIZE_BILINEAR", operands, f.tensor((2, 6, 8, 5)), "ResizeBilinear")
    assert_same(f.finish(y), [x, np.int32([6, 8])])
    with pytest.raises(qopt.Error):
        run_qopt(f.finish(y), [x, np.int32([8, 6])])


def product(kind, dtype="int8", zero_point=0, scales=SCALES, bias=None, bits="int8", **options):
    f, step, peak = File(), *((0.1, 127) if dtype == "int8" else (1e-3, 30000))
    is_dense, is_depthwise = kind == "FULLY_CONNECTED", kind == "DEPTHWISE_CONV_2D"
    x = codes(*((256, 8) if is_dense else (1, 8, 8, 4)), dtype=dtype, peak=peak)
    shape = (4, 8) if is_dense else (1 if is_depthwise else 4, 3, 3, 4)
    grid = (scales, zero_point, options.pop("axis", 3 * is_depthwise))
    w = f.constant(codes(*shape, peak=127 if bits == "int8" else 1), bits, grid)
    operands = [f.input(x.shape, dtype, (step, 0)), w, None if bias is None else f.constant(bias)]
    table = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D"}.get(kind)
    if kind == "TRANSPOSE_CONV":
        table, operands = "TransposeConv", [f.constant([1, 8, 8, 4]), w, operands[0]]
    options |= {} if is_dense else ONE_STEP
    y = f.tensor((), dtype, (step * (1.3 if bits == "int8" else 0.01), 0))
    return f.finish(f.op(kind, operands, y, table or "FullyConnected", **options)), [x]


@pytest.mark.parametrize("kind", ["DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"])
def test_signed_weights_have_no_zero_point(kind):
    options = {"depthMultiplier": 1} if kind == "DEPTHWISE_CONV_2D" else {}
    data, inputs = product(kind, zero_point=5, bias=[1, 2, 3, 4], **options)
    assert_same(data, inputs)
    assert "the weights have a zero point" in str(load(data).attributes[FILE_FLAWS])


def test_a_dense_layer_with_one_scale_heeds_the_zero_point():
    assert_same(*product("FULLY_CONNECTED", zero_point=5, scales=0.004))


@pytest.mark.parametrize("kind", ["TRANSPOSE_CONV", "FULLY_CONNECTED"])
def test_the_type_of_a_missing_bias_is_that_of_the_sums(kind):
    assert_same(*product(kind, "int16", quantizedBiasType=INT32))
    assert_same(*product(kind, "int16"))


def test_a_bias_may_have_any_shape_and_weights_two_bits():
    assert_same(*product("FULLY_CONNECTED", bias=[[5], [-900], [70], [0]], bits="int2"))


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("CONV_2D", {"axis": 3}, "scales do not run along the output channels"),
        ("CONV_2D", {"dtype": "int16", "quantizedBiasType": 4}, "quantized_bias_type is int64"),
    ],
)
def test_a_product_that_contradicts_itself_is_refused(kind, options, words):
    with pytest.raises(qopt.Error, match=words):
        load(product(kind, bias=[1, 2, 3, 4], **options)[0])


IMAGE, ROWS = codes(2, 3, 4, 5), np.int32([1, 0, 1])
POOL = {"filterHeight": 2, "filterWidth": 2, **ONE_STEP}
LEGAL = {
    "an empty shape": ("RESHAPE", [np.float32([3]), []], "float32"),
    "int16 maxima": ("REDUCE_MAX", [codes(3, 4, dtype="int16", peak=30000), [1]], "int16"),
    "the sum of a scalar": ("SUM", [np.array(3, np.float32), [0]], "float32"),
    "the first true flag": ("ARG_MAX", [IMAGE > 50, [3]], "int32", "ArgMax", {"outputType": INT32}),
    "int32 sums": ("BATCH_MATMUL", [IMAGE, (codes(5, 3), "int8", (1, 4))], "int32", "BatchMatMul"),
    "a pool of plain bytes": ("AVERAGE_POOL_2D", [IMAGE], "int8", "Pool2D", POOL),
    "a resize of plain bytes": ("RESIZE_BILINEAR", [IMAGE, [6, 8]], "int8", "ResizeBilinear"),
    "signed bytes called uint8": (
        "EMBEDDING_LOOKUP", [ROWS, ([[1, 155], [255, 127]], "uint8", (0.1, 0))], "float32",
    ),
    "a float16 lookup": ("EMBEDDING_LOOKUP", [ROWS, (codes(2, 3), "int8", (0.1, 0))], "float16"),
    "unsigned nibbles": ("DEQUANTIZE", [([0, 7, 8, 15, 9, 1], "uint4", (0.5, 3))], "float32"),
    "batches before the axis": (
        "GATHER", [IMAGE, [[[3, 0]], [[1, 4]]]], "int8", "Gather", {"axis": 3, "batchDims": 1},
    ),
    "a range that drifts": ("RANGE", [(x, "float32") for x in (0.3, 50, 0.1)], "float32"),
    "a fill at run time": ("PADV2", [np.float32([1, 2]), [[1, 2]], np.float32([7])], "float32"),
    "an int64 shape": (
        "RESHAPE", [IMAGE, ([6, 20], "int64")], "int8", "Reshape", {"newShape": [20, 6]},
    ),
    "lengths for ends": (
        "STRIDED_SLICE", [ROWS, [1], [2], [1]], "int32", "StridedSlice", {"offset": True},
    ),
}  # fmt: skip


def build(kind, operands, result, table=None, options=None):
    return one_op(kind, operands, result, table, **options or {})


@pytest.mark.parametrize("name", LEGAL)
def test_a_rare_form_gives_what_litert_gives(name):
    assert_same(*build(*LEGAL[name]))


FLOATS = np.float32([1, 2, 3])
REFUSED = {
    "mixes floats and codes": ("ADD", [FLOATS, ([1, 2, 3], "int8", (0.1, 0))], "float32"),
    "operand 0 has no scale": ("RELU", [IMAGE], "int8"),
    "operand 1 is not supported": ("NEG", [FLOATS, FLOATS], "float32"),
    "option keep_dims is not supported": ("NEG", [FLOATS], "float32", "Reducer", {"keepDims": 1}),
    "option values_count is 3": ("PACK", [FLOATS] * 2, "float32", "Pack", {"valuesCount": 3}),
    "option output_type is 2": ("ARG_MAX", [FLOATS, [0]], "int64", "ArgMax", {"outputType": INT32}),
    "wider than what it mirrors": ("MIRROR_PAD", [FLOATS, [[3, 0]]], "float32", "MirrorPad"),
    "MirrorPadMode 2": ("MIRROR_PAD", [FLOATS, [[1, 0]]], "float32", "MirrorPad", {"mode": 2}),
    "rows of whole bytes": (
        "EMBEDDING_LOOKUP", [ROWS, (codes(2, 3, peak=7), "int4", (0.1, 0))], "float32",
    ),
    "must have a positive stride": (
        "STRIDED_SLICE", [ROWS, [1], [0], [-1]], "int32", "StridedSlice", {"shrinkAxisMask": 1},
    ),
    "must lie inside its operand": (
        "STRIDED_SLICE", [ROWS, [2], [2], [1]], "int32", "StridedSlice", {"offset": True},
    ),
}  # fmt: skip


@pytest.mark.parametrize("words", REFUSED)
def test_what_no_kernel_computes_is_refused(words):
    with pytest.raises(qopt.Error, match=words):
        load(build(*REFUSED[words])[0])


def test_a_custom_op_is_not_the_builtin_of_its_name():
    f = File()
    y = f.op("Mine", [f.input((2,))], f.tensor((2,), name="y"))
    f.model.operatorCodes[0].customCode = "NEG"
    with pytest.raises(qopt.Error, match="unsupported op custom NEG 'y'"):
        load(f.finish(y))


class NewerOptions:
    """The options of MUL in a later schema, with a second field."""

    def Pack(self, builder):
        builder.StartObject(2)
        builder.PrependInt8Slot(1, 1, 0)
        return builder.EndObject()


@pytest.mark.parametrize(
    ("table", "words"),
    [(schema.BuiltinOptions.MulOptions, "a field of MulOptions is"), (250, "options of MUL are")],
)
def test_options_of_a_later_schema_are_refused(table, words):
    f = File()
    y = f.op("MUL", [f.input((2,))] * 2, f.tensor((2,)))
    vars(f.graph.operators[0]).update(builtinOptionsType=table, builtinOptions=NewerOptions())
    with pytest.raises(qopt.Error, match=f"{words} unknown to the installed schema"):
        load(f.finish(y))
