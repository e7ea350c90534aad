"""DynamicQuantizeLinear: one pass finds the grid, and the map kernel quantizes."""

from collections.abc import Callable

import numpy as np

from ...dialects.onnx.quantized import DynamicQuantizeLinearOp
from .chains import Chain
from .ir import Code, type_of
from .jit import Processor
from .plan import Plan, all_of, is_channels_last


def _write_grid(code: Code, processor: Processor) -> None:
    """As `numerics.dynamic_grid`. Where that refuses the values, this raises a flag."""
    # The largest bits are those of the highest float if they are signed, and else of the lowest.
    # NaN beats both.
    highest = code.variable(code.constant(0, type_of(np.int32)))
    lowest = code.variable(code.constant(2**31, type_of(np.uint32)))
    with code.loop(0, code.size("count")) as i:
        for end in (highest, lowest):
            end.set(end.value.at_least(code.array("x", end.cell.dtype)[i]))
    low, high = lowest.value.view(np.float32), highest.value.view(np.float32)
    scale = low.like(1).where(low >= high, (high - low) / 255)
    code.array("scale", np.float32)[0] = scale
    zero_point = (low / scale * -1).call("roundeven").at_most(255)
    code.array("zero_point", np.uint8)[0] = zero_point.to(np.int32).to(np.uint8)
    with code.when(scale.where(scale < np.inf, 0).view(np.int32) < 1):
        code.array("refused", np.uint8)[0] = code.constant(1, type_of(np.uint8))


def quantizer(op: DynamicQuantizeLinearOp) -> Callable[[Plan], None]:
    codes, scale, zero_point = op.results
    ends = np.array(0, np.float32), np.array(255, np.float32)
    chain = Chain({codes: ("quantize", ("divide", op.x, scale), zero_point, *ends)})

    def plan_quantize(plan: Plan) -> None:
        x = plan.operand(op.x, op.x in plan.results and is_channels_last(plan.results[op.x]))
        job = plan.kernel(_write_grid).bind(
            1,
            count=x.size,
            x=all_of(x),
            scale=all_of(plan.result(scale)),
            zero_point=all_of(plan.result(zero_point)),
            refused=all_of(plan.refused),
        )
        plan.actions.append(job)
        chain.plan(plan)

    return plan_quantize
