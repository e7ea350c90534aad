"""Small ops on constants, and the value that their interfaces say they have.

Scales are powers of two, so every way of computing a value gives the same bits.
"""

import numpy as np

from qopt.dialects.interfaces import Product
from qopt.dialects.onnx.constant import ConstantOp
from qopt.dialects.onnx.weight_only import PackedGrid, PackedProduct
from qopt.dialects.shared import Convolution
from qopt.dialects.tensors import tensor_type
from qopt.interpreter import sliding
from qopt.interpreter.kernels.weight_only import real_weight
from qopt.interpreter.registry import prepare
from qopt.numerics.quantization import Quantization


class Draws:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, value):
        return self.pick(value, value, None)

    def codes(self, shape, dtype=np.int8):
        return np.asarray(self.random.integers(0, 16, shape) - 8 * (dtype != np.uint8), dtype)

    def floats(self, shape):
        return np.asarray(self.codes(shape) / 4, np.float32)

    def scales(self, *shapes):
        return np.asarray(2.0 ** self.random.integers(-3, 0, self.pick(*shapes or [()])), "f4")

    def zeros(self, *shapes, dtype=np.int8):
        return self.codes(self.pick(*shapes or [()]), dtype)

    def parameters(self, *shapes):
        return self.scales(*shapes), self.zeros(*shapes)

    def quant(self, *shapes):
        return Quantization(*self.parameters(*shapes))


def build(kind, operands, result=None, **settings):
    """Arrays become constants. `result` is a shape and a type, where they cannot be inferred."""
    values = [
        ConstantOp.of([], value=x).result if isinstance(x, np.ndarray) else x for x in operands
    ]
    op = kind.of(values, *([tensor_type(*result)] if result else []), **settings)
    op.verify_()
    return op


def computed(value):
    """By the NumPy kernels."""
    op = value.owner
    if isinstance(op, ConstantOp):
        return op.value
    return np.asarray(prepare(op)(*(x and computed(x) for x in op.inputs)))


def real_factor(factor):
    values = computed(factor.value)
    if isinstance(factor.grid, PackedGrid):
        values = factor.grid.unpacked(values)[:, : factor.shape[1]]
    assert values.shape == factor.shape
    if not factor.grid:
        return values.astype(float)
    return factor.grid.quantization(computed).dequantize(values, float)


def product_sums(op: Product, first, second):
    """With the gain. It takes its axes from the factors."""
    if isinstance(op, PackedProduct) and not second.grid:
        w = real_weight(op, float, *map(computed, op.parameters))
        w = w.T if second.is_transposed else w
        assert w.shape == second.shape
    else:
        w = real_factor(second)
    x = real_factor(first)
    if isinstance(op, Convolution):
        sums = sliding.convolve(x, w, op.group, op.window)
        groups = op.group if op.window.transposed else 1
        assert sums.shape[op.channel_axis()] == w.shape[second.channels] * groups
        assert (first.channels, first.summed) == (0, tuple(range(1, x.ndim)))
        assert sorted((second.channels, *second.summed)) == list(range(w.ndim))
        return sums
    for factor, array in ((first, x), (second, w)):
        assert {*factor.summed, factor.channels} == (
            {0, None} if array.ndim == 1 else {array.ndim - 2, array.ndim - 1}
        )
    assert first.is_transposed == (first.summed != (x.ndim - 1,))
    assert second.is_transposed == (second.summed != (max(w.ndim - 2, 0),))
    x, w = np.moveaxis(x, first.summed[0], -1), np.moveaxis(w, second.summed[0], -min(w.ndim, 2))
    return op.gain() * (x @ w)


def finished(real, clamp, grid):
    real = np.clip(real, *clamp)
    return grid.quantization(computed).quantize(np.asarray(real)) if grid else real
