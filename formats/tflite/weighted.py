"""Convolutions and matrix products."""

import numpy as np
from xdsl.ir import SSAValue

from ...errors import Error
from . import dynamic_range
from .dynamic_range import is_dynamic_range
from .file import Grid
from .layer import NCHW, Layer, Order, int64s, reads
from .moves import give_shaped, reshaped
from .windows import geometry, is_same

_LAST_FIRST: Order = (3, 0, 1, 2)
_BIAS_TOLERANCE = 0.02
"""LiteRT refuses a per-tensor bias whose scale is off by this share of the result's scale."""


def bias(layer: Layer, index: int, x: int = 0, w: int = 1) -> SSAValue | None:
    """The kernels add an integer bias to the sums as it is, whatever scale the file gives it."""
    if not layer.has(index):
        return None
    tensor, first, second = layer.input(index), layer.input(x).grid, layer.input(w).grid
    if tensor.dtype.kind == "f":
        return layer.real(index)
    if not first or not second or first.scale.ndim:
        raise Error("an integer bias needs quantized weights, and an input with one scale")
    with np.errstate(all="ignore"):
        scale = np.asarray(first.scale * second.scale)
        stored = tensor.grid.scale if tensor.grid else scale
        if stored.size in (1, scale.size) and not np.allclose(stored, scale, _BIAS_TOLERANCE, 0):
            tensor.flaws.append(
                "the bias's scale is not the input's times the weights', and is read as that"
            )
    layer.shape(index, 1)
    return layer.real(index, grid=Grid(scale, np.zeros(scale.shape, tensor.dtype)))


@reads("CONV_2D", "DEPTHWISE_CONV_2D")
def _conv(layer: Layer) -> None:
    is_depthwise = layer.kind == "DEPTHWISE_CONV_2D"
    options = layer.options("DepthwiseConv2D" if is_depthwise else "Conv2D")
    _, *image, channels = layer.shape(0, 4)
    _, *kernel, depth = layer.sizes(1, 4)
    if not channels or not depth:
        raise Error("the number of channels must be fixed and positive")
    window = geometry(options, image, kernel, [options.dilationHFactor, options.dilationWFactor])
    window["group"] = channels if is_depthwise else max(channels // depth, 1)
    order = _LAST_FIRST if is_depthwise else NCHW
    if is_dynamic_range(layer):
        y = dynamic_range.conv(layer, order, **window)
    else:
        y = layer.emit("Conv", layer.real(0, NCHW), layer.real(1, order), bias(layer, 2), **window)
    layer.give_real(y, NCHW, options.fusedActivationFunction)


@reads("TRANSPOSE_CONV")
def _transposed_conv(layer: Layer) -> None:
    options = layer.options("TransposeConv")
    is_fixed = layer.known(0) is not None
    shape = layer.integers(0, 4) if is_fixed else layer.output.shape
    if len(shape) != 4:
        raise Error("its result must have rank 4")
    kernel, image = layer.sizes(1, 4)[1:3], layer.sizes(2, 4)[1:3]
    # The padding is that of the convolution which goes the other way.
    window = geometry(options, shape[1:3], kernel)
    before = window["pads"][:2] if is_same(options) else [0, 0]
    axes = zip(image, window["strides"], kernel, before, shape[1:3], strict=True)
    after = [(size - 1) * stride + k - start - wanted for size, stride, k, start, wanted in axes]
    window["pads"] = [*before, *(max(x, 0) for x in after)]
    window["output_padding"] = [max(-x, 0) for x in after]
    x, w = layer.real(2, NCHW), layer.real(1, _LAST_FIRST)
    y = layer.emit("ConvTranspose", x, w, bias(layer, 3, x=2), **window)
    y = layer.quantized(layer.activated(y, options.fusedActivationFunction), NCHW)
    if is_fixed:
        return layer.give(y, NCHW)
    wanted = layer.emit("Gather", layer.cast(layer.codes(0), np.int64), int64s(NCHW))
    give_shaped(layer, y, wanted, NCHW)


@reads("FULLY_CONNECTED")
def _fully_connected(layer: Layer) -> None:
    options, shape = layer.options("FullyConnected"), layer.shape(0)
    if options.weightsFormat:
        raise Error("shuffled weights are not supported")
    units, depth = layer.sizes(1, 2)
    rows = None if shape[1:] == (depth,) else reshaped(layer, 0, [-1, depth])
    x = layer.real(0, codes=rows)
    if is_dynamic_range(layer):
        y = dynamic_range.matmul(layer, x, (1, 0), options.asymmetricQuantizeInputs)
    else:
        y = layer.emit("Gemm", x, layer.real(1), bias(layer, 2), transB=1)
    y = layer.quantized(layer.activated(y, options.fusedActivationFunction))
    if options.keepNumDims and len(shape) != 2:
        y = layer.emit("Reshape", y, int64s([*(size or -1 for size in shape[:-1]), units]))
    layer.give(y)


@reads("BATCH_MATMUL")
def _batch_matmul(layer: Layer) -> None:
    options = layer.options("BatchMatMul")

    def order(index: int, is_adjoint: bool) -> Order:
        if (rank := len(layer.shape(index))) < 2:
            raise Error(f"operand {index} has rank {rank}")
        return (*range(rank - 2), rank - 1, rank - 2) if is_adjoint else ()

    x, second = layer.real(0, order(0, options.adjX)), order(1, options.adjY)
    if is_dynamic_range(layer):
        return layer.give(dynamic_range.matmul(layer, x, second, options.asymmetricQuantizeInputs))
    w, is_matrix = layer.real(1, second), len(layer.shape(1)) == 2
    # A stack of one tells it from a fully connected layer, which LiteRT rounds otherwise.
    y = layer.emit("MatMul", x, layer.emit("Unsqueeze", w, int64s([0])) if is_matrix else w)
    if is_matrix and len(layer.shape(0)) == 2:
        y = layer.emit("Squeeze", y, int64s([0]))
    layer.give_real(y)
