"""Which branches and loop bodies the inputs have reached."""

from collections.abc import Iterator, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from ...dialects.base import Op
from ...dialects.interfaces import HasGrids
from ...dialects.onnx.control import ControlFlow, IfOp
from ...dialects.program import block_of, body_ops, returned_values, varying_values
from ...interpreter import ArrayControl, Routine
from ...interpreter.registry import Kernel, prepare
from ...numerics.arrays import Array
from ..layers.split import Values
from .kinds import Kinds


class Reach(ArrayControl):
    """Which bodies of a function's control flow have run."""

    def __init__(self, function: FuncOp) -> None:
        super().__init__()
        self._function = function
        self.missing = dict(_needed_bodies(block_of(function)))
        """Those that have not, each with its op."""

    def add(self, values: Values) -> None:
        if self.missing:
            self.call(block_of(self._function), [values[x] for x in self._function.args], False)

    def call(self, body: Block, arguments: Sequence[Array], gives: bool = True) -> list[Array]:
        def engine(op: Op) -> Kernel:
            if isinstance(op, ControlFlow):
                return lambda *operands: tuple(self.run(op, operands))
            return prepare(op)

        self.missing.pop(body, None)
        ops = body_ops(body)
        wanted = returned_values(body) if gives else [op.result for op in ops if op.regions]
        return Routine(ops, wanted, engine)(dict(zip(body.args, arguments, strict=True)))


def _needed_bodies(body: Block) -> Iterator[tuple[Block, ControlFlow]]:
    """Not those that constants rule out, nor a branch without weights that sizes choose."""
    if not (ops := [op for op in body_ops(body) if isinstance(op, ControlFlow)]):
        return
    by_values, by_sizes = Kinds(body).varying, set(varying_values(body))
    for op in ops:
        deciding = op.operands[: op.first_captured]
        for inner in op.bodies:
            has_layers = any(isinstance(x, HasGrids) for x in inner.walk())
            if not (by_sizes if has_layers else by_values).isdisjoint(deciding):
                yield inner, op
                yield from _needed_bodies(inner)
            elif not isinstance(op, IfOp):
                yield from _needed_bodies(inner)
