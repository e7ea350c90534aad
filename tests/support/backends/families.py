"""Random single ops of each family that LiteRT has an integer kernel for."""

import numpy as np

from .single_ops import Codes, Single

SHAPE = (2, 6, 9, 16)


def codes(rng, dtype, shape=SHAPE, span=None, **more):
    """Random codes on a random grid, whose whole range is about `span` wide."""
    info = np.iinfo(dtype)
    scale = np.float32((span or 12) * rng.uniform(0.5, 2) / (info.max - info.min))
    zero = 0 if info.bits > 8 else int(rng.integers(info.min + 60, info.max - 60))
    return Codes(rng.integers(info.min, info.max + 1, shape).astype(dtype), scale, zero, **more)


def _plain(values):
    return Codes(np.array(values, np.int32), None, constant=True)


def _unit(x, signed=False):
    """The one grid that LiteRT allows for values in 0..1, or in -1..1."""
    info = np.iinfo(x.values.dtype)
    if info.bits == 16:
        return Codes(x.values, 2.0**-15)
    return (
        Codes(x.values, 2.0**-7, info.min + 128) if signed else Codes(x.values, 2.0**-8, info.min)
    )


def softmax(rng, dtype):
    x = codes(rng, dtype, (300, int(rng.choice([2, 10, 100]))), 2 ** rng.uniform(0, 7))
    beta = float(rng.choice([1, 0.75]))
    nodes = [("Mul", [0, np.float32(beta)], {})] * (beta != 1)
    nodes.append(("Softmax", [None if nodes else 0], {}))
    return Single("SOFTMAX", ("Softmax", {"beta": beta}), [x], _unit(x), nodes)


def logistic(rng, dtype):
    x = codes(rng, dtype, span=2 ** rng.uniform(1, 6))
    return Single("LOGISTIC", (), [x], _unit(x), [("Sigmoid", [0], {})])


def tanh(rng, dtype):
    x = codes(rng, dtype, span=2 ** rng.uniform(1, 6))
    return Single("TANH", (), [x], _unit(x, signed=True), [("Tanh", [0], {})])


def hard_swish(rng, dtype):
    span = 2 ** rng.uniform(0, 7)
    x, y = codes(rng, dtype, span=span), codes(rng, dtype, span=span)
    return Single("HARD_SWISH", (), [x], y, [("HardSwish", [0], {})])


def leaky_relu(rng, dtype):
    alpha = {"alpha": rng.uniform(0.01, 0.5)}
    x, y = codes(rng, dtype), codes(rng, dtype)
    return Single("LEAKY_RELU", ("LeakyRelu", alpha), [x], y, [("LeakyRelu", [0], alpha)])


def prelu(rng, dtype):
    operands = [codes(rng, dtype), codes(rng, dtype, (1, 1, 16), 1, constant=True)]
    return Single("PRELU", (), operands, codes(rng, dtype), [("PRelu", [0, 1], {})])


def relu6(rng, dtype):
    nodes = [("Clip", [0, np.float32(0), np.float32(6)], {})]
    return Single("RELU6", (), [codes(rng, dtype)], codes(rng, dtype), nodes)


def requantize(rng, dtype):
    others = (np.int8, np.int16) if dtype == np.int16 else (np.int8, np.uint8, np.int16)
    return Single("QUANTIZE", (), [codes(rng, dtype)], codes(rng, rng.choice(others)), [])


def _reduction(rng, dtype, name, kind, span):
    x, keep = codes(rng, dtype, (4, 7, 5, 64)), bool(rng.integers(2))
    axes = [[1, 2], [3], [1]][rng.integers(3)]
    y = codes(rng, dtype, x.values.sum(tuple(axes), keepdims=keep).shape, span)
    y = x._replace(values=y.values) if rng.integers(3) == 0 else y
    nodes = [(kind, [0, np.array(axes)], {"keepdims": keep})]
    return Single(name, ("Reducer", {"keepDims": keep}), [x, _plain(axes)], y, nodes)


def mean(rng, dtype):
    return _reduction(rng, dtype, "MEAN", "ReduceMean", 6)


def total(rng, dtype):
    return _reduction(rng, dtype, "SUM", "ReduceSum", 60)


def _binary(rng, dtype, kind, span):
    shape, relu = [SHAPE, (16,), (1,)][rng.integers(3)], int(rng.integers(2))
    operands = [codes(rng, dtype), codes(rng, dtype, shape, constant=shape != SHAPE)]
    nodes = [(kind, [0, 1], {})] + [("Relu", [None], {})] * relu
    options = kind, {"fusedActivationFunction": relu}
    return Single(kind.upper(), options, operands, codes(rng, dtype, span=span), nodes)


def add(rng, dtype):
    return _binary(rng, dtype, "Add", 20)


def sub(rng, dtype):
    return _binary(rng, dtype, "Sub", 20)


