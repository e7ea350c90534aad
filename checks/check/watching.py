"""Finding the values that a peer can be made to show without changing the model's outputs.

A further output can stop a fusion, and the fused kernel may be the very thing that is wrong.
"""

from collections import deque
from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ...analysis.judging.verdicts import Failed
from ...analysis.layers.cuts import joints
from ...analysis.layers.split import Values
from ...analysis.layers.steps import Log
from ...dialects.program import output_ports
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array
from ...numerics.distance import is_same
from ...peers.models import CannotAsk, Handover, PeerModel
from ...peers.peer import Peer

_MOST_RUNS = 48
"""For each search. What it has not tried by then stays unwatched."""


class CannotWatch(Exception):
    """The peer gives no further outputs, or no two runs of it agree."""


class ValueExposer:
    """Keeps what it has learnt from one sample for the next."""

    def __init__(self, ends: Sequence[SSAValue], handover: Handover, peer: Peer) -> None:
        self._handover, self._peer = handover, peer
        returned = {port.value for port in output_ports(handover.function)}
        self.candidates = [
            value
            for value in ends
            if value in handover.names and value not in returned and peer.carries(dtype_of(value))
        ]
        self._joints = joints(handover.function)
        self.model: PeerModel = handover.watching(self.candidates)
        """The model with the watched values as outputs."""
        self._watched = self.candidates
        self._inputs: Mapping[str, Array] = {}
        self._outputs: Mapping[str, Array] = {}
        self._seen: Values = {}
        self._failure: Exception | None = None

    def watch(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Values:
        """The peer's own values in a run that gives these `outputs`, which are among them."""
        self._inputs, self._outputs = inputs, outputs
        self._seen = {value: outputs[name] for name, value in self._handover.plain.outputs.items()}
        if not self._watched or self._try(self._watched, self.model):
            return self._seen
        earlier = self._watched
        if self._failure and not self._try(earlier[:1]) and self._failure:
            raise CannotWatch(f"asked for further outputs, {self._failure}")
        if not self._try([], self._handover.plain):
            raise CannotWatch("two runs on the same inputs differ")
        wanted = [value for value in earlier if value in self._joints or isinstance(value, Log)]
        # Few values can all be tried. Of many, those inside fusions would use up the runs.
        return self.add(earlier if 2 * len(earlier) <= _MOST_RUNS else wanted)

    def add(self, values: Sequence[SSAValue]) -> Values:
        """Also watch as many of these as can be. Values of one kind tend to share their fate."""
        kinds: dict[object, list[SSAValue]] = {}
        for value in values:
            users = frozenset(type(use.operation) for use in value.uses)
            kinds.setdefault((type(value.owner), users), []).append(value)
        pending = deque([list(kinds.values())] if kinds else [])
        for _ in range(_MOST_RUNS):
            if not pending:
                break
            groups = pending.popleft()
            if self._try([*self._watched, *(value for group in groups for value in group)]):
                continue
            if len(groups) == 1:
                groups = [[value] for value in groups[0]]
            if half := len(groups) // 2:
                pending += [groups[:half], groups[half:]]
        return self._seen

    def _try(self, values: list[SSAValue], model: PeerModel | None = None) -> bool:
        """Watch just these values from now on, if that changes no output."""
        model, self._failure = model or self._handover.watching(values), None
        try:
            got = self._peer.run(model, self._inputs)
        except (Failed, CannotAsk) as failure:
            self._failure = failure
            return False
        if not all(is_same(got[name], array) for name, array in self._outputs.items()):
            return False
        self._watched, self.model = values, model
        got |= self._outputs  # One copy is enough.
        self._seen = {value: got[name] for name, value in model.outputs.items()}
        return True
