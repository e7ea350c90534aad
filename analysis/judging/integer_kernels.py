"""What any integer kernel may do beside rounding, as far as the source's ops show it."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import torch
from ...dialects.base import Op
from ...dialects.interfaces import Bias, Clamps, HasGrids, Pools, Product
from ...dialects.onnx import layers, microsoft
from ...dialects.onnx.elementwise import AddOp
from ...dialects.onnx.moves import data_of, is_move
from ...interpreter.registry import prepare
from ...numerics.arrays import Array, along, bit_width
from ...numerics.windows import output_major
from ..layers.split import Slice, Values
from .allowances import Grids
from .arithmetic import FLOAT32, largest
from .quantized_rules import Dequantize, Quantize
from .rules import Operand, arrays_of


class RoundedBias(NamedTuple):
    name: str
    """Of the operand that it replaces."""
    operand: Operand


Biases: TypeAlias = Mapping[Op, RoundedBias]

_FLOAT_PRODUCTS = (layers.FloatConvolution, layers.GemmOp, layers.MatMulOp)
_OnRawCodes: TypeAlias = (
    microsoft.QLinearAddOp
    | microsoft.QLinearPool
    | torch.AddOp
    | torch.AveragePoolOp
    | torch.RequantizeOp
)


def raw_code_slack(ops: Sequence[Op], written: Values, grids: Grids) -> dict[Op, float]:
    """In steps. Raw codes may be scaled in float32, before their zero points cancel."""
    scales: dict[SSAValue, float] = {}
    slack: dict[Op, float] = {}
    for op in ops:
        read = [scales.get(value, 0.0) for value in op.operands]
        scale = 0.0
        if isinstance(op, Dequantize | _OnRawCodes):
            scale = _summed_scales(op, written)
        elif isinstance(op, AddOp) and all(read):
            scale = sum(read)
        elif is_move(op) or isinstance(op, Quantize | Clamps | Pools):
            scale = max(read)
        if op.result not in grids:
            scales.update(dict.fromkeys(op.results, scale))
        elif (quant := grids[op.result]).dtype.itemsize <= 2:
            gain = scale * largest(1 / quant.real_scale)
            slack[op] = (2 + 8 * gain) * FLOAT32 * 2.0 ** bit_width(quant.dtype)
    return slack


def _summed_scales(op: HasGrids, written: Values) -> float:
    grids = (grid for grid in op.grids().values() if grid.codes)
    scales = (grid.stored("scale", written.__getitem__) for grid in grids)
    return sum(largest(scale) for scale in scales if scale is not None)


def rounded_biases(piece: Slice, written: Values, grids: Grids) -> dict[Op, RoundedBias]:
    """Each float bias on its accumulator's grid, where that moves no result more than a step."""
    found: dict[Op, RoundedBias] = {}
    varying = set(piece.inputs)
    for op in piece.ops:
        if not varying.isdisjoint(op.operands):
            varying.update(op.results)
        if (site := _bias_site(op, written, varying)) is None:
            continue
        term, unit = site
        if term.grid or scales_of(term.value, written) is not None:
            continue  # A quantized bias has no excuse.
        bias, weight = written[term.value].astype(np.float64), abs(term.gain)
        steps = bias * weight / unit
        shift = (np.rint(steps) - steps) * unit
        is_slight = np.abs(shift) <= _next_step(op, piece.op_set, grids)
        shift = np.where(is_slight & (weight > 0), shift / (weight or 1), 0)
        is_tied = np.abs(steps % 1 - 0.5) <= 4 * FLOAT32 * np.abs(steps)
        if shift.any():
            error = np.where(is_tied, np.abs(shift), 0)
            found[op] = RoundedBias(term.name, Operand(bias + np.where(is_tied, 0, shift), error))
    return found


def _bias_site(op: Op, written: Values, varying: set[SSAValue]) -> tuple[Bias, Array] | None:
    """The op's bias, and its accumulator's step."""
    if isinstance(op, Product) and (bias := op.bias_term()):
        unit = _accumulator_step(op, written)
        return None if unit is None else (bias, unit)
    if isinstance(op, AddOp):
        for bias, product in ((Bias("a", op.a), op.b.owner), (Bias("b", op.b), op.a.owner)):
            if bias.value in varying or not isinstance(product, _FLOAT_PRODUCTS):
                continue
            if (unit := _accumulator_step(product, written)) is not None:
                if isinstance(product, layers.FloatConvolution):
                    unit = along(unit, 1, written[product.result].ndim)
                return bias, unit
    return None


def _accumulator_step(op: Product, written: Values) -> Array | None:
    """For each output channel, laid out as the op's own bias is."""
    if isinstance(op, torch.Weighted):
        unit = largest(op.x_quant.scale) * np.abs(op.w_quant.real_scale) * abs(op.gain())
        if isinstance(op, torch.MatMulOp):
            return unit
        result = written[op.result]
        fits = unit.size in (1, result.shape[1])
        return along(unit.ravel(), 0, result.ndim - 1) if fits else None
    if not isinstance(op, _FLOAT_PRODUCTS):
        return None
    first, second = op.factors()
    x, w = scales_of(first.value, written), scales_of(second.value, written)
    if x is None or w is None or not w.size:
        return None
    if isinstance(op, layers.FloatConvolution):
        w = output_major(w, op.group, op.window.transposed)
    elif second.channels is None:
        return largest(x) * w.max()
    else:
        w = np.moveaxis(w, second.channels, 0)
    return abs(op.gain()) * largest(x) * w.max(tuple(range(1, w.ndim)))


def scales_of(value: SSAValue, written: Values) -> Array | None:
    """Each element's scale, if the value is dequantized inside the slice."""
    op = value.owner
    if not isinstance(op, Op) or not all(v in written for v in (value, *op.operands)):
        return None
    if isinstance(op, Dequantize):
        quant = op.quantization(*(v and written[v] for v in op.inputs))
        return np.broadcast_to(np.abs(quant.real_scale), written[value].shape)
    if not (isinstance(op, Clamps) or (is_move(op) and len(data_of(op)) == len(op.results) == 1)):
        return None
    scales = scales_of(op.source, written)
    if scales is None or isinstance(op, Clamps):
        return scales
    return arrays_of(prepare(op)(scales, *(v and written[v] for v in op.parameters)))[0]


def _next_step(op: Op, ops: Container[object], grids: Grids) -> float:
    """The finest step of the codes that the op's result is rounded to, or 0 if there are none."""
    while op.result not in grids:
        users = [use.operation for use in op.result.uses if use.operation in ops]
        if len(users) != 1 or not isinstance(user := users[0], Op):
            return 0
        if not (isinstance(user, Quantize | Clamps) or is_move(user)):
            return 0
        op = user
    return 1 / largest(1 / grids[op.result].real_scale)
