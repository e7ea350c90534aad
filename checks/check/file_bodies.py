"""Logs of the source's bodies, from the values that a file's bodies have when qopt runs them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from xdsl.ir import Block, SSAValue

from ...analysis.judging.peer_reference import ordinary, root_mean_square
from ...analysis.layers.split import Slice, Values
from ...analysis.layers.steps import Log, ends_in
from ...dialects.base import Op
from ...dialects.containers import is_container
from ...dialects.locations import source_name
from ...dialects.onnx.control import ControlFlow, IfOp
from ...dialects.program import body_ops, varying_values
from ...dialects.tensors import dtype_of
from ...dialects.terminator import yielded
from ...errors import Error
from ...interpreter import ArrayControl, Routine, evaluate
from ...numerics.arrays import Array
from ...numerics.distance import differs, is_same

_FARTHEST = 0.5
"""Of its spread: a value that is further from the source's is another one."""


def file_logs(pairs: Iterable[tuple[Slice, Slice]], seen: Values, arrays: Values) -> Values:
    """For layers and their counterparts. `seen` and `arrays` hold what each of the two reads."""
    logs, done = Values(), set[Op]()
    for ours, theirs in pairs:
        own, other = ([op for op in x.ops if isinstance(op, ControlFlow)] for x in (ours, theirs))
        if len(own) != len(other) or type(ours.output.owner) is not type(theirs.output.owner):
            continue
        for op, their_op in (pair for pair in zip(own, other, strict=True) if pair[0] not in done):
            done.add(op)
            with suppress(Error):
                given = Routine(theirs.ops, their_op.operands)(
                    {x: arrays[x] for x in theirs.inputs}
                )
                logs.update(_logs(op, ours.run(seen, op.operands), their_op, given))
    return logs


def _logs(
    op: ControlFlow, operands: Sequence[Array], their_op: ControlFlow, given: Sequence[Array]
) -> Iterator[tuple[Log, Array]]:
    ours, theirs, first = _Recorder(), _Recorder(), op.first_captured
    is_alike = type(op) is type(their_op) and first == their_op.first_captured
    if not is_alike or not all(map(is_same, operands[:first], given)):
        return  # The file has built it another way.
    theirs.run(their_op, given)
    if isinstance(op, IfOp):
        ours.run(op, operands)
    else:  # Each run starts as the file's did, so that the two stay close.
        runs, body = theirs.arguments[their_op.bodies[0]], op.bodies[0]
        for arguments in runs:
            ours.call(body, [*arguments[:first], *operands[first:]])
    own, other = ours.logs(), theirs.logs()
    named = dict(_named_results(op, their_op))
    for end in ends_in(op):
        if isinstance(end.owner, Op) and not ours.arguments.get(end.owner.parent_block()):
            yield Log(end), np.zeros(0, dtype_of(end))
        elif end in own:
            found = named.get(end) or _counterpart(own[end], own, other)
            if found and found in other and other[found].size == own[end].size:
                yield Log(end), other[found]


def _named_results(op: ControlFlow, other: ControlFlow) -> Iterator[tuple[SSAValue, SSAValue]]:
    """What two bodies yield in one place and under one name is one value, however they differ."""
    for body, their_body in zip(op.bodies, other.bodies, strict=True):
        for a, b in zip(yielded(body), yielded(their_body), strict=False):
            ours, theirs = (isinstance(x.owner, Op) and source_name(x.owner) for x in (a, b))
            if ours and ours == theirs and a.type == b.type:
                yield a, b


def _counterpart(log: Array, own: Values, other: Values) -> SSAValue | None:
    """The file's nearest value, unless that is nearer to another of the source's."""
    gaps = {value: _gap(log, array) for value, array in other.items()}
    found = min(gaps, key=gaps.__getitem__, default=None)
    real = log[ordinary(log.astype(np.float64))].astype(np.float64)
    if found is None or gaps[found] > _FARTHEST * (real.std() if real.size else 0):
        return None
    return None if any(_gap(x, other[found]) < gaps[found] for x in own.values()) else found


def _gap(a: Array, b: Array) -> float:
    if a.dtype != b.dtype or a.size != b.size:
        return np.inf
    gaps = np.where(differs(a, b), a.astype(np.float64) - b.astype(np.float64), 0)
    return root_mean_square(np.where(np.isnan(gaps), np.inf, gaps))


class _Recorder(ArrayControl):
    def __init__(self) -> None:
        super().__init__()
        self.arguments = defaultdict[Block | None, list[Sequence[Array]]](list)
        self._values = defaultdict[SSAValue, list[Array]](list)

    def call(self, body: Block, arguments: Sequence[Array]) -> list[Array]:
        self.arguments[body].append(arguments)
        values: Values = dict(zip(body.args, arguments, strict=True))
        for op in body_ops(body):
            if isinstance(op, ControlFlow):
                results = self.run(op, [values[x] for x in op.operands])
            else:
                results = evaluate(op, [x and values[x] for x in op.inputs])
            values.update(zip(op.results, results, strict=True))
        for value in varying_values(body)[len(arguments) :]:
            if not is_container(value):
                self._values[value].append(values[value].ravel())
        return [values[value] for value in yielded(body)]

    def logs(self) -> Values:
        return {value: np.concatenate(arrays) for value, arrays in self._values.items()}
