"""The forms that were compared with PyTorch's quantized engines."""

import numpy as np

from ....dialects import torch
from ....dialects.shared import Pooling
from ....dialects.tensors import shape_of
from .forms import Form
from .rows import BYTES, INT8, NEAREST, UINT8, Condition, Row


def _has_clear_bounds(form: Form) -> bool:
    """PyTorch finds a bound's code in float32."""
    op = form.op
    assert isinstance(op, torch.Fused) and form.y
    bounds = [bound for bound in (op.min, op.max) if np.isfinite(bound)]
    steps = np.array(bounds) / form.y.real_scale.item()
    return bool(((np.abs(steps % 1 - 0.5) > 1e-3) | (np.abs(steps) > 256)).all())


def _is_relu_at_most(form: Form) -> bool:
    """QNNPACK's clamp mixes up the elements of a channels-last tensor, even if it changes none."""
    op = form.op
    assert isinstance(op, torch.Fused)
    return op.min in (0, -np.inf) and op.max == np.inf


def _pads_evenly(form: Form) -> bool:
    op = form.op
    assert isinstance(op, Pooling)
    half = len(op.pads) // 2
    return op.pads[:half] == op.pads[half:] and not op.auto_pad.startswith("SAME")


def _shows_granularity(form: Form) -> bool:
    """fbgemm rounds a bias by whether the weights are per-channel, which one scale cannot tell."""
    op = form.op
    assert isinstance(op, torch.Weighted)
    return not op.bias or shape_of(op.w)[0 if form.name == "conv" else -1] != 1


# PyTorch takes a lone pixel for channels-last, and mixes up its copies.
_PIXELS = Condition("a single pixel", lambda form: set(shape_of(form.op.operands[0])[2:]) != {1})
_EVEN = (Condition("uneven or automatic padding", _pads_evenly),)
_WEIGHTS = ("per-channel weights", "weight zero point", "per-channel zero points")
_LAYER = (*_WEIGHTS, "float bias", "clamp")
_CONV = (*_LAYER, "depthwise", "grouped", "dilated", "1-D", "3-D")
_WINDOW = ("padded", "ceil_mode")


def _table(clamps: Condition, pools: tuple[str, ...], *products: Condition) -> tuple[Row, ...]:
    return (
        Row("quantize", BYTES, options=("per-channel activations",)),
        Row("quantize", BYTES, options=("reciprocal",)),
        Row("dequantize", BYTES, options=("per-channel activations",)),
        # No new grid: a concatenation rounds it in one of two ways, by the memory layout.
        Row("requantize", UINT8, options=("clamp",), when=(clamps,)),
        Row("conv", UINT8, INT8, _CONV, (clamps, *products)),
        Row("matmul", UINT8, INT8, _LAYER, (clamps, *products)),
        Row("add", UINT8, options=("broadcast", "clamp"), when=(clamps,)),
        Row("mul", UINT8, options=("broadcast", "clamp"), when=(clamps,)),
        Row("average_pool", UINT8, (), (*pools, "global", "count_include_pad"), _EVEN),
        Row("MaxPool", UINT8, (), (*_WINDOW, "dilated", "1-D"), _EVEN),
        Row("Resize", UINT8, when=(NEAREST, _PIXELS)),
    )


_FBGEMM = _table(
    Condition("a bound halfway between two codes", _has_clear_bounds),
    _WINDOW,
    Condition("a bias and one output channel", _shows_granularity),
)
_QNNPACK = _table(Condition("a clamp other than a Relu", _is_relu_at_most), ("padded",))
TABLES = {"fbgemm": _FBGEMM, "fbgemm-avx2": _FBGEMM, "qnnpack": _QNNPACK}
