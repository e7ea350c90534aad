"""What any integer kernel may do beside rounding, as far as the source's ops show it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.onnx import layers, microsoft
from ...dialects.onnx.elementwise import AddOp
from ...dialects.onnx.moves import data_of, is_move
from ...dialects.traits import Clamps, Pools
from ...interpreter.kernels import fused
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, along, bit_width
from ...numerics.quantization import Quantization
from ...numerics.windows import output_major
from ..layers.split import Slice, Values
from .allowances import Grids
from .arithmetic import FLOAT32, largest
from .quantized_rules import Dequantize, Quantize
from .rules import arrays_of


class Bias(NamedTuple):
    operand: int
    """Its position among the op's."""
    value: Array
    error: Array


Biases: TypeAlias = Mapping[Op, Bias]

_ON_RAW_CODES = (microsoft.QLinearAddOp, torch.AddOp, torch.RequantizeOp)


def _grid_of(op: Dequantize, written: Values) -> Quantization:
    return op.quantization(*(value and written[value] for value in op.inputs))


def raw_code_slack(ops: Sequence[Op], written: Values, grids: Grids) -> dict[Op, float]:
    """In steps. Raw codes may be scaled in float32, before their zero points cancel."""
    scales: dict[SSAValue, float] = {}
    slack: dict[Op, float] = {}
    for op in ops:
        read = [scales.get(value, 0.0) for value in op.operands]
        scale = 0.0
        if isinstance(op, Dequantize):
            scale = largest(_grid_of(op, written).scale)
        elif type(op) in fused.FORMULAS:
            if isinstance(op, _ON_RAW_CODES) or op.has_trait(Pools):
                scale = _summed_scales(op, written)
        elif isinstance(op, AddOp) and all(read):
            scale = sum(read)
        elif is_move(op) or isinstance(op, Quantize) or op.has_trait(Clamps) or op.has_trait(Pools):
            scale = max(read)
        if op.result not in grids:
            scales.update(dict.fromkeys(op.results, scale))
        elif (quant := grids[op.result]).dtype.itemsize <= 2:
            gain = scale * largest(1 / quant.real_scale)
            slack[op] = (2 + 8 * gain) * FLOAT32 * 2.0 ** bit_width(quant.dtype)
    return slack


def _summed_scales(op: Op, written: Values) -> float:
    scales: list[float] = []

    def read(codes: Array, quant: Quantization | None) -> Array:
        scales.append(largest(quant.scale) if quant else 0)
        return fused.read(codes, quant)

    fused.FORMULAS[type(op)](op, read, *(value and written[value] for value in op.inputs))
    return sum(scales)


def rounded_biases(piece: Slice, written: Values, grids: Grids) -> dict[Op, Bias]:
    """Each float bias on its accumulator's grid, where that moves no result more than a step."""
    found: dict[Op, Bias] = {}
    varying, ops = set(piece.inputs), set(piece.ops)
    for op in piece.ops:
        if not varying.isdisjoint(op.operands):
            varying.update(op.results)
        if (site := _bias_site(op, written, varying)) is None:
            continue
        (index, unit), step = site, _next_step(op, ops, grids)
        value = op.inputs[index]
        if (
            value is None or scales_of(value, written) is not None
        ):  # A quantized bias has no excuse.
            continue
        bias = written[value].astype(np.float64)
        weight = abs(op.beta) if isinstance(op, layers.GemmOp) else 1
        steps = bias * weight / unit
        shift = (np.rint(steps) - steps) * unit
        shift = np.where((np.abs(shift) <= step) & (weight > 0), shift / (weight or 1), 0)
        is_tied = np.abs(steps % 1 - 0.5) <= 4 * FLOAT32 * np.abs(steps)
        if shift.any():
            error = np.where(is_tied, np.abs(shift), 0)
            found[op] = Bias(index, bias + np.where(is_tied, 0, shift), error)
    return found


def _bias_site(op: Op, written: Values, varying: set[SSAValue]) -> tuple[int, Array] | None:
    """Which operand is a bias, and its accumulator's step."""
    if isinstance(op, torch.Weighted):
        unit = largest(op.x_quant.scale) * np.abs(op.w_quant.real_scale)
        if isinstance(op, torch.MatMulOp):
            unit = unit * abs(op.alpha)
        elif unit.size not in (1, written[op.result].shape[1]):
            return None
        else:
            unit = along(unit.ravel(), 0, written[op.result].ndim - 1)
        return None if op.bias_quant else (2, unit)
    if isinstance(op, layers.FloatConvolution | layers.GemmOp):
        unit = _accumulator_step(op, written)
        return None if unit is None else (2, unit)
    for index in (0, 1) if isinstance(op, AddOp) else ():
        product = op.operands[1 - index].owner
        if op.operands[index] not in varying and isinstance(product, Op):
            unit = _accumulator_step(product, written)
            if unit is not None and isinstance(product, layers.FloatConvolution):
                unit = along(unit, 1, written[product.result].ndim)
            if unit is not None:
                return index, unit
    return None


def _accumulator_step(op: Op, written: Values) -> Array | None:
    """For each output channel of a float product of dequantized operands."""
    if not isinstance(op, layers.FloatConvolution | layers.GemmOp | layers.MatMulOp):
        return None
    x, w = (scales_of(value, written) for value in op.operands[:2])
    if x is None or w is None or not w.size:
        return None
    if isinstance(op, layers.FloatConvolution):
        w = output_major(w, op.group, isinstance(op, layers.ConvTransposeOp))
    elif w.ndim == 1:
        return largest(x) * w.max()
    elif not (isinstance(op, layers.GemmOp) and op.transB):
        w = np.moveaxis(w, -1, 0)
    alpha = abs(op.alpha) if isinstance(op, layers.GemmOp) else 1
    return alpha * largest(x) * w.max(tuple(range(1, w.ndim)))


def scales_of(value: SSAValue, written: Values) -> Array | None:
    """Each element's scale, if the value is dequantized inside the slice."""
    op = value.owner
    if not isinstance(op, Op) or not all(v in written for v in (value, *op.operands)):
        return None
    if isinstance(op, Dequantize):
        return np.broadcast_to(np.abs(_grid_of(op, written).real_scale), written[value].shape)
    if not (op.has_trait(Clamps) or (is_move(op) and len(data_of(op)) == len(op.results) == 1)):
        return None
    scales = scales_of(op.operands[0], written)
    if scales is None or op.has_trait(Clamps):
        return scales
    return arrays_of(prepare(op)(scales, *(v and written[v] for v in op.inputs[1:])))[0]


def _next_step(op: Op, ops: set[Op], grids: Grids) -> float:
    """The finest step of the codes that the op's result is rounded to, or 0 if there are none."""
    while op.result not in grids:
        users = [use.operation for use in op.result.uses if use.operation in ops]
        if len(users) != 1 or not isinstance(user := users[0], Op):
            return 0
        if not (isinstance(user, Quantize) or is_move(user) or user.has_trait(Clamps)):
            return 0
        op = user
    return 1 / largest(1 / grids[op.result].real_scale)
