from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ..dialects.base import Op
from ..dialects.onnx.control import ScanOp
from ..dialects.program import (
    Port,
    body_ops,
    build_function,
    functions,
    input_ports,
    output_ports,
)
from ..dialects.tflite import STATE
from ..errors import Error
from .rewriting import erase_unused


def _expose(function: FuncOp) -> int:
    """Gives the number of new inputs."""
    inputs, outputs, block = input_ports(function), output_ports(function), function.body.block
    count = 0
    for op in body_ops(function):
        if isinstance(op, ScanOp) and isinstance(op.attributes.pop(STATE, None), UnitAttr):
            for index, first in enumerate(op.operands[: op.carried]):
                op.operands[index] = argument = block.insert_arg(first.type, len(block.args))
                inputs.append(Port(f"state{count}", argument))
                outputs.append(Port(f"next_state{count}", op.results[index]))
                count += 1
                if isinstance(first.owner, Op):
                    erase_unused([first.owner])
    assert block.last_op
    block.erase_op(block.last_op)
    function.body.detach_block(block)
    Rewriter.replace_op(function, build_function(function.sym_name.data, block, inputs, outputs))
    return count


@dataclass(frozen=True)
class ExposeState(ModulePass):
    """Let a caller carry the state of a .tflite file's LSTMs from one run to the next.

    Each LSTM's output state and cell state become further inputs, `state0`, `state1` and so on.
    Their last values become the outputs `next_state0`, `next_state1` and so on.
    """

    name = "expose-state"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not sum(map(_expose, functions(op))):
            raise Error("expose-state: the model has no state")
