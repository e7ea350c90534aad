"""Proofs about sums of products. A rule gives `None` only if no input can cause its fault."""

import numpy as np

from ...dialects import qint
from ...dialects.locations import label
from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of, shape_of
from ...interpreter.sliding import filter_matrix, forward_weight
from ...numerics.accumulators import centred, centred_range, saturating_pairs, sum_range
from ...numerics.arrays import Array, along, bit_width, integer_range
from ...numerics.targets import Target
from ...numerics.windows import output_major
from ...passes.lowering.sums import Sums
from .findings import Finding, Severity, worst_of

_USUAL_BITS = 32
_LONG_SUM = 2**15
_NARROWER = (
    "Use fewer bits for the weights or the activations, a larger weight scale, shorter sums, or a "
    "back end with a wider accumulator."
)


def _extremes(op: qint.Accumulating) -> tuple[Array, Array, bool]:
    """The least and the greatest sum of products, and whether some input is known to give them."""
    x_zero, w_zero = (
        constant_value(value) if value else np.array(0)
        for value in (op.x_zero_point, op.w_zero_point)
    )
    if (w := constant_value(op.w)) is None or w_zero is None:
        high = np.array(Sums(op, op.x, op.w, op.x_zero_point, op.w_zero_point).bound())
        low, reached = -high, False
    else:
        x_range = centred_range(dtype_of(op.x), x_zero)
        reached = x_zero is not None and np.unique(x_zero).size == 1
        if isinstance(op, qint.ConvOp):
            w = centred(output_major(w, op.group, op.transposed), along(w_zero, 0, w.ndim))
            ends = sum_range(w, tuple(range(1, w.ndim)), x_range)
            low, high = (along(end, 1, w.ndim) for end in ends)
            reached = reached and _uses_whole_kernel(op)
        else:
            ends = sum_range(centred(w, w_zero), max(w.ndim - 2, 0), x_range)
            low, high = (np.expand_dims(end, -2) if w.ndim > 2 else end for end in ends)
    return low, high, reached


def _uses_whole_kernel(op: qint.ConvOp) -> bool:
    """Whether some output is sure to have no weight on the padding."""
    kernel = [size or 1 for size in shape_of(op.w)[2:]]
    ones = (1,) * len(kernel)
    strides, dilations = op.strides or ones, op.dilations or ones
    if op.transposed and max(strides, default=1) > 1:
        return False
    is_padded = any(op.pads) or op.auto_pad.startswith("SAME")
    return all(
        size is None or size >= (taps - 1) * dilation + (stride if is_padded else 1)
        for size, taps, stride, dilation in zip(
            shape_of(op.x)[2:], kernel, strides, dilations, strict=True
        )
    )


def _open_length(op: qint.MatMulOp, bits: int) -> Finding:
    terms = 2 ** (bits - 1) - 1
    for codes, zero in ((op.x, op.x_zero_point), (op.w, op.w_zero_point)):
        ends = centred_range(dtype_of(codes), constant_value(zero) if zero else np.array(0))
        terms //= max(map(abs, ends))
    detail = f"the sum's length is known only at run time; {bits} bits hold any {terms} products"
    severity: Severity = "info" if terms >= _LONG_SUM else "warning"
    return Finding("accumulator-overflow", severity, label(op), detail, _NARROWER)


def accumulator_overflow(op: qint.Accumulating) -> Finding | None:
    used = op.bits or bit_width(dtype_of(op.result))
    bits = op.bits or _USUAL_BITS
    if isinstance(op, qint.MatMulOp) and {shape_of(op.x)[-1], shape_of(op.w)[-2:][0]} == {None}:
        return _open_length(op, bits)
    low, high, reached = _extremes(op)
    products = np.maximum(high, -1 - low)
    if (bias := constant_value(op.bias) if op.bias else np.array(0)) is None:
        least, most = integer_range(np.int32)
        low, high, reached = low + least, high + most, False
    else:
        low, high = low + bias, high + bias
    magnitude = np.maximum(high, -1 - low)
    if not (magnitude >= 2 ** (bits - 1)).any():
        return None
    place, (extreme, largest) = worst_of(
        magnitude, np.where(magnitude == high, high, low), magnitude
    )
    needed = largest.bit_length() + 1
    claim = "some input codes give a sum of" if reached else "nothing rules out a sum of"
    detail = f"{place}{claim} {extreme}, which needs {needed} bits"
    wraps = needed > used
    fate = "saturates" if op.saturates else "wraps"
    detail += f" and {fate} at {used}" if wraps else f"; qopt uses {used}, but {bits} would wrap"
    if products.max() < 2 ** (bits - 1):
        # Quantizers do this to the dead channels of models that are otherwise sound.
        advice = "The bias leaves the sums too little room. Give these weights a larger scale."
        return Finding("accumulator-overflow", "warning", label(op), detail, advice)
    severity: Severity = "error" if wraps and reached else "warning"
    return Finding("accumulator-overflow", severity, label(op), detail, _NARROWER)


def pair_saturation(op: qint.Accumulating, saturating: Target, chosen: Target) -> Finding | None:
    if (w := constant_value(op.w)) is None:
        detail = "both factors are known only at run time, so pairs of products may saturate int16"
    else:
        if isinstance(op, qint.ConvOp):
            w = filter_matrix(forward_weight(w, op.group, op.window), op.group)
        pairs = saturating_pairs(np.moveaxis(w, max(w.ndim - 2, 0), 0))
        if not pairs.any():
            return None
        detail = f"{pairs.sum()} of {pairs.size} pairs of weights saturate int16 for large inputs"
    advice = (
        f"This happens on {saturating.name}. Quantize weights to 7 bits (reduce_range) or to "
        "uint8, or set onnxruntime's session.x64quantprecision=1. To see the harm on your data, "
        "run qopt check with that target."
    )
    severity: Severity = "warning" if saturating == chosen else "info"
    return Finding("pair-saturation", severity, label(op), detail, advice)
