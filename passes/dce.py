from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.program import bodies, body_ops
from .rewriting import erase_unused


def erase_dead_ops(module: ModuleOp) -> None:
    for body in reversed(bodies(module)):
        erase_unused(body_ops(body))


@dataclass(frozen=True)
class DCE(ModulePass):
    """Erase the ops that no result depends on, also inside branches and loops.

    Functions and their arguments stay. Each random op has a stream of its own, so erasing one does
    not move another's values. The pass is bit-exact.
    """

    name = "dce"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        erase_dead_ops(op)
