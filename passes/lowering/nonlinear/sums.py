"""Mean, sum and sub."""

import math

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint, torch
from ....dialects.onnx.elementwise import CastOp, SubOp
from ....dialects.onnx.reductions import ReduceMeanOp, ReduceSumOp, Reduction
from ....dialects.tensors import rank_of, retyped, shape_of
from ....numerics.arrays import bit_width
from ...rewriting import Decline, optional_constant
from ..exact.fused import nonzero, output_settings
from ..targets.sums import add_by_rescales
from .site import Site


def reduce(site: Site, op: Reduction) -> SSAValue:
    """The sum, rescaled. A mean's count is divided into the multiplier, which truncates."""
    x, quant = site.codes(op.x)
    given, rank = optional_constant(op.axes, "the list of axes"), rank_of(x)
    axes = {axis % rank for axis in given.ravel().tolist()} if given is not None else set[int]()
    sizes = [shape_of(x)[axis] for axis in axes or range(0 if op.noop_with_empty_axes else rank)]
    count = math.prod(size or 0 for size in sizes)
    if not 0 < count < 2 ** (31 - bit_width(quant.dtype)) + 1:
        raise Decline("the number of its terms is not known, or too large for an int32 sum")
    settings = site.twice(quant.real_scale / site.y.real_scale)
    if isinstance(op, ReduceMeanOp):
        more = min(count.bit_length() - 1, 62 - int(settings["shift"]))
        settings["multiplier"] = np.array((int(settings["multiplier"]) << more) // count, np.int32)
        settings["shift"] = np.asarray(settings["shift"] + more)
    operands = [site.wide(CastOp, x), op.axes]
    total = site.builder.emit(ReduceSumOp, operands, retyped(op.result, np.int32), **op.settings())
    zero_point = nonzero(np.array(int(quant.zero_point) * count, np.int32))
    settings |= output_settings(site.y)
    return site.result(qint.RescaleOp, total, x_zero_point=zero_point, **settings)


def sub(site: Site, op: SubOp) -> SSAValue:
    a, b = site.codes(op.a), site.codes(op.b)
    grids = {"a_quant": a.quant, "b_quant": b.quant, "y_quant": site.y}
    add = torch.AddOp.of([a.value, b.value], site.quantize.result.type, **grids)
    site.builder.insert(add)  # It only describes the operands, and is erased as unused.
    return add_by_rescales(site.target, site.target.sub, add, site.builder, sign=-1)
