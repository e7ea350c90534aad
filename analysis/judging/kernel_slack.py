"""How far a target's own kernel for a float op may stray. docs/formulas.md lists the bounds.

They cover the roundings inside a kernel and its 16-bit tables, but not a coarse position.
"""

import math
from typing import NamedTuple

import numpy as np

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.interfaces import GridMap
from ...dialects.onnx import activations, functions
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.elementwise import SubOp
from ...dialects.onnx.movement import ConcatOp
from ...dialects.onnx.normalization import SoftmaxOp
from ...dialects.onnx.quantized import DequantizeLinearOp, QuantizeLinearOp
from ...dialects.onnx.reductions import ReduceMeanOp, ReduceSumOp
from ...dialects.onnx.resize import ResizeOp
from ...dialects.tensors import dtype_of, shape_of
from ...numerics.arrays import bit_width
from ...numerics.targets import Target
from ..layers.split import Slice

_RECTIFIERS = (activations.LeakyReluOp, activations.PReluOp)
_CHOICES: dict[type[Op], str] = {
    SoftmaxOp: "softmax",
    **dict.fromkeys((activations.SigmoidOp, functions.TanhOp), "logistic"),
    **dict.fromkeys((activations.HardSwishOp, *_RECTIFIERS), "rectifiers"),
    **dict.fromkeys((ReduceMeanOp, ReduceSumOp), "mean"),
    SubOp: "sub",
    ResizeOp: "resize",
    ConcatOp: "concat",
}


def _scales(piece: Slice, *kinds: type[GridMap]) -> list[float]:
    found = (op.grid.stored("scale", constant_value) for op in piece.ops if isinstance(op, kinds))
    return [float(np.abs(scale).max(initial=0)) for scale in found if scale is not None]


class TableError(NamedTuple):
    absolute: float
    relative: float = 0


def table_error(op: Op, terms: int = 0) -> TableError:
    """That of LiteRT's 16-bit softmax of so many `terms`, or of its sigmoid or tanh."""
    if isinstance(op, SoftmaxOp):  # Each exponential is read from 512 chords, which end at -10.
        entry = (10 / 512) ** 2 / 8 + math.exp(-10) + 2.0**-14
        return TableError(entry, terms * entry + 2.0**-13)
    # The chords are 1/24 long, and are read at a position that is good to 14 bits.
    curvature, slope, x_times_slope = 0.0963, 0.25, 0.224  # The sigmoid's largest.
    error = curvature / (8 * 24**2) + 2.0**-16 + slope / (6 * 4096) + x_times_slope * 2.0**-14
    return TableError(2 * error if isinstance(op, functions.TanhOp) else error)


def table_slack(piece: Slice, target: Target, source: Slice) -> TableError | None:
    """With the absolute error in steps, or `None` if the slice has no such table."""
    op, step = _kernel(piece, target, source) or (None, 0)
    is_wide = dtype_of(piece.output) == np.int16
    if not (is_wide and isinstance(op, SoftmaxOp | activations.SigmoidOp | functions.TanhOp)):
        return None
    error = table_error(op, shape_of(op.x)[op.axis] or 0 if isinstance(op, SoftmaxOp) else 0)
    return TableError(error.absolute / step, error.relative)


def _kernel(piece: Slice, target: Target, source: Slice) -> tuple[Op, float] | None:
    """The float op that the target has replaced by a kernel, and its result's step."""
    kept = {type(op) for op in piece.ops if dtype_of(op.result).kind == "f"}
    replaced = (op for op in source.ops if type(op) in _CHOICES.keys() - kept)
    op = next((op for op in replaced if dtype_of(op.result).kind == "f"), None)
    steps = _scales(source, QuantizeLinearOp, torch.QuantizeOp)
    if not (op and steps and min(steps) > 0) or dtype_of(piece.output).itemsize > 2:
        return None
    if getattr(target, _CHOICES[type(op)]) in ("as-written", "unknown"):
        return None
    return op, min(steps)


def kernel_slack(piece: Slice, target: Target, source: Slice) -> float | None:
    """In steps of the result, or `None` if no such kernel is in the slice."""
    if not (found := _kernel(piece, target, source)):
        return None
    op, step = found
    gain = sum(_scales(source, DequantizeLinearOp, torch.DequantizeOp)) / step
    bits = bit_width(dtype_of(piece.output))
    if isinstance(op, SoftmaxOp):  # Each term of the sum is rounded to 19 bits.
        return ((shape_of(op.x)[op.axis] or 0) + 4) * 2.0**-12 if bits == 8 else 0
    if isinstance(op, activations.HardSwishOp):  # It computes in 16 bits.
        return 2.0**-7 + gain / 16
    if isinstance(op, activations.SigmoidOp | functions.TanhOp):
        return 2.0**-12
    if isinstance(op, ReduceSumOp):
        read, given = (math.prod(size or 1 for size in shape_of(x)) for x in (op.x, op.result))
        gain *= read / given
    if isinstance(op, ResizeOp) and dtype_of(piece.output) == np.uint8:  # Float32 positions.
        gain *= max(size or 1 for size in shape_of(op.x))
    slack = 2.0 ** (bits - 22) * (1 + gain)  # The source itself rounds in float32.
    if isinstance(op, _RECTIFIERS):  # The first of two roundings, on the side that is taken.
        shifts = [int(x.shift.max()) for x in piece.ops if isinstance(x, qint.RescaleOp)]
        slack += max((0.5 ** (shift - 30) for shift in shifts if shift > 31), default=0)
    return slack


def short_multiplier_error(piece: Slice, target: Target) -> float:
    """The relative error of the 15-bit multiplier that follows a 64-bit sum."""
    rescales = (op for op in piece.ops if isinstance(op, qint.RescaleOp))
    is_short = target.activations == "16x8" and any(
        isinstance(op.x.owner, qint.Accumulating)
        and dtype_of(op.x) == np.int64
        and np.abs(op.multiplier).max() < 2**15
        for op in rescales
    )
    return 2.0**-15 if is_short else 0
