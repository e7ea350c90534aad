from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ..dialects.interfaces import Borrowed
from ..dialects.locations import source_name
from ..dialects.program import bodies, body_ops
from .dce import erase_dead_ops


def _computation(op: Operation, numbers: dict[SSAValue, int]) -> object:
    """Equal for ops that compute the same. `numbers` stand for the values inside their bodies."""

    def body(block: Block) -> object:
        for value in (*block.args, *(result for inner in block.ops for result in inner.results)):
            numbers[value] = len(numbers)
        return block.arg_types, tuple(_computation(inner, numbers) for inner in block.ops)

    return (
        op if isinstance(op, Borrowed) else type(op),
        tuple(numbers.get(value, value) for value in op.operands),
        frozenset(op.properties.items()),
        frozenset(op.attributes.items()),
        op.result_types,
        tuple(body(region.block) for region in op.regions),
    )


def merge_equal_ops(module: ModuleOp) -> None:
    erase_dead_ops(module)
    # Inner bodies come first, so that ops that hold them are compared in their final form.
    for body in reversed(bodies(module)):
        known: dict[object, Operation] = {}
        for op in body_ops(body):
            if (first := known.setdefault(_computation(op, {}), op)) is not op:
                if source_name(op) and not source_name(first):
                    first.location = op.location
                for old, new in zip(op.results, first.results, strict=True):
                    old.replace_all_uses_with(new)
                Rewriter.erase_op(op)


@dataclass(frozen=True)
class CSE(ModulePass):
    """Merge ops of one body that have the same operands, attributes, types and bodies.

    The first stays, with its source name, or else with that of an op merged into it. A borrowed op
    may be random or have state, so it is never merged, and nor is a branch or loop that holds one.
    Unused ops are erased, as in MLIR. The pass is bit-exact.
    """

    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        merge_equal_ops(op)
