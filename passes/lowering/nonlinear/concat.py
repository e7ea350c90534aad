"""LiteRT's concatenation of uint8 codes on different grids."""

import numpy as np
from xdsl.ir import SSAValue

from ....dialects.onnx.movement import ConcatOp
from ....numerics.arrays import all_codes
from ....numerics.rounding import round_float
from ...rewriting import Decline
from ..targets.common import f32
from .site import Site


def concat(site: Site, op: ConcatOp) -> SSAValue:
    parts: list[SSAValue] = []
    for x, quant in map(site.codes, op.operands):
        if quant.same_grid(site.y) and not site.y.limits:
            parts.append(x)
            continue
        if quant.dtype != np.uint8:
            raise Decline("the target's concatenation changes the grid of uint8 codes only")
        ratio = quant.scale * (1 / site.y.scale)
        steps = f32(all_codes(quant.dtype)) * ratio - f32(quant.zero_point) * ratio
        parts.append(site.tabled(x, round_float(steps, "half_away")))
    return site.result(ConcatOp, *parts, axis=op.axis)
