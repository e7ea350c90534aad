from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import torch
from .channels import per_output_channel
from .rewriting import Builder, sweep


def _broadcast(op: torch.ConvOp, builder: Builder) -> SSAValue | None:
    if op.x_quant.scale.size == 1 and (op.w_quant.is_per_tensor or op.per_output):
        return None
    x_quant, w_quant = per_output_channel(op)
    changes = {"x_quant": x_quant, "w_quant": w_quant, "per_output": True}
    return builder.emit(torch.ConvOp, op.inputs, op.result.type, **op.settings() | changes)


@dataclass(frozen=True)
class BroadcastGroupScales(ModulePass):
    """Give each per-channel convolution one weight scale and zero point for each output channel.

    A forward convolution has that already, whatever its group count. A transposed one has a scale
    for each output of a group, which is repeated for every group, or one for each input channel.
    Per-channel activation scales are multiplied into the weight's, exactly, where each output reads
    only one of them, as in a depthwise convolution with any multiplier. Per-tensor parameters are
    left as they are. The pass declines where a scale varies within one output's sum, and never
    changes a real value.
    """

    name = "broadcast-group-scales"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, {torch.ConvOp: _broadcast})
