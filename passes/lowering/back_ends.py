"""Lowering to a real back end's arithmetic, faults included.

Float32 formulas are written in the back end's order of operations, since each step rounds. Where a
target's arithmetic is not known, the op gets the `integer` target's and is marked as unverified.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from ...dialects import qint, torch
from ...dialects.base import Op
from ...dialects.onnx import microsoft
from ...dialects.onnx import quantized as onnx
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.resize import ResizeOp
from ...dialects.tensors import dtype_of, rank_of, retyped, shape_of
from ...errors import Error
from ...interpreter.registry import prepare
from ...numerics import fixed_point
from ...numerics.arrays import Array, all_codes, collapse
from ...numerics.quantization import Quantization
from ...numerics.targets import Target
from ..rewriting import DECLINED, UNVERIFIED, Builder, Decline, Pattern
from . import fused, unconverted
from .fused import nonzero, output_settings
from .resize import interpolate
from .sums import unless_zero

_NOT_DELEGATED = "with these scales LiteRT runs the op on a kernel of its own"


class Unknown(Exception):
    """The back end has no such op, or its arithmetic is not known. The message says which."""


def _f32(values: Array | float) -> Array:
    return np.asarray(values, np.float32)


def _mark(value: SSAValue, target: Target, reason: str) -> SSAValue:
    if isinstance(op := value.owner, Op):
        op.attributes.setdefault(UNVERIFIED, StringAttr(f"{target.name}: {reason}"))
    return value


def _result_grid(op: torch.Fused) -> Quantization:
    if op.y_quant is None:
        raise Unknown("it has no such op with a float result")
    return op.y_quant


def _fixed(target: Target, formula: str, multiplier: Array) -> dict[str, Any]:
    whole, shift = fixed_point.split_multiplier(multiplier, target.multiplier_bits)
    twice = formula == "fixed-twice"
    if twice:  # The first rounding is always at bit 31.
        whole, shift = whole << 31 - target.multiplier_bits, shift + 31 - target.multiplier_bits
    if (shift < 2).any():
        raise Error(f"{target.name} refuses a multiplier of {np.abs(multiplier).max():.6g}")
    rounding = "half_away" if twice else target.rounding
    settings = {"multiplier": collapse(whole), "shift": collapse(shift), "rounding": rounding}
    return settings | {"double_rounding": twice}


def _rescale(
    target: Target,
    formula: str,
    op: torch.Fused,
    builder: Builder,
    x: SSAValue,
    scales: tuple[Array, Array],
    **settings: Any,
) -> SSAValue:
    """The codes of `x * scales[0] * scales[1]`."""
    quant = _result_grid(op)
    settings |= output_settings(quant, op.min, op.max)
    first, second, out = _f32(scales[0]), _f32(scales[1]), _f32(quant.scale)
    real = first.astype(np.float64) * second / out
    if not np.isfinite(real).all():
        raise Error(f"{target.name} refuses a multiplier that is not finite")
    if formula.startswith("fixed"):
        settings |= _fixed(target, formula, np.asarray(real))
        return builder.emit(qint.RescaleOp, [x], op.result.type, **settings)
    multiplier = {"float64": real, "float32-reciprocal": first * second * (1 / out)}
    return builder.emit(
        qint.RescaleFloatOp,
        [x],
        op.result.type,
        multiplier=collapse(np.asarray(multiplier.get(formula, first * second / out))),
        rounding="half_away" if formula == "float64" else "half_even",
        zero_point_inside=formula == "float32-inside",
        overflows=target.overflow == "lowest" or formula == "float32-inside",
        **settings,
    )


def _is_on_grid(bias: Quantization, grid: Array) -> bool:
    """Within onnxruntime's tolerance a bias's codes are used as they are, whatever their scale."""
    is_plain = bias.dtype == np.int32 and not bias.zero_point.any()
    return is_plain and np.allclose(bias.real_scale, grid, rtol=0.01, atol=1e-6)


def _bias_steps(op: torch.Weighted, formula: str, grid: Array) -> Array:
    """The int32 bias that the back end adds to its accumulator."""
    values, quant = fused.constant_bias(op), op.bias_quant
    if quant and _is_on_grid(quant, grid):
        return np.asarray(constant_value(op.bias))
    steps = _f32(values) * (1 / _f32(grid)) if formula == "float32-reciprocal" else values / grid
    return np.clip(np.nan_to_num(np.rint(steps).astype(np.float64)), -(2**31), 2**31 - 1)


def _takes_depthwise_kernel(op: torch.ConvOp) -> bool:
    """fbgemm has kernels for the common depthwise shapes, and they use no VNNI instruction."""
    (outputs, inputs, *kernel), window = shape_of(op.w), op.window
    return (
        (inputs, op.group % 8, dtype_of(op.x)) == (1, 0, np.uint8)
        and outputs in (op.group, 2 * op.group)
        and kernel[-2:] in ([3, 3], [5, 5], [7, 7])
        and kernel[0] in (3, 5, 7)
        and list(window.pads) == [(size or 0) // 2 for size in kernel] * 2
        and set(window.strides) <= {1, 2}
        and set(window.dilations) <= {1}
    )


def _saturates(target: Target, op: torch.Weighted) -> bool:
    if dtype_of(op.w) != np.int8 or dtype_of(op.x).itemsize > 1 or op.stays_signed:
        return False
    choices = ["all", "dense"]
    if isinstance(op, torch.ConvOp) and op.transposed:
        return False
    if isinstance(op, torch.ConvOp) and op.group > 1 and shape_of(op.w)[:2] == (op.group, 1):
        choices.remove("dense")
    if isinstance(op, torch.ConvOp) and _takes_depthwise_kernel(op):
        choices.append("depthwise")
    return target.pair_saturation in choices


def _weighted(target: Target, formula: str, op: torch.Weighted, builder: Builder) -> SSAValue:
    sums, x_scale, w_scale = fused.factors(op, builder)
    alpha = op.alpha if isinstance(op, torch.MatMulOp) else 1.0
    grid = np.asarray(alpha * x_scale * w_scale)
    scales = (_f32(alpha) * _f32(x_scale), _f32(w_scale))
    bias, offset = None, None
    if op.bias and constant_value(op.bias) is None:
        bias = fused.run_time_bias(op, grid)
    elif op.bias and formula == "float32-bias":
        real, product = _f32(fused.constant_bias(op)), scales[0] * scales[1]
        # Per tensor this is a fused multiply-add, whose product is exact in float64.
        offset = (
            real / product if op.w_quant.scale.ndim else real.astype(np.float64) * (1 / product)
        )
        offset = nonzero(np.asarray(offset))
    elif op.bias:
        bias = unless_zero(builder, collapse(_bias_steps(op, formula, grid).astype(np.int32)))
    bits = target.accumulator_bits
    total = sums.emit(
        builder,
        np.int32 if bits <= 32 else np.int64,
        bias,
        bits=None if bits in (32, 64) else bits,
        pair_saturation=_saturates(target, op),
    )
    if op.y_quant is None and target.add == "onnxruntime" and isinstance(op, torch.MatMulOp):
        return fused.float_result(op, builder, total, scale=collapse(_f32(scales[0] * scales[1])))
    settings = {} if offset is None else {"offset": offset}
    result = _rescale(target, formula, op, builder, total, scales, **settings)
    if isinstance(op, torch.ConvOp) and op.transposed:
        _mark(result, target, "its transposed convolution has not been compared")
    if op.bias_quant and not _is_on_grid(op.bias_quant, grid):
        _mark(result, target, "it takes no quantized bias off the accumulator's grid")
    return result


def _mul(target: Target, formula: str, op: torch.MulOp, builder: Builder) -> SSAValue:
    scales = op.a_quant.scale, op.b_quant.scale
    if target.add == "xnnpack" and (scales[0] * scales[1] / _result_grid(op).scale >= 256).any():
        raise Unknown(_NOT_DELEGATED)
    return _rescale(target, formula, op, builder, fused.products(op, builder), scales)


def _add(target: Target, formula: str, op: torch.AddOp, builder: Builder) -> SSAValue:
    a, b, y = op.a_quant, op.b_quant, _result_grid(op)
    settings = output_settings(y, op.min, op.max)
    if formula.startswith("fixed"):
        return _add_by_rescales(target, formula, op, builder)
    settings |= {"a_zero_point": nonzero(a.zero_point), "b_zero_point": nonzero(b.zero_point)}
    if formula in ("onnxruntime", "fbgemm") or (formula == "qnnpack" and y.dtype == np.int8):
        settings |= {"a_scale": _f32(a.scale), "b_scale": _f32(b.scale), "scale": _f32(y.scale)}
        if formula != "onnxruntime":
            settings |= {"formula": "fbgemm", "channels_last": op.channels_last}
        result = builder.emit(qint.AddFloatOp, op.operands, op.result.type, **settings)
        if formula != "onnxruntime" and shape_of(op.a) != shape_of(op.b):
            _mark(result, target, "its rounding in an add that broadcasts is not known")
        return result
    ratios = np.stack(
        np.broadcast_arrays(_f32(a.scale) / _f32(y.scale), _f32(b.scale) / _f32(y.scale))
    )
    least, bits, rounding = (-14, 21, "half_away") if formula == "qnnpack" else (-10, 20, "half_up")
    if not ((ratios >= 2.0**least) & (ratios < 256)).all():
        if formula == "xnnpack":
            raise Unknown(_NOT_DELEGATED)
        raise Error(
            f"{target.name} refuses an add whose input scales are {ratios[0].max():.6g} and "
            f"{ratios[1].max():.6g} times the output's; each must lie in [2^{least}, 256)"
        )
    shift = np.asarray(bits + 1 - np.frexp(ratios.max(axis=0))[1], np.int32)
    whole = np.rint(np.ldexp(ratios, shift)).astype(np.int32)
    settings |= {"a_multiplier": whole[0], "b_multiplier": whole[1], "shift": shift}
    return builder.emit(qint.AddOp, op.operands, op.result.type, rounding=rounding, **settings)


def _add_by_rescales(target: Target, formula: str, op: torch.AddOp, builder: Builder) -> SSAValue:
    """TFLite's recipe: both operands go to a common fine grid, and their sum to the result's."""
    quant = _result_grid(op)
    scales = [_f32(q.scale).astype(np.float64) for q in (op.a_quant, op.b_quant, quant)]
    common = 2 * np.maximum(scales[0], scales[1])
    headroom = 20 if dtype_of(op.a).itemsize == 1 else 15
    terms: list[SSAValue] = []
    for value, scale, grid in zip(op.operands, scales, (op.a_quant, op.b_quant), strict=False):
        settings = _fixed(target, formula, np.asarray(scale / common))
        settings["multiplier"] = np.asarray(settings["multiplier"].astype(np.int64) << headroom)
        settings["x_zero_point"] = nonzero(grid.zero_point)
        terms.append(builder.emit(qint.RescaleOp, [value], retyped(value, np.int32), **settings))
    total = builder.emit(qint.AddOp, terms, retyped(op.result, np.int32))
    settings = _fixed(target, formula, np.asarray(common / (2**headroom * scales[2])))
    settings |= output_settings(quant, op.min, op.max)
    return builder.emit(qint.RescaleOp, [total], op.result.type, **settings)


def _pool(target: Target, formula: str, op: torch.AveragePoolOp, builder: Builder) -> SSAValue:
    x, y = op.x_quant, _result_grid(op)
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
    settings |= {"x_scale": collapse(_f32(x.scale)), "scale": _f32(y.scale), "formula": formula}
    result = builder.emit(qint.AveragePoolFloatOp, [op.x], op.result.type, **settings)
    if formula.startswith("fbgemm") and (rank_of(op.x) != 4 or op.other_kernel):
        _mark(result, target, "only its plain and global pools of channels-last images are known")
    return result


def _quantize_settings(target: Target, quant: Quantization) -> dict[str, Any]:
    inside = "reciprocal_add" if quant.scale.ndim else "reciprocal_fma"
    formula = {"reciprocal": "reciprocal", "reciprocal-inside": inside}.get(target.quantize)
    return {
        "formula": formula,
        "rounding": "half_away" if target.quantize == "divide-away" else None,
    }


def _quantize(target: Target, formula: str, op: torch.QuantizeOp, builder: Builder) -> SSAValue:
    if isinstance(resize := op.x.owner, ResizeOp) and op.x.has_one_use():
        try:
            codes = interpolate(resize, op, builder)
        except Decline as reason:
            resize.attributes[DECLINED] = StringAttr(str(reason))
        else:
            is_own = target.conv == "exact"
            return codes if is_own else _mark(codes, target, "its interpolation is not known")
    if op.reciprocal or formula == "divide":
        return fused.PATTERNS[torch.QuantizeOp](op, builder)
    settings = output_settings(op.quant) | _quantize_settings(target, op.quant)
    return builder.emit(
        qint.QuantizeOp, [op.x], op.result.type, scale=_f32(op.quant.scale), **settings
    )


def _requantize(target: Target, formula: str, op: torch.RequantizeOp, builder: Builder) -> SSAValue:
    x, y = op.x_quant, op.y_quant
    if y is None or x.same_grid(y):  # At most a clamp, on which all back ends agree.
        return fused.PATTERNS[torch.RequantizeOp](op, builder)
    if formula != "through-float":
        zero_point = nonzero(x.zero_point)
        return _rescale(
            target, formula, op, builder, op.x, (x.scale, _f32(1)), x_zero_point=zero_point
        )
    if not (x.is_per_tensor and y.is_per_tensor) or x.dtype.itemsize > 2:
        raise Unknown("it has no such op for these parameters")
    x, y = (replace(quant, scale=_f32(quant.scale)).map(collapse) for quant in (x, y))
    settings = output_settings(y, op.min, op.max) | _quantize_settings(target, y)
    quantize = builder.insert(qint.QuantizeOp.of([op.x], op.result.type, scale=y.scale, **settings))
    table = builder.constant(prepare(quantize)(x.dequantize(all_codes(x.dtype), np.float32)))
    return builder.emit(qint.LookupOp, [op.x, table], op.result.type)


def _unknown(target: Target, formula: str, op: Op, builder: Builder) -> SSAValue:
    raise Unknown("its arithmetic for this op is not known")


def _refuse_multiplier(target: Target, op: torch.Weighted, builder: Builder) -> None:
    if op.y_quant and np.isfinite(target.max_multiplier):
        _, x_scale, w_scale = fused.factors(op, builder)
        largest = np.abs(_f32(x_scale) * _f32(w_scale) / _f32(op.y_quant.scale)).max()
        if largest >= target.max_multiplier:
            raise Error(
                f"{target.name} refuses a multiplier of {largest:.6g}; "
                f"it must be below {target.max_multiplier:g}"
            )


def _lower(
    target: Target, formula: str, lower: Callable[..., SSAValue], op: Op, builder: Builder
) -> SSAValue:
    exact = fused.PATTERNS[type(op)]
    if isinstance(op, torch.Weighted):
        _refuse_multiplier(target, op, builder)
    if formula == "exact":
        return exact(op, builder)
    grids = {k: v for k, v in op.settings().items() if isinstance(v, Quantization)}
    grids.pop("bias_quant", None)
    activations = [quant for name, quant in grids.items() if name not in ("w_quant", "quant")]
    try:
        if isinstance(op, torch.Fused) and target.activations != "any":
            if any(not quant.dtype.name.endswith("int8") for quant in grids.values()):
                raise Unknown("its arithmetic is known for 8-bit codes only")
            if not all(quant.is_per_tensor for quant in activations):
                raise Unknown("it has no per-channel activations")
        result = (_unknown if formula == "unknown" else lower)(target, formula, op, builder)
    except Unknown as reason:
        return _mark(exact(op, builder), target, f"{reason}, so the arithmetic is qopt's own")
    if "int" in target.activations and any(q.dtype != target.activations for q in activations):
        _mark(result, target, f"its formula is known for {target.activations} activations only")
    return result


def _matmul_integer(target: Target, op: Op, builder: Builder) -> SSAValue:
    a, b = (dtype_of(operand) for operand in op.operands[:2])
    # A float first factor is quantized to uint8.
    saturates = target.pair_saturation in ("dense", "all")
    saturates &= a.name in ("uint8", "float32") and b.name == "int8"
    if isinstance(op, onnx.MatMulIntegerOp):
        return unconverted.matmul_integer(op, builder, saturates)
    assert isinstance(op, microsoft.MatMulIntegerToFloatOp | microsoft.DynamicQuantizeMatMulOp)
    return unconverted.matmul_to_float(op, builder, saturates)


def _run_time_scales(target: Target, lower: Pattern, op: Op, builder: Builder) -> Any:
    reason = "scales are known only at run time, so the arithmetic is qopt's own"
    result = lower(op, builder)
    return _mark(result, target, reason) if isinstance(result, SSAValue) else result


def _lookup(target: Target, op: qint.LookupOp, builder: Builder) -> None:
    _mark(op.result, target, "the table holds the function as written, not the back end's version")


def patterns(target: Target) -> dict[type[Op], Pattern]:
    formulas: dict[type[Op], tuple[str, Callable[..., SSAValue]]] = {
        torch.QuantizeOp: (target.quantize, _quantize),
        torch.RequantizeOp: (target.requantize, _requantize),
        torch.ConvOp: (target.conv, _weighted),
        torch.MatMulOp: (target.conv if target.matmul == "conv" else target.matmul, _weighted),
        torch.AddOp: (target.add, _add),
        torch.MulOp: (target.mul, _mul),
        torch.AveragePoolOp: (target.pool, _pool),
    }
    found: dict[type[Op], Pattern] = {**fused.PATTERNS, **unconverted.PATTERNS}
    found |= {kind: partial(_lower, target, *choice) for kind, choice in formulas.items()}
    plain = (
        onnx.MatMulIntegerOp,
        microsoft.MatMulIntegerToFloatOp,
        microsoft.DynamicQuantizeMatMulOp,
    )
    found |= dict.fromkeys(plain, partial(_matmul_integer, target))
    if target.conv != "exact":
        scaled = unconverted.PATTERNS.keys() - {onnx.ConvIntegerOp, *plain}
        found |= {kind: partial(_run_time_scales, target, found[kind]) for kind in scaled}
        found[qint.LookupOp] = partial(_lookup, target)
    return found
