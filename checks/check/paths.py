"""A model without the branches that a sample leaves out, so that a peer can be watched inside."""

from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...analysis.layers.cuts import layer_ends, varying_values
from ...analysis.layers.split import Values
from ...dialects.onnx.control import IfOp
from ...dialects.program import body_ops, entry
from ...dialects.traits import Product, Quantizes
from ...errors import Error
from ...interpreter import Routine
from ...peers.models import Handover
from ...peers.process import Peer
from ...peers.tflite_models import TfliteHandover
from .watching import Watcher


def _is_layer(op: Operation) -> bool:
    return op.has_trait(Product) or op.has_trait(Quantizes)


class Path:
    """The watched run need only give the same outputs as the user's model, so it may differ so."""

    def __init__(self, module: ModuleOp, handover: Handover | TfliteHandover, peer: Peer) -> None:
        self.module, self.function = module, entry(module)
        self._handover, self._peer = handover, peer
        self._branching = [
            op
            for op in body_ops(self.function)
            if isinstance(op, IfOp)
            and isinstance(handover, Handover)
            and op.result in handover.names
            and any(map(_is_layer, op.walk()))
        ]
        self._inner: dict[tuple[str, ...], Path | None] = {}

    @cached_property
    def ends(self) -> dict[SSAValue, None]:
        """In a .tflite file each operator is a layer, whatever ops qopt has read it as."""
        if isinstance(self._handover, Handover):
            return dict.fromkeys(layer_ends(self.function))
        computed = varying_values(self.function)[len(self.function.args) :]
        return dict.fromkeys(value for value in computed if value in self._handover.names)

    @cached_property
    def watcher(self) -> Watcher:
        return Watcher(self.function, list(self.ends), self._handover, self._peer)

    def own(self, sample: Values) -> Values:
        """A sample of another path's arguments, in their order, as this one's."""
        return dict(zip(self.function.args, sample.values(), strict=True))

    def taken_by(self, sample: Values) -> "Path":
        if not self._branching:
            return self
        conditions = [op.operands[0] for op in self._branching]
        found = Routine(body_ops(self.function), conditions)(self.own(sample))
        branches = tuple(IfOp.BODIES[0 if condition.item() else 1] for condition in found)
        if branches not in self._inner:
            self._inner[branches] = self._with_branches(branches)
        inner = self._inner[branches]
        return inner.taken_by(sample) if inner else self

    def _with_branches(self, branches: tuple[str, ...]) -> "Path | None":
        from ...formats import load
        from ...formats.onnx.branches import with_branches

        assert isinstance(self._handover, Handover)
        names = (self._handover.names[op.result] for op in self._branching)
        try:
            module = load(
                with_branches(self._handover.model, dict(zip(names, branches, strict=True)))
            )
        except Error:  # The If is then judged as one window.
            return None
        return Path(module, Handover(module), self._peer)
