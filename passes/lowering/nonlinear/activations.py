"""Functions of one element: logistic, tanh, square root, hard swish, leaky relu and prelu."""

import math

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint
from ....dialects.onnx import activations
from ....dialects.onnx.elementwise import ClipOp
from ....dialects.onnx.functions import FloatFunction
from ....dialects.tensors import retyped
from ....numerics import fixed_functions as fixed
from ....numerics import gates
from ....numerics.arrays import Array, all_codes
from ....numerics.fixed_point import short_multiplier, split_multiplier
from ....numerics.quantization import Quantization
from ....numerics.rounding import round_float
from ...rewriting import Decline
from ..exact.fused import nonzero, output_settings
from ..targets.common import f32, mark
from .site import Site

_TANH_ULPS = 2
"""The error of glibc's `tanhf`. Its `expf` all but rounds correctly."""


def _centred_codes(quant: Quantization) -> Array:
    return all_codes(quant.dtype).astype(np.int64) - quant.zero_point


def s_curve(site: Site, op: FloatFunction) -> SSAValue:
    """Logistic or tanh."""
    (x, quant), y = site.codes(op.x), site.y
    is_tanh, codes = not isinstance(op, activations.SigmoidOp), _centred_codes(quant)
    if y.dtype == np.int16:
        return site.tabled(x, _wide_s_curve(codes, quant, y, is_tanh))
    if site.target.logistic == "float32":
        real = (f32(codes) * quant.scale).astype(np.float64)
        values = f32(np.tanh(real)) if is_tanh else 1 / (1 + f32(np.exp(-real)))
        errors = _TANH_ULPS * is_tanh * np.spacing(values)
        low, steps, high = (
            round_float((values + error) * (1 / y.scale), "half_away")
            for error in (-errors, f32(0), errors)
        )
        result = site.tabled(x, steps)
        if (low != high).any():
            mark(result, site.target, "its tanh is so near a tie that the C library decides")
        return result
    if y.dtype != np.int8 or (y.scale, y.zero_point) != ((2**-7, 0) if is_tanh else (2**-8, -128)):
        raise Decline("the target's kernel has one grid for its result, and this is another")
    whole, shift = split_multiplier(quant.real_scale * 2**27, 31)
    if not 1 <= shift <= 31:
        raise Decline("the input's scale is out of the range of the target's kernel")
    radius = 15 << 27 >> 31 - int(shift)
    inside = np.abs(codes) < radius
    q4 = fixed.mul_high(codes * inside << 31 - int(shift), whole)
    steps = fixed.halved(fixed.tanh(q4), 24) if is_tanh else fixed.halved(fixed.logistic(q4), 23)
    return site.tabled(x, np.where(inside, steps, np.where(codes <= -radius, -256, 256)))


def _wide_s_curve(codes: Array, x: Quantization, y: Quantization, is_tanh: bool) -> Array:
    """The codes go to steps of 1 / (3 * 4096), by a truncated multiplier of 15 bits."""
    ratio, exponent = float(x.scale) * 3 * 4096, math.log2(x.scale)
    if y.scale != 2**-15 or not 2**-16 < ratio < 2**15:
        raise Decline("the scales are out of the range of the target's 16-bit kernel")
    if abs(exponent - round(exponent)) < 1e-3 and round(exponent) in (-12, -12 + is_tanh):
        whole, shift = 3 << round(exponent) + 12, 0
    else:
        shift = next(places for places in range(32) if ratio * 2**places > 32767 / 2)
        whole = int(ratio * 2**shift)
    return gates.interpolated(fixed.mul_high(codes, whole, shift), "tanh" if is_tanh else "sigmoid")


def square_root(site: Site, op: FloatFunction) -> SSAValue:
    """LiteRT's float kernel, and its quantize. No library has a say in a float32 root."""
    x, quant = site.codes(op.x)
    roots = np.sqrt(f32(np.maximum(_centred_codes(quant), 0)) * quant.scale)
    result = site.tabled(x, round_float(roots / site.y.scale, "half_away"))
    if site.target.quantize != "divide-away":
        mark(result, site.target, "its table holds LiteRT's quantize, not the target's")
    return result


def hard_swish(site: Site, op: activations.HardSwishOp) -> SSAValue:
    """In int16: the input on the result's grid, times a gate that rises from 0 to 1."""
    x, quant = site.codes(op.x)
    fine, fine_scale = _centred_codes(quant) << 7, quant.scale / f32(128)
    to_result, shift = map(int, short_multiplier(fine_scale / site.y.scale))
    if quant.dtype == np.int16 or not 15 <= shift < 31:
        raise Decline("the target has no hard swish for these codes and scales")
    to_gate, gate_shift = map(int, short_multiplier(fine_scale / f32(3 / 32768)))
    gain = 15 - gate_shift
    gate = fixed.mul_high(np.clip(fine << min(max(gain - 1, 0), 16), -32768, 32767), to_gate, 15)
    gate = np.clip(2 * gate, -32768, 32767) if gain > 0 else fixed.halved(gate, -gain)
    product = (gate + 2**15 >> 1) * fixed.mul_high(fine, to_result, 15)
    return site.tabled(x, fixed.halved(np.sign(product) * (np.abs(product) >> 15), shift - 15))


def _rectified(
    site: Site, x: SSAValue, quant: Quantization, slope: Array, negative: SSAValue, zero: Array
) -> SSAValue:
    """Each side of zero has a rescale of its own. One of the two is always 0."""
    positive = site.builder.emit(ClipOp, [x, site.builder.constant(quant.zero_point)])
    scales = quant.real_scale, quant.real_scale * slope
    sides = (
        site.wide(qint.RescaleOp, side, x_zero_point=nonzero(z), **site.twice(s / site.y.scale))
        for side, z, s in zip((positive, negative), (quant.zero_point, zero), scales, strict=True)
    )
    return site.result(qint.AddOp, *sides, **output_settings(site.y))


def _negative_part(site: Site, x: SSAValue, quant: Quantization) -> SSAValue:
    return site.builder.emit(ClipOp, [x, None, site.builder.constant(quant.zero_point)])


def leaky_relu(site: Site, op: activations.LeakyReluOp) -> SSAValue:
    x, quant = site.codes(op.x)
    negative = _negative_part(site, x, quant)
    return _rectified(site, x, quant, f32(op.alpha), negative, quant.zero_point)


def prelu(site: Site, op: activations.PReluOp) -> SSAValue:
    (x, quant), (slope, slope_quant) = site.codes(op.x), site.codes(op.slope)
    if quant.dtype == np.int16:
        raise Decline("the target's 16-bit kernel is not known")
    products = site.builder.emit(
        qint.MulOp,
        [_negative_part(site, x, quant), slope],
        retyped(op.result, np.int32),
        a_zero_point=nonzero(quant.zero_point),
        b_zero_point=nonzero(slope_quant.zero_point),
    )
    return _rectified(site, x, quant, slope_quant.scale, products, np.array(0))