def mul(rng, dtype):
    return _binary(rng, dtype, "Mul", 50)


def concat(rng, dtype):
    operands, y = [codes(rng, dtype), codes(rng, dtype)], codes(rng, dtype, (2, 6, 9, 32))
    operands[0] = operands[0]._replace(scale=y.scale / 2)
    options = "Concatenation", {"axis": 3}
    return Single("CONCATENATION", options, operands, y, [("Concat", [0, 1], {"axis": 3})])


def bilinear(rng, dtype):
    x, mode = codes(rng, dtype), rng.choice(["asymmetric", "align_corners", "half_pixel"])
    size = [[12, 18], [21, 33], rng.integers(2, 30, 2).tolist()][rng.integers(3)]
    shape = (2, *size, 16)
    fields = {"alignCorners": mode == "align_corners", "halfPixelCenters": mode == "half_pixel"}
    attributes = {"mode": "linear", "coordinate_transformation_mode": str(mode)}
    nodes = [("Resize", [0, "", "", np.array(shape)], attributes)]
    y = x._replace(values=np.zeros(shape, dtype))
    return Single("RESIZE_BILINEAR", ("ResizeBilinear", fields), [x, _plain(size)], y, nodes)


def _layer(rng, dtype, shape, axis, y_shape):
    """The input, the weights with their output channels along `axis`, the bias and the result."""
    x, count = codes(rng, dtype), shape[axis]
    w = codes(rng, np.uint8 if dtype == np.uint8 else np.int8, shape, 1, constant=True)
    if dtype != np.uint8:
        w = w._replace(
            scale=w.scale * rng.uniform(0.5, 1, count).astype("f"), zero_point=0, axis=axis
        )
    values = rng.integers(-3000, 3000, count).astype(np.int64 if dtype == np.int16 else np.int32)
    return [x, w, Codes(values, x.scale * w.scale, 0, True)], codes(rng, dtype, y_shape, 40)


def conv(rng, dtype):
    operands, y = _layer(rng, dtype, (8, 3, 3, 16), 0, (2, 6, 9, 8))
    # 6 lies halfway between two codes.
    fields = {"strideH": 1, "strideW": 1, "fusedActivationFunction": 3}
    y = y._replace(scale=np.float32(6 / (20.5 if rng.integers(2) else 40.5)))
    return Single("CONV_2D", ("Conv2D", fields), operands, y, None)


def depthwise(rng, dtype):
    operands, y = _layer(rng, dtype, (1, 3, 3, 16), 3, SHAPE)
    options = "DepthwiseConv2D", {"strideH": 1, "strideW": 1, "depthMultiplier": 1}
    return Single("DEPTHWISE_CONV_2D", options, operands, y, None)


def transposed_conv(rng, dtype):
    (x, w, bias), y = _layer(rng, dtype, (8, 3, 3, 16), 0, (2, 12, 18, 8))
    options = "TransposeConv", {"strideH": 2, "strideW": 2}
    return Single("TRANSPOSE_CONV", options, [_plain(y.values.shape), w, x, bias], y, None)


def fully_connected(rng, dtype):
    operands, y = _layer(rng, dtype, (64, 16), 0, (108, 64))
    return Single("FULLY_CONNECTED", ("FullyConnected", {}), operands, y, None)


def batch_matmul(rng, dtype):
    operands = [codes(rng, dtype), codes(rng, dtype, (2, 6, 16, 20), 1)]
    y = codes(rng, dtype, (2, 6, 9, 20), 40)
    return Single("BATCH_MATMUL", ("BatchMatMul", {}), operands, y, [("MatMul", [0, 1], {})])


def plain_matmul(rng, dtype):
    operands = [codes(rng, dtype, (300, 16)), codes(rng, dtype, (16, 20), 1, constant=True)]
    y = codes(rng, dtype, (300, 20), 40)
    return Single("BATCH_MATMUL", ("BatchMatMul", {}), operands, y, None)


def average_pool(rng, dtype):
    x, fields = codes(rng, dtype), {"strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 3}
    return Single("AVERAGE_POOL_2D", ("Pool2D", fields), [x], x, None)


def nearest(rng, dtype):
    x, size, mode = codes(rng, dtype), rng.integers(2, 40, 2).tolist(), rng.integers(3)
    options = "ResizeNearestNeighbor", {"alignCorners": mode == 1, "halfPixelCenters": mode == 2}
    y = x._replace(values=np.zeros((2, *size, 16), dtype))
    return Single("RESIZE_NEAREST_NEIGHBOR", options, [x, _plain(size)], y, None)


FAMILIES = [softmax, logistic, tanh, hard_swish, leaky_relu, prelu, relu6, requantize]
FAMILIES += [mean, total, add, sub, mul, concat, bilinear]


FAMILIES += [conv, depthwise, transposed_conv, fully_connected, batch_matmul, average_pool, nearest]


FAMILIES += [plain_matmul]
