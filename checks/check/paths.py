"""A model without the branches that a sample leaves out, so that a peer can be watched inside."""

from functools import cached_property

from xdsl.ir import Operation, SSAValue

from ...analysis.layers.split import Values
from ...dialects.interfaces import Product, Quantizes
from ...dialects.onnx.control import IfOp
from ...dialects.program import body_ops
from ...errors import Error
from ...interpreter import Routine
from ...peers.models import Handover
from ...peers.peer import Peer
from .watching import ValueExposer


def _is_layer(op: Operation) -> bool:
    return isinstance(op, Product | Quantizes)


class Path:
    """The watched run need only give the same outputs as the user's model, so it may differ so."""

    def __init__(self, handover: Handover, peer: Peer) -> None:
        self.module, self.function = handover.module, handover.function
        self._handover, self._peer = handover, peer
        self._branching = [op for op in handover.removable_ifs() if any(map(_is_layer, op.walk()))]
        self._inner: dict[tuple[str, ...], Path | None] = {}

    @cached_property
    def ends(self) -> dict[SSAValue, None]:
        return dict.fromkeys(self._handover.layer_ends())

    @cached_property
    def exposer(self) -> ValueExposer:
        return ValueExposer(list(self.ends), self._handover, self._peer)

    def own(self, sample: Values) -> Values:
        """A sample of another path's arguments, in their order, as this one's."""
        return dict(zip(self.function.args, sample.values(), strict=True))

    def taken_by(self, sample: Values) -> "Path":
        if not self._branching:
            return self
        conditions = [op.source for op in self._branching]
        found = Routine(body_ops(self.function), conditions)(self.own(sample))
        branches = tuple(IfOp.BODIES[0 if condition.item() else 1] for condition in found)
        if branches not in self._inner:
            self._inner[branches] = self._with_branches(branches)
        inner = self._inner[branches]
        return inner.taken_by(sample) if inner else self

    def _with_branches(self, branches: tuple[str, ...]) -> "Path | None":
        try:
            module = self._handover.with_branches(dict(zip(self._branching, branches, strict=True)))
        except Error:  # The If is then judged as one window.
            return None
        return Path(self._peer.hand_over(module), self._peer)
