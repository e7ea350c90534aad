"""A naive evaluator of ONNX graphs, written from the specification. It uses nothing of qopt."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

rationals = np.frompyfunc(Fraction, 1, 1)


class Undefined(Exception):
    """The specification gives these operands and attributes no clear result."""


class Unrounded(NamedTuple):
    """A quantized result before rounding."""

    steps: np.ndarray
    zero_point: np.ndarray

    def codes(self, slack=0):
        """Ties go to even. The steps are first moved by `slack`."""
        limits = np.iinfo(self.zero_point.dtype)
        whole = np.frompyfunc(round, 1, 1)(self.steps + slack) + self.zero_point.astype(object)
        return np.clip(np.asarray(whole, object), limits.min, limits.max).astype(limits.dtype)


def _axis(size, kernel, stride, dilation, before, after, auto_pad, ceil_mode):
    """For each output, the position that each tap reads; and the range that padding covers."""
    extent = (kernel - 1) * dilation + 1
    if auto_pad.startswith("SAME"):
        total = (math.ceil(size / stride) - 1) * stride + extent - size
        if total < 0:
            raise Undefined
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        after = total - before
    if size + before + after < extent:
        raise Undefined
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - extent) / stride) + 1
    starts = [i * stride - before for i in range(count)]
    starts = starts[:-1] if ceil_mode and starts[-1] >= size else starts
    return [range(s, s + extent, dilation) for s in starts], range(-before, size + after)


def _transposed_axis(size, kernel, stride, dilation, before, after, auto_pad, extra, wanted):
    full = stride * (size - 1) + extra + (kernel - 1) * dilation + 1
    if wanted or auto_pad.startswith("SAME"):
        total = full - (wanted or size * stride)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        after = total - before
    if min(before, after) < 0 or full - before - after < 1:
        raise Undefined
    offsets = [[o - k * dilation for k in range(kernel)] for o in range(before, full - after)]
    return [[-1 if at % stride else at // stride for at in taps] for taps in offsets], range(size)


def windows(sizes, kernel, transposed=False, auto_pad="NOTSET", **given):
    """Map each output position to its (tap, input position) pairs, and its size with padding."""
    rank, axes = len(sizes), []

    def setting(name, default, index):
        return given[name][index] if name in given else default

    for i in range(rank):
        common = (sizes[i], kernel[i], setting("strides", 1, i), setting("dilations", 1, i))
        common += (setting("pads", 0, i), setting("pads", 0, rank + i), auto_pad)
        if transposed:
            ending = setting("output_padding", 0, i), setting("output_shape", 0, i)
            reads, padded = _transposed_axis(*common, *ending)
        else:
            reads, padded = _axis(*common, given.get("ceil_mode", 0))
        inside = [[(k, at) for k, at in enumerate(taps) if 0 <= at < sizes[i]] for taps in reads]
        axes.append((inside, [sum(at in padded for at in taps) for taps in reads]))
    shape = tuple(len(inside) for inside, _ in axes)
    found = {}
    for place in np.ndindex(shape):
        pairs = itertools.product(*(axes[i][0][o] for i, o in enumerate(place)))
        found[place] = (
            [tuple(zip(*pair, strict=True)) for pair in pairs],
            math.prod(axes[i][1][o] for i, o in enumerate(place)),
        )
    return shape, found


def convolve(x, w, group=1, transposed=False, **attributes):
    shape, found = windows(x.shape[2:], w.shape[2:], transposed, **attributes)
    parts = []
    for image, weight in zip(np.split(x, group, 1), np.split(w, group), strict=True):
        weight = weight if transposed else weight.swapaxes(0, 1)
        y = np.zeros((len(x), weight.shape[1], *shape), x.dtype)
        for place, (pairs, _) in found.items():
            for tap, at in pairs:
                y[..., *place] += image[..., *at] @ weight[..., *tap]
        parts.append(y)
    return np.concatenate(parts, 1)


def pool(x, reduce, kernel_shape, **attributes):
    """`reduce` takes the elements of a window, stacked, and its size with padding."""
    shape, found = windows(x.shape[2:], kernel_shape, **attributes)
    y = np.zeros((*x.shape[:2], *shape), x.dtype)
    for place, (pairs, padded) in found.items():
        if not pairs:
            raise Undefined
        y[..., *place] = reduce(np.stack([x[..., *at] for _, at in pairs]), padded)
    return y


def along(parameter, axis, rank):
    if parameter is None or parameter.ndim > 1:
        return parameter
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if i == axis % rank else 1 for i in range(rank)])


def centred(codes, zero_point, axis=1):
    return codes.astype(np.int64) - (
        0 if zero_point is None else along(zero_point, axis, codes.ndim)
    )


class Reference:
    """Evaluates in float64. There is one method for each op."""

    def real(self, values):
        return np.asarray(values, np.float64)

    def load(self, array):
        return self.real(array) if array.dtype.kind == "f" else array

    def step(self, node, values):
        """Store the node's result in `values`, and return it as it was before any rounding."""
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        operands = [values[name] if name else None for name in node.input]
        result = getattr(self, node.op_type)(*operands, **attributes)
        values[node.output[0]] = result.codes() if isinstance(result, Unrounded) else result
        return result

    def run(self, model, inputs):
        """The outputs by name, with quantized ones left `Unrounded`."""
        given = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer} | inputs
        values = {name: self.load(array) for name, array in given.items()}
        results = {node.output[0]: self.step(node, values) for node in model.graph.node}
        return {output.name: results[output.name] for output in model.graph.output}

    def QuantizeLinear(self, x, scale, zero_point=None, axis=1):
        zero_point = np.zeros((), np.uint8) if zero_point is None else zero_point
        return Unrounded(x / along(scale, axis, x.ndim), along(zero_point, axis, x.ndim))

    def DequantizeLinear(self, x, scale, zero_point=None, axis=1):
        return self.real(centred(x, zero_point, axis)) * along(scale, axis, x.ndim)

    def Conv(self, x, w, bias=None, **attributes):
        y = convolve(x, w, **attributes)
        return y if bias is None else y + along(bias, 1, y.ndim)

    def ConvTranspose(self, *operands, **attributes):
        return self.Conv(*operands, transposed=True, **attributes)

    def MatMul(self, a, b):
        return np.asarray(a @ b)

    def Gemm(self, a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
        y = (a.T if transA else a) @ (b.T if transB else b) * self.real(alpha)
        return y if c is None else y + c * self.real(beta)

    def Add(self, a, b):
        return a + b

    def Mul(self, a, b):
        return a * b

    def Abs(self, x):
        return np.abs(x)

    def LeakyRelu(self, x, alpha):
        return np.where(x < 0, x * self.real(alpha), x)

    def Resize(self, x, roi, scales, mode):
        """With the default coordinates, `half_pixel`."""
        for axis, (size, scale) in enumerate(zip(x.shape, scales.astype(float), strict=True)):
            at = np.clip((np.arange(int(size * scale)) + 0.5) / scale - 0.5, 0, size - 1)
            at = np.ceil(at - 0.5) if mode == "nearest" else at
            low, high = (x.take(whole(at).astype(int), axis) for whole in (np.floor, np.ceil))
            x = low + (high - low) * along(self.real(at % 1), axis, x.ndim)
            if not x.size:
                raise Undefined
        return x

    def Gather(self, x, indices, axis):
        return np.asarray(x.take(indices, axis))

    def Expand(self, x, shape):
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))

    def Slice(self, x, starts, ends, axes, steps):
        return x.take(np.arange(x.shape[axes[0]])[starts[0] : ends[0] : steps[0]], axes[0])

    def Relu(self, x):
        return np.maximum(x, 0 * x)

    def Clip(self, x, low=None, high=None):
        x = x if low is None else np.maximum(x, low)
        return x if high is None else np.minimum(x, high)

    def MaxPool(self, x, **attributes):
        return pool(x, lambda window, _: window.max(0), **attributes)

    def AveragePool(self, x, count_include_pad=0, **attributes):
        def mean(window, padded):
            return window.sum(0) / self.real(padded if count_include_pad else len(window))

        return pool(x, mean, **attributes)

    def GlobalMaxPool(self, x):
        return self.MaxPool(x, kernel_shape=x.shape[2:])

    def GlobalAveragePool(self, x):
        return self.AveragePool(x, kernel_shape=x.shape[2:])

    def Concat(self, *parts, axis):
        return np.concatenate(parts, axis)

    def Pad(self, x, pads, fill=None, axes=None, mode="constant"):
        widths = np.zeros((x.ndim, 2), int)
        widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
        x = x[
            tuple(
                slice(max(-b, 0), n + min(a, 0)) for n, (b, a) in zip(x.shape, widths, strict=True)
            )
        ]
        if not x.size or (mode != "constant" and (widths.max(1) >= x.shape).any()):
            raise Undefined
        places = np.pad(np.arange(1, x.size + 1).reshape(x.shape), np.maximum(widths, 0), mode)
        return np.append(np.array(0 if fill is None else fill, x.dtype), x)[places]

    def Reshape(self, x, shape):
        return x.reshape([size or x.shape[i] for i, size in enumerate(shape)])

    def Flatten(self, x, axis=1):
        return x.reshape(math.prod(x.shape[:axis]), -1)

    def Transpose(self, x, perm=None):
        return x.transpose(perm)

    def ConvInteger(self, x, w, xz=None, wz=None, **attributes):
        return convolve(centred(x, xz), centred(w, wz, 0), **attributes).astype(np.int32)

    def MatMulInteger(self, a, b, az=None, bz=None):
        return self.MatMul(centred(a, az, -2), centred(b, bz, -1)).astype(np.int32)

    def QLinearConv(self, x, xs, xz, w, ws, wz, ys, yz, bias=None, **attributes):
        x, w = self.DequantizeLinear(x, xs, xz), self.DequantizeLinear(w, ws, wz, 0)
        bias = None if bias is None else self.real(bias) * xs * ws
        return self.QuantizeLinear(self.Conv(x, w, bias, **attributes), ys, yz)

    def QLinearMatMul(self, a, sa, az, b, sb, bz, ys, yz):
        a, b = self.DequantizeLinear(a, sa, az, -2), self.DequantizeLinear(b, sb, bz, -1)
        return self.QuantizeLinear(self.MatMul(a, b), ys, yz)

    def QGemm(self, a, sa, az, b, sb, bz, c=None, ys=None, yz=None, alpha=1.0, **flags):
        a = self.DequantizeLinear(a, sa, az)
        b = self.DequantizeLinear(b, sb, bz, 0 if flags.get("transB") else 1)
        y = self.Gemm(a, b, None if c is None else self.real(c) * sa * sb, alpha, alpha, **flags)
        return y if ys is None else self.QuantizeLinear(y, ys, yz)

    def QLinearAdd(self, a, sa, az, b, sb, bz, ys, yz):
        y = self.DequantizeLinear(a, sa, az) + self.DequantizeLinear(b, sb, bz)
        return self.QuantizeLinear(y, ys, yz)

    def QLinearMul(self, a, sa, az, b, sb, bz, ys, yz):
        y = self.DequantizeLinear(a, sa, az) * self.DequantizeLinear(b, sb, bz)
        return self.QuantizeLinear(y, ys, yz)

    def QLinearConcat(self, ys, yz, *parts, axis):
        reals = [self.DequantizeLinear(*parts[i : i + 3]) for i in range(0, len(parts), 3)]
        return self.QuantizeLinear(self.Concat(*reals, axis=axis), ys, yz)

    def QLinearAveragePool(self, x, xs, xz, ys, yz, **attributes):
        y = self.AveragePool(self.DequantizeLinear(x, xs, xz), **attributes)
        return self.QuantizeLinear(y, ys, yz)

    def QLinearGlobalAveragePool(self, x, xs, xz, ys, yz, channels_last=0):
        axis = -1 if channels_last else 1
        y = self.GlobalAveragePool(np.moveaxis(self.DequantizeLinear(x, xs, xz), axis, 1))
        return self.QuantizeLinear(np.moveaxis(y, 1, axis), ys, yz)


class Exact(Reference):
    """Evaluates in rationals."""

    def real(self, values):
        return np.asarray(rationals(np.asarray(values).astype(object)), object)


class Magnitudes(Reference):
    """Evaluates without cancellation. Float errors are proportional to these values."""

    def real(self, values):
        return np.abs(super().real(values))

    def Clip(self, x, *bounds):
        return x + sum(bound for bound in bounds if bound is not None)
