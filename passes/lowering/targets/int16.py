"""Products of 16-bit activations, which LiteRT sums in 64 bits unless the bias has 32."""

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint, torch
from ....dialects.onnx.constant import constant_value
from ....dialects.tensors import dtype_of, rank_of
from ....numerics.arrays import collapse
from ....numerics.fixed_point import short_multiplier
from ....numerics.targets import Target
from ...rewriting import Builder
from ..exact import fused
from ..exact.sums import unless_zero
from .common import Unknown, f32, mark, rescale, result_grid
from .products import lower_weighted


def lower_product(target: Target, formula: str, op: torch.Weighted, builder: Builder) -> SSAValue:
    is_matmul = isinstance(op, torch.MatMulOp)
    if is_matmul and target.batch_matmul == "conv" and rank_of(op.w) > 2:
        formula = target.conv
    if target.activations != "16x8":
        return lower_weighted(target, formula, op, builder)
    if dtype_of(op.x) != np.int16:
        result = lower_weighted(target, formula, op, builder)
        if (dtype_of(op.x) == np.uint8) != (dtype_of(op.w) == np.uint8):
            mark(result, target, "it has no kernel that mixes signed and unsigned codes")
        return result
    quant = result_grid(op)
    if op.x_quant.zero_point.any() or op.w_quant.zero_point.any() or quant.dtype != np.int16:
        raise Unknown("its 16-bit products take no zero point, and give 16 bits")
    if op.bias_quant and op.bias_quant.dtype == np.int32:
        result = lower_weighted(target, formula, op, builder)
        if isinstance(op, torch.ConvOp) and (op.transposed or op.group > 1):
            mark(result, target, "this kernel may need a 64-bit bias with 16-bit activations")
        return result
    if target.has_own_widths:
        return mark(lower_weighted(target, formula, op, builder), target, "it has no 64-bit sums")
    sums, x_scale, w_scale = fused.factors(op, builder)
    steps = constant_value(op.bias) if op.bias else np.array(0)
    on_grid = not op.bias or (
        op.bias_quant
        and not op.bias_quant.zero_point.any()
        and np.allclose(op.bias_quant.real_scale, x_scale * w_scale, rtol=0.01, atol=0)
    )
    if steps is None or not on_grid or getattr(op, "alpha", 1) != 1:
        raise Unknown("its 16-bit products need a constant bias on the accumulator's grid")
    total = sums.emit(builder, np.int64, unless_zero(builder, collapse(steps.astype(np.int64))))
    if formula != "fixed-twice":
        return rescale(target, formula, op, builder, total, (x_scale, w_scale))
    whole, shift = short_multiplier(np.asarray(x_scale * w_scale / f32(quant.scale)))
    if (shift < 8).any():
        raise Unknown("its multiplier is too large for a 64-bit product")
    settings = fused.output_settings(quant, op.min, op.max) | {"rounding": "half_up"}
    settings |= {"multiplier": collapse(whole), "shift": collapse(shift)}
    return builder.emit(qint.RescaleOp, [total], op.result.type, **settings)
