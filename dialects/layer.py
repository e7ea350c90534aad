"""Reads a quantized layer in any of its forms: QDQ, QOperator or fused.

The passes, the kernels and the conformance reference do not use this, since it checks them.
"""

from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from ..errors import Unsupported
from ..numerics.arrays import Array, along
from . import qint
from .base import Op
from .grids import Grid, Known
from .interfaces import UNBOUNDED, Bias, Clamps, Dequantizes, Factor, HasGrids, Product, Quantizes
from .onnx.constant import ConstantOp, constant_value
from .onnx.elementwise import AddOp
from .onnx.microsoft import DynamicQuantizeMatMulOp
from .onnx.moves import data_of, is_move
from .shared import Convolution
from .tensors import FLOATS, dtype_of, rank_of, shape_of
from .tflite import LstmProductOp


class NoLayer(Unsupported):
    """Says why some ops are no quantized layer."""


@dataclass(frozen=True)
class QuantizedLayer:
    """`quantize(clamp(main(operands) + bias))`, where `main` reads the operands' real values."""

    main: Op
    operands: tuple[Factor, ...]
    """With the codes and grid that each is dequantized from. Floats have no grid."""
    bias: Bias | None
    clamp: tuple[float, float]
    result: Grid | None
    """`None` if the result is float, or an accumulator."""

    def real_bias(self, known: Known = constant_value) -> Array | None:
        """What is added, in float64 and broadcasting against the result, if it is known."""
        if (bias := self.bias) is None:
            return np.zeros(())
        if (values := known(bias.value)) is None:
            return None
        if bias.grid:
            if (quant := bias.grid.quantization(known, values.shape)) is None:
                return None
            values = quant.dequantize(values, np.float64)
        values = bias.lay_out(values.astype(np.float64))
        if bias.counts_steps:
            if (step := self.accumulator_step(known)) is None:
                return None
            values = values * step
        return values * bias.gain

    def accumulator_step(self, known: Known = constant_value) -> Array | None:
        """A product's two scales, multiplied in float64, to broadcast against the result.

        `None` unless the first factor has one scale, and the second at most one for each channel.
        """
        if not isinstance(self.main, Product):
            return None
        scales: list[Array] = []
        for factor in self.operands:
            if not factor.grid or (quant := factor.grid.quantization(known)) is None:
                return None
            scale = quant.real_scale
            channels = None if factor.is_first else factor.channels
            axes = range(len(factor.shape) - scale.ndim, len(factor.shape))
            if any(n > 1 and axis != channels for axis, n in zip(axes, scale.shape, strict=True)):
                return None
            scales.append(scale.ravel())
        step = scales[0] * scales[1]
        if isinstance(self.main, Convolution) and self.main.window.transposed and step.size > 1:
            step = np.tile(step, self.main.group)
        return along(step, self.main.channel_axis(), rank_of(self.main.result))


def match_layer(output: SSAValue, known: Known = constant_value) -> QuantizedLayer:
    """The layer that ends in `output`. Raises `NoLayer`. A Clip's bounds must be `known`."""
    op, result, clamp, bias = _owner(output), None, UNBOUNDED, None
    if isinstance(op, Quantizes):
        op, result = _owner(op.x), op.grid
    if isinstance(op, Clamps) and _is_float(op.x):
        if (clamp := op.bounds(known)) is None:
            raise NoLayer("its clamp's bounds are known only at run time")
        op = _owner(op.x)
    if added := added_bias(op):
        op, bias = added
    if isinstance(op, HasGrids):
        if op.clamp() != UNBOUNDED and (clamp != UNBOUNDED or bias):
            raise NoLayer("it goes on after a clamp")
        clamp, result = op.clamp() if clamp == UNBOUNDED else clamp, result or op.result_grid()
    if isinstance(op, DynamicQuantizeMatMulOp):
        raise NoLayer("it finds its input's grid itself")
    if isinstance(op, LstmProductOp) and op.addend:
        raise NoLayer("it adds another product")
    operands = tuple(map(dequantized_factor, operands_of(op)))
    if not any(operand.grid for operand in operands):
        raise NoLayer("none of its operands is quantized")
    bias = bias or (op.bias_term() if isinstance(op, Product) else None)
    if bias and (grid := dequantized_grid(bias.value)):
        bias = bias._replace(value=grid.tensor, grid=grid)
    return QuantizedLayer(op, operands, bias, clamp, result)


def operands_of(op: Op) -> tuple[Factor, ...]:
    """What the op computes with, apart from a bias and parameters."""
    if isinstance(op, Product):
        return op.factors()
    if isinstance(op, HasGrids) and not isinstance(op, Quantizes):
        grids = op.grids().items()
        return tuple(Factor(name, g.tensor, g, g.shape) for name, g in grids if g.codes)
    named = op.named_operands().items()
    is_data = data_of(op).__contains__ if is_move(op) or isinstance(op, Clamps) else _is_float
    return tuple(Factor(name, x, None, shape_of(x)) for name, x in named if x and is_data(x))


def dequantized_grid(value: SSAValue) -> Grid | None:
    """The grid of the codes whose real values these are. A scale may have one too."""
    op = value.owner
    return op.grid if isinstance(op, Dequantizes) and not _is_lowered(op) else None


def dequantized_factor(factor: Factor) -> Factor:
    grid = None if factor.grid else dequantized_grid(factor.value)
    return factor._replace(value=grid.tensor, grid=grid) if grid else factor


def added_bias(op: Op) -> tuple[Product, Bias] | None:
    """For an Add of a constant to a float product that has no bias of its own."""
    if not isinstance(op, AddOp) or not _is_float(op.result):
        return None
    for name, addend, product in (("b", op.b, op.a.owner), ("a", op.a, op.b.owner)):
        grid = dequantized_grid(addend)
        is_constant = isinstance((grid.tensor if grid else addend).owner, ConstantOp)
        if is_constant and isinstance(product, Product) and not product.bias_term():
            return product, Bias(name, addend)
    return None


def _owner(value: SSAValue) -> Op:
    if not isinstance(op := value.owner, Op):
        raise NoLayer("it reads an input directly")
    if _is_lowered(op):
        raise NoLayer("it is lowered already")
    return op


def _is_lowered(op: Op) -> bool:
    """Such ops carry roundings, widths and addends of their own."""
    return op.dialect_name() == qint.Qint.name


def _is_float(value: SSAValue) -> bool:
    return FLOATS.accepts(dtype_of(value))
