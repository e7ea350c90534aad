"""Add and the pools."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint, torch
from ....dialects.onnx.layers import MaxPoolOp
from ....dialects.onnx.movement import PadOp
from ....dialects.tensors import dtype_of, rank_of, retyped, shape_of, tensor_type
from ....errors import Error
from ....numerics.arrays import collapse, compatible
from ....numerics.rounding import round_float
from ....numerics.targets import Target
from ...rewriting import Builder
from ..exact.fused import nonzero, output_settings
from .common import (
    NOT_DELEGATED,
    Unknown,
    f32,
    fixed_multipliers,
    fixed_settings,
    mark,
    result_grid,
)


def lower_add(target: Target, formula: str, op: torch.AddOp, builder: Builder) -> SSAValue:
    a, b, y = op.a_quant, op.b_quant, result_grid(op)
    settings = output_settings(y, op.min, op.max)
    if formula in ("fixed", "fixed-twice"):
        return add_by_rescales(target, formula, op, builder)
    settings |= {"a_zero_point": nonzero(a.zero_point), "b_zero_point": nonzero(b.zero_point)}
    if formula == "fixed-sum":
        settings |= _shared_shift(target, op)
        return builder.emit(qint.AddOp, op.operands, op.result.type, **settings)
    if formula == "qnnpack":
        shapes = shape_of(op.a), shape_of(op.b)
        if shapes[0] != shapes[1] and compatible(*shapes):
            raise Unknown("its formula depends on whether the sizes are equal at run time")
        if y.dtype == np.int8 or shapes[0] != shapes[1]:  # QNNPACK itself cannot broadcast.
            formula = "fbgemm"
    if formula in ("onnxruntime", "fbgemm"):
        settings |= {"a_scale": f32(a.scale), "b_scale": f32(b.scale), "scale": f32(y.scale)}
        if formula != "onnxruntime":
            settings |= {"formula": "fbgemm", "channels_last": op.channels_last}
        result = builder.emit(qint.AddFloatOp, op.operands, op.result.type, **settings)
        if formula != "onnxruntime" and op.other_kernel:
            mark(result, target, "its rounding in an add of mixed memory layouts is not known")
        return result
    ratios = np.stack(np.broadcast_arrays(f32(a.scale) / f32(y.scale), f32(b.scale) / f32(y.scale)))
    least, bits, rounding = (-10, 20, "half_up") if formula == "xnnpack" else (-14, 21, "half_away")
    is_in_range = ((ratios >= 2.0**least) & (ratios < 256)).all()
    shift = np.asarray(bits + 1 - np.frexp(ratios.max(axis=0))[1], np.int32)
    whole = np.rint(np.ldexp(ratios, shift)).astype(np.int32)
    if formula == "onnxruntime-arm" and not (
        is_in_range and shift.max() <= 31 and whole.max() < 2 << bits
    ):
        raise Unknown("with these scales onnxruntime leaves its vector kernel")
    if not is_in_range:
        if formula == "xnnpack":
            raise Unknown(NOT_DELEGATED)
        raise Error(
            f"{target.name} refuses an add whose input scales are {ratios[0].max():.6g} and "
            f"{ratios[1].max():.6g} times the output's; each must lie in [2^{least}, 256)"
        )
    settings |= {"a_multiplier": whole[0], "b_multiplier": whole[1], "shift": shift}
    return builder.emit(qint.AddOp, op.operands, op.result.type, rounding=rounding, **settings)


def _shared_shift(target: Target, op: torch.AddOp) -> dict[str, Any]:
    """Two multipliers with the shift of the larger, or with powers of two, of the smaller."""
    a, b, y = (f32(q.scale).astype(np.float64) for q in (op.a_quant, op.b_quant, result_grid(op)))
    ratios = np.stack(np.broadcast_arrays(a / y, b / y))
    shift = fixed_settings(target, "fixed", np.asarray(np.abs(ratios).max(axis=0)))["shift"]
    if target.multipliers == "power-of-two":
        whole, shifts = fixed_multipliers(target, ratios, 1, target.max_shift)
        ratios, shift = np.ldexp(whole, -shifts), np.maximum(shifts.max(axis=0), 0)
    whole = round_float(np.ldexp(ratios, shift), "half_away")
    if not ((whole != 0) & (np.abs(whole) < 2**target.multiplier_bits)).all():
        raise Error(
            f"{target.name} refuses an add whose input scales are too far apart for "
            f"multipliers of {target.multiplier_bits} bits"
        )
    a, b = (collapse(np.asarray(part, np.int32)) for part in whole)
    shift = collapse(np.asarray(shift, np.int32))
    return {"a_multiplier": a, "b_multiplier": b, "shift": shift, "rounding": target.rounding}


def add_by_rescales(
    target: Target, formula: str, op: torch.AddOp, builder: Builder, sign: int = 1
) -> SSAValue:
    """TFLite's recipe: both operands go to a common fine grid, and their sum to the result's."""
    quant = result_grid(op)
    scales = [f32(q.scale).astype(np.float64) for q in (op.a_quant, op.b_quant, quant)]
    common = 2 * np.maximum(scales[0], scales[1])
    headroom = 20 if dtype_of(op.a).itemsize == 1 else 15
    terms: list[SSAValue] = []
    for value, scale, grid in zip(op.operands, scales, (op.a_quant, op.b_quant), strict=False):
        spare = 0 if formula == "fixed-twice" else headroom
        settings = fixed_settings(target, formula, np.asarray(scale / common), spare)
        # The headroom comes off the shift. What that cannot give is a step of its own.
        left = headroom - min(spare, int(settings["shift"].min()))
        settings["shift"] = np.asarray(settings["shift"] - (headroom - left))
        wide, zero_point = retyped(value, np.int32), nonzero(grid.zero_point)
        if left:
            gain = np.array(2**left, np.int32)
            value = builder.emit(
                qint.RescaleOp, [value], wide, multiplier=gain, x_zero_point=zero_point
            )
        settings["x_zero_point"] = None if left else zero_point
        terms.append(builder.emit(qint.RescaleOp, [value], wide, **settings))
    total = builder.emit(
        qint.AddOp,
        terms,
        retyped(op.result, np.int32),
        b_multiplier=None if sign > 0 else np.array(sign, np.int32),
    )
    settings = fixed_settings(target, formula, np.asarray(common / (2**headroom * scales[2])))
    settings |= output_settings(quant, op.min, op.max)
    result = builder.emit(qint.RescaleOp, [total], op.result.type, **settings)
    exponents = np.log2(np.stack(np.broadcast_arrays(*scales)))
    if (
        headroom == 15
        and np.ptp(exponents)
        and (np.abs(exponents - np.rint(exponents)) < 1e-3).all()
    ):
        mark(result, target, "it may only shift 16-bit codes whose scales are powers of two")
    return result


def lower_pool(target: Target, formula: str, op: torch.AveragePoolOp, builder: Builder) -> SSAValue:
    x, y = op.x_quant, result_grid(op)
    if formula != "onnxruntime" and not x.same_grid(y):
        raise Unknown("its average pool cannot change the scale or zero point")
    if not x.is_per_tensor or max(op.dilations, default=1) > 1:
        raise Unknown("it has no dilated or per-channel average pool")
    settings = output_settings(y, op.min, op.max) | op.geometry(qint.AveragePoolOp)
    settings["x_zero_point"] = nonzero(x.zero_point)
    if formula in ("tflite", "tosa"):
        if op.count_include_pad and (any(op.pads) or op.auto_pad.startswith("SAME")):
            raise Unknown("its average pool never counts the padding")
        if formula == "tflite":  # Ties go away from code 0, not from the zero point.
            settings |= {"x_zero_point": None, "zero_point": None}
        kind, settings["rounding"] = qint.AveragePoolOp, "half_away"
        return builder.emit(kind, [op.x], op.result.type, **settings)
    if formula == "onnxruntime" and op.ceil_mode and op.count_include_pad:
        raise Unknown("its count for a window that overhangs the padding is not known")
    if formula == "qnnpack":
        if op.ceil_mode or rank_of(op.x) > 4:
            raise Unknown("PyTorch does not hand it this average pool")
        settings["count_include_pad"] = True  # Whatever the model asks for.
    settings |= {"x_scale": collapse(f32(x.scale)), "scale": f32(y.scale), "formula": formula}
    result = builder.emit(qint.AveragePoolFloatOp, [op.x], op.result.type, **settings)
    if formula.startswith("fbgemm") and (rank_of(op.x) != 4 or op.other_kernel):
        mark(result, target, "only its plain and global pools of channels-last images are known")
    return result


def lower_qnnpack_max_pool(target: Target, op: MaxPoolOp, builder: Builder) -> SSAValue | None:
    """QNNPACK reads the nearest pixel in place of padding, which a dilated window would skip."""
    is_handed_over = dtype_of(op.x) == np.uint8 and rank_of(op.x) <= 4 and not op.ceil_mode
    is_padded = any(op.pads) or op.auto_pad.startswith("SAME")
    if not (is_handed_over and is_padded and max(op.dilations, default=1) > 1):
        return None
    if len(op.results) > 1 or not any(op.pads):
        mark(op.results[0], target, "it has no dilated max pool with indices or automatic padding")
        return None
    before, after = ((0, 0, *side) for side in np.reshape(op.pads, (2, -1)).tolist())
    sizes = zip(shape_of(op.x), before, after, strict=True)
    padded = tensor_type([size and size + low + high for size, low, high in sizes], np.uint8)
    widths = builder.constant(np.array(before + after, np.int64))
    x = builder.emit(PadOp, [op.x, widths], padded, mode="edge")
    return builder.emit(MaxPoolOp, [x], op.result.type, **op.geometry(MaxPoolOp) | {"pads": None})
