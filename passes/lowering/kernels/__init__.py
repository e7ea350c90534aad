"""Float ops that a target computes on codes, with a kernel of its own.

These run before the rest of the lowering, while the dequantizes around the op are still there.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from ....dialects import qint, torch
from ....dialects.base import Op
from ....dialects.onnx import activations as onnx
from ....dialects.onnx.elementwise import SubOp
from ....dialects.onnx.functions import TanhOp
from ....dialects.onnx.normalization import SoftmaxOp
from ....dialects.onnx.reductions import ReduceMeanOp, ReduceSumOp
from ....dialects.onnx.resize import ResizeOp
from ....dialects.traits import Clamps
from ....numerics.rounding import DIRECTED
from ....numerics.targets import Target
from ...fusion.outputs import absorb_quantize, clamp_bounds
from ...rewriting import DECLINED, Builder, Decline, Pattern
from ..back_ends.common import mark
from ..back_ends.grids import activation_range
from . import activations, resize, softmax, sums
from .site import Site, per_tensor

_KERNELS: dict[type[Op], tuple[str, Callable[[Site, Any], SSAValue]]] = {
    SoftmaxOp: ("softmax", softmax.softmax),
    onnx.SigmoidOp: ("logistic", activations.s_curve),
    TanhOp: ("logistic", activations.s_curve),
    onnx.HardSwishOp: ("rectifiers", activations.hard_swish),
    onnx.LeakyReluOp: ("rectifiers", activations.leaky_relu),
    onnx.PReluOp: ("rectifiers", activations.prelu),
    ReduceMeanOp: ("mean", sums.reduce),
    ReduceSumOp: ("mean", sums.reduce),
    SubOp: ("sub", sums.sub),
    ResizeOp: ("resize", resize.bilinear),
}
"""For each op, the target's choice that decides it, and the kernel."""


def has_kernel(target: Target, op: Op) -> bool:
    return type(op) in _KERNELS and getattr(target, _KERNELS[type(op)][0]) != "as-written"


def _mark_table(target: Target, op: qint.LookupOp, builder: Builder) -> None:
    mark(op.result, target, "the table holds the function as written, not the back end's version")


def _by_kernel(target: Target, op: torch.QuantizeOp, builder: Builder) -> SSAValue | None:
    source, clamp = op.x.owner, None
    if isinstance(source, Op) and source.has_trait(Clamps):
        source, clamp = source.operands[0].owner, source
    if not isinstance(source, Op) or type(source) not in _KERNELS:
        return None
    if has_kernel(target, source) and (clamp is None or isinstance(source, SubOp)):
        try:
            if (target.multiplier_bits, target.accumulator_bits) != (31, 32):
                raise Decline("the target's kernel is known only at its usual widths")
            if (
                target.multipliers != "any"
                or target.max_shift is not None
                or target.rounding in DIRECTED
            ):
                raise Decline("the target's kernel needs any multiplier and shift, and must round")
            y = per_tensor(op.quant)
            if clamp:
                low, high = y.clamp_codes(*activation_range(target, y, *clamp_bounds(clamp)))
                y = replace(y, limits=(int(low), int(high)))
            return _KERNELS[type(source)][1](Site(target, builder.like(source), op, y), source)
        except Decline as reason:
            source.attributes[DECLINED] = StringAttr(str(reason))
    codes = absorb_quantize(op, builder)  # Fusion may have left it for a kernel.
    if codes and isinstance(codes.owner, qint.LookupOp) and target.conv != "exact":
        _mark_table(target, codes.owner, builder)
    return codes


def patterns(target: Target) -> dict[type[Op], Pattern]:
    found: dict[type[Op], Pattern] = {torch.QuantizeOp: partial(_by_kernel, target)}
    if target.conv != "exact":
        found[qint.LookupOp] = partial(_mark_table, target)
    return found
