"""Softmax in fixed point: a table of exponentials, their sum, its reciprocal and a product."""

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint
from ....dialects.base import Op
from ....dialects.onnx.constant import constant_value
from ....dialects.onnx.elementwise import AddOp, MulOp, SubOp
from ....dialects.onnx.normalization import SoftmaxOp
from ....dialects.onnx.reductions import ReduceMaxOp, ReduceSumOp
from ....dialects.tensors import dtype_of, rank_of, retyped, shape_of, tensor_type
from ....numerics import fixed_functions as fixed
from ....numerics.arrays import Array, all_codes, bit_width, integer_range
from ....numerics.fixed_point import split_multiplier
from ...rewriting import Decline
from ..exact.fused import output_settings
from .site import Site

_SUM_BITS = 12
"""The integer bits of the sum of exponentials."""


def _reduced(site: Site, kind: type[Op], x: SSAValue, axis: int) -> SSAValue:
    shape = [1 if index == axis else size for index, size in enumerate(shape_of(x))]
    axes = site.builder.constant(np.array([axis], np.int64))
    return site.builder.emit(kind, [x, axes], tensor_type(shape, dtype_of(x)))


def _without_beta(value: SSAValue) -> tuple[SSAValue, float]:
    if isinstance(op := value.owner, MulOp):
        for x, factor in ((op.a, op.b), (op.b, op.a)):
            beta = constant_value(factor)
            if beta is not None and beta.size == 1 and x.type == value.type:
                return x, float(beta.item())
    return value, 1.0


def softmax(site: Site, op: SoftmaxOp) -> SSAValue:
    logits, beta = _without_beta(op.x)
    (x, quant), y, axis = site.codes(logits), site.y, op.axis % rank_of(op.x)
    is_wide = y.dtype == np.int16
    zero_point, steps = (0, 32768) if is_wide else (integer_range(y.dtype)[0], 256)
    if y.zero_point != zero_point or abs(float(y.scale) * steps - 1) > 1e-3:
        raise Decline(
            f"the target's softmax needs a scale of 1/{steps} and zero point {zero_point}"
        )
    if not 2.0**-26 < beta * float(quant.scale) < (2 if is_wide else np.inf):
        raise Decline("the input's scale is out of the range of the target's softmax")
    if (shape_of(x)[axis] or 0) >= (2**16 if is_wide else 2**_SUM_BITS):
        raise Decline("the sum of so many exponentials could overflow the target's softmax")
    # The highest code stands for the row's maximum, so that every difference has a code.
    signed = np.dtype(f"int{bit_width(y.dtype)}")
    top = np.array(integer_range(signed)[1], signed)
    below = site.builder.emit(
        qint.AddOp,
        [x, _reduced(site, ReduceMaxOp, x, axis)],
        retyped(x, signed),
        b_multiplier=np.array(-1, np.int32),
        zero_point=top,
    )
    differences = all_codes(signed).astype(np.int64) - int(top)
    finish = _by_tables if is_wide else _by_newton
    codes = finish(site, below, differences, beta, quant.scale, axis)
    return site.result(
        qint.RescaleOp, codes, multiplier=np.array(1, np.int32), **output_settings(y)
    )


def _by_newton(
    site: Site, below: SSAValue, differences: Array, beta: float, scale: Array, axis: int
) -> SSAValue:
    whole, shift = split_multiplier(np.array(min(beta * float(scale) * 2**26, fixed.ONE)), 31)
    scaled = differences << 31 - int(shift)
    counts = scaled >= -31 << 26  # Smaller ones do not fit Q5, and count as 0.
    table = fixed.exp_of_negative(fixed.mul_high(scaled * counts, whole), 5) * counts
    powers = site.look_up(below, table.astype(np.int32))
    terms = site.wide(qint.ShiftRightOp, powers, site.int32(_SUM_BITS))
    half, zeros = _normalized(site, _reduced(site, ReduceSumOp, terms, axis))
    start, slope = map(site.int32, fixed.NEWTON_START)
    estimate = site.wide(AddOp, site.wide(qint.MulHighOp, half, slope), start)
    for _ in range(fixed.NEWTON_STEPS):
        product = site.wide(qint.MulHighOp, half, estimate)
        residue = site.builder.emit(SubOp, [site.int32(2**29), product])
        step = site.wide(qint.MulHighOp, estimate, residue)
        estimate = site.wide(AddOp, estimate, site.wide(qint.ShiftLeftOp, step, site.int32(2)))
    reciprocal = site.wide(qint.AddOp, estimate, estimate)  # It saturates just below 1.
    places = site.builder.emit(SubOp, [site.int32(_SUM_BITS + 31 - 8), zeros])
    return site.wide(qint.ShiftRightOp, site.wide(qint.MulHighOp, powers, reciprocal), places)


def _normalized(site: Site, total: SSAValue) -> tuple[SSAValue, SSAValue]:
    """The sum shifted into 2^30..2^31, and its leading zeros."""
    zeros = site.wide(qint.LeadingZerosOp, total)
    return site.wide(qint.ShiftLeftOp, total, site.wide(SubOp, zeros, site.int32(1))), zeros


def _by_tables(
    site: Site, below: SSAValue, differences: Array, beta: float, scale: Array, axis: int
) -> SSAValue:
    """The 16-bit kernel interpolates exp over -10..0, and 1 / (1 + x) over 0..1."""
    real = np.float32 if site.target.softmax == "tflite-micro" else np.float64
    whole, shift = split_multiplier(np.array(float(scale) * beta / (10 / 65535)), 31)
    high = fixed.mul_high(differences << max(31 - int(shift), 0), whole)
    position = np.maximum(fixed.halved(high, max(int(shift) - 31, 0)) + 32767, -32768)
    exp = fixed.knots(np.exp, -10, 0, real)
    powers = site.look_up(below, fixed.between_knots(exp, position).astype(np.int32))
    total, zeros = _normalized(site, _reduced(site, ReduceSumOp, powers, axis))
    fraction = site.builder.emit(
        qint.RescaleOp,
        [total],
        retyped(total, np.int16),
        x_zero_point=np.array(3 << 29, np.int32),
        multiplier=np.array(1, np.int32),
        shift=np.array(14, np.int32),
        rounding="half_up",
    )
    inverse = fixed.knots(lambda x: 1 / (1 + x), 0, 1, real)
    table = fixed.between_knots(inverse, all_codes(np.int16).astype(np.int64))
    product = site.wide(MulOp, powers, site.look_up(fraction, table.astype(np.int32)))
    return site.wide(qint.ShiftRightOp, product, site.builder.emit(SubOp, [site.int32(31), zeros]))
