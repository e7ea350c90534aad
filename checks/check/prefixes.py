"""A trace from a peer that gives one output: each value is that of the model cut off after it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from xdsl.ir import SSAValue

from ...analysis.judging.verdicts import Failed, Judgement
from ...analysis.layers.cuts import joints
from ...analysis.layers.split import Layer, Values
from ...analysis.layers.steps import Log
from ...dialects.base import Op
from ...dialects.interfaces import Dequantizes
from ...dialects.onnx.borrowed import borrowed_in
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.quantized import DynamicQuantizeLinearOp
from ...dialects.program import values_of
from ...dialects.tensors import FLOATS, dtype_of
from ...numerics.arrays import Array, float_info, is_float
from ...numerics.distance import distance, is_same
from ...peers.models import CannotAsk
from .traces import Links, Trace, is_right

DISAGREES = "the whole model disagrees with its own prefixes"
_PASSED_OVER = "the peer was not asked for it, since another layer is wrong"
_MOST_REFUSALS = 3
"""With no answer among them, the peer is taken to run only the user's model."""
_FEW = 8
"""So many prefixes are compiled without thought of saving some."""
_WIDENINGS, _MOST_WIDENINGS = 2, 8


class Prefixes:
    """Keeps its cuts from one sample to the next, so that the peer keeps the models loaded."""

    def __init__(self, links: Links, on_compile: Callable[[], object]) -> None:
        self.links, self._on_compile = links, on_compile
        self.order = {value: index for index, value in enumerate(values_of(links.function))}
        self.joints = joints(links.function, links.handover.names)
        # A dynamic quantize is three prefixes, and its operand nearly always settles them.
        self.cuts = {
            value
            for value in links.askable
            if value in self.joints and not isinstance(value.owner, DynamicQuantizeLinearOp)
        }
        self.prunes = True
        self.start = 0
        """The cut at which a fault is looked for first."""
        self._refused, self._compiled = set[SSAValue](), set[tuple[SSAValue, bool]]()
        self._has_answered = False
        self._draws = any(op.is_random for op in borrowed_in(links.function))

    @property
    def is_given_up(self) -> bool:
        """Where a model draws random numbers, each prefix may draw others, so no link holds."""
        return self._draws or (not self._has_answered and len(self._refused) >= _MOST_REFUSALS)

    def trace(
        self,
        sample: Values,
        outputs: Values,
        guides: Sequence[Values],
        written: Callable[[], Values],
    ) -> Trace | None:
        """`guides` are targets' values for the sample. `written` fills in what is passed over."""
        if self.is_given_up:
            return None
        (search := _Search(self, sample, outputs, dict(outputs))).run(guides)
        if self.prunes and search.depends_on_readers():
            self.prunes = False
            (search := _Search(self, sample, outputs, dict(outputs))).run(guides)
        return search.trace(written) if self._has_answered else None

    def value(self, value: SSAValue, sample: Values, outputs: Values, prunes: bool) -> Array | None:
        """Codes are asked for through their dequantize, without which a layer may not be fused."""
        for op in (use.operation for use in value.uses if value not in outputs):
            if isinstance(op, Dequantizes) and op.x is value and self._is_inner(op):
                real = self._run(op.result, sample, outputs, prunes)
                if real is not None and (codes := _codes_of(op, real)) is not None:
                    return codes
                break
        return self._run(value, sample, outputs, prunes)

    def _is_inner(self, op: Dequantizes) -> bool:
        result = op.result
        is_named = result in self.order and result in self.links.handover.names
        is_known = op.grid.quantization(constant_value) is not None
        return is_named and is_known and result not in self.links.outputs

    def _run(self, value: SSAValue, sample: Values, outputs: Values, prunes: bool) -> Array | None:
        if value in self._refused or self.is_given_up:
            return None
        if (value, prunes) not in self._compiled:
            self._compiled.add((value, prunes))
            self._on_compile()
        try:
            got = self.links.run(self.links.handover.prefix(value, prunes), sample)[value]
        except (Failed, CannotAsk):
            if not self._has_answered:
                self._refused.add(value)
            return None
        # A device may run the model that it was built for, whichever it is given.
        if not self._has_answered and any(is_same(got, output) for output in outputs.values()):
            return None
        self._has_answered = True
        return got


def _codes_of(op: Dequantizes, real: Array) -> Array | None:
    """If the values lie on the op's grid, and their type tells any two codes apart."""
    if (quant := op.grid.quantization(constant_value)) is None or real.itemsize < 4:
        return None
    if dtype_of(op.x).kind not in "iu" or dtype_of(op.x).itemsize > 2:
        return None
    with suppress(ValueError):  # The peer gave a wrong shape.
        codes = quant.quantize(real)
        off = np.abs(quant.dequantize(codes, real.dtype) - real)
        return codes if (off < np.abs(quant.scale) / 1024).all() else None
    return None


@dataclass
class _Search:
    """Settles one sample's links in order, and stops at a fault if many prefixes remain."""

    prefixes: Prefixes
    sample: Values
    outputs: Values
    seen: Values
    missing: set[SSAValue] = field(default_factory=set[SSAValue])
    settled: dict[SSAValue, tuple[Layer, Judgement]] = field(
        default_factory=dict[SSAValue, tuple[Layer, Judgement]]
    )

    def run(self, guides: Sequence[Values]) -> None:
        ends = sorted({*self.prefixes.cuts, *self.outputs}, key=self.prefixes.order.__getitem__)
        start = self.prefixes.start
        if guides and len(ends) > 2 * _FEW:
            start = bisect_left(ends, True, key=lambda end: self._departs(end, guides))
        self.prefixes.start = start
        if start and self._finds_fault(ends[start : start + _FEW // 2], most_left=-1):
            return
        self._finds_fault(ends, most_left=_FEW)

    def _departs(self, end: SSAValue, guides: Sequence[Values]) -> bool:
        """Up to its first fault, a peer often has some target's bits."""
        return not self._ask(end) or not any(
            end in guide and is_same(guide[end], self.seen[end]) for guide in guides
        )

    def _finds_fault(self, ends: Sequence[SSAValue], most_left: int) -> bool:
        for index, end in enumerate(ends, 1):
            if self._ask(end):
                self._settle(end)
            if len(ends) - index > most_left and self._faults():
                return True
        return False

    def _faults(self) -> list[SSAValue]:
        """A wrong result counts once a longer prefix builds on it, or if it is an output."""
        read = {value for layer, _ in self.settled.values() for value in layer.reads}
        return [x for x in self._wrong() if x in read or x in self.outputs]

    def _wrong(self) -> list[SSAValue]:
        wrong = (end for end, (_, found) in self.settled.items() if found.verdict == "wrong")
        return sorted(wrong, key=self.prefixes.order.__getitem__)

    def _ask(self, value: SSAValue) -> bool:
        if value not in self.seen and value not in self.sample and value not in self.missing:
            got = self.prefixes.value(value, self.sample, self.outputs, self.prefixes.prunes)
            if got is None:
                self.missing.add(value)
            else:
                self.seen[value] = got
        return value not in self.missing

    def _link(self, end: SSAValue, without: set[SSAValue]) -> tuple[Layer, Judgement]:
        links = self.prefixes.links
        while True:
            layer = links.up_to(end, self.prefixes.cuts - self.missing - without)
            if all(map(self._ask, layer.reads)):
                break
        for op in (op for op in layer.source.ops if op.regions):
            for value in links.askable:
                if value.owner is op or (
                    isinstance(value, Log) and op.is_ancestor(value.logged.owner)
                ):
                    self._ask(value)
        return layer, links.judge(layer, self.seen, self.sample)

    def _settle(self, end: SSAValue) -> None:
        """Halve a window that is not right, until it is or nothing in it can be asked for."""
        while end not in self.settled and not self.prefixes.is_given_up:
            layer, judgement = self._link(end, set())
            if not is_right(judgement) and (middle := self._middle(layer)):
                self.prefixes.cuts.update(middle)
                for value in [value for value in middle if self._ask(value)]:
                    self._settle(value)
            else:
                self.settled[end] = self._widened(layer, judgement)

    def _middle(self, layer: Layer) -> list[SSAValue]:
        """The results of an op in the middle of a window. A joint is best, and a size worst."""
        prefixes, last = self.prefixes, layer.source.output
        free = [x for x in prefixes.links.askable if x not in prefixes.cuts]
        inside = [x for x in free if x.owner in layer.source.op_set and x is not last]
        pool = [x for x in inside if x in prefixes.joints]
        pool = pool or [x for x in inside if FLOATS.accepts(dtype_of(x))] or inside
        return [x for x in inside if x.owner is pool[len(pool) // 2].owner]

    def _widened(self, layer: Layer, judgement: Judgement) -> tuple[Layer, Judgement]:
        """A longer prefix may fuse across the link's start, and so round otherwise there."""
        end, wider, without = layer.source.output, layer, set[SSAValue]()
        if judgement.verdict != "wrong" or any(op.regions for op in layer.source.ops):
            return layer, judgement
        is_slight = self._is_slight(layer)
        for _ in range(_MOST_WIDENINGS if is_slight else _WIDENINGS):
            if not (starts := wider.reads & self.prefixes.cuts):
                break
            without |= starts
            wider, found = self._link(end, without)
            if is_right(found) or (is_slight and found.verdict == "unjudged"):
                return wider, found
        return layer, judgement

    def _is_slight(self, layer: Layer) -> bool:
        """Whether a float result keeps half of its digits."""
        got, written = self.seen[layer.source.output], layer.source.result(self.seen | self.sample)
        if not is_float(got.dtype) or got.shape != written.shape:
            return False
        error = distance(got, written).error
        return error is not None and error**2 < float(float_info(got.dtype).eps)

    def depends_on_readers(self) -> bool:
        """Whether the first fault's values change when the ops after them stay in the model.

        A peer may fuse a layer only if its result has one reader.
        """
        for end in [x for x in self._faults() if x not in self.outputs][:1]:
            for value in (end, *(self.settled[end][0].reads & self.prefixes.cuts)):
                got = self.prefixes.value(value, self.sample, self.outputs, prunes=False)
                if got is not None and not is_same(got, self.seen[value]):
                    return True
        return False

    def _disagrees(self, port: SSAValue) -> bool:
        """Whether the output is not what the longest prefixes lead to."""
        layer, judgement = self.settled.get(port, (None, None))
        if layer and judgement and judgement.verdict == "wrong" and _only_dequantizes(layer):
            op = port.owner
            return isinstance(op, Dequantizes) and _codes_of(op, self.outputs[port]) is not None
        got = self.prefixes.value(port, self.sample, self.outputs, self.prefixes.prunes)
        return got is not None and not is_same(got, self.outputs[port])

    def trace(self, written: Callable[[], Values]) -> Trace:
        faults, links = self._faults(), self.prefixes.links
        known = written() | self.seen if faults else self.seen
        unused = set(self._wrong()) - set(faults)
        cuts = {x for x in self.prefixes.cuts - self.missing - unused if x in known}
        layers, gaps = list[Layer](), dict[SSAValue, str]()
        for layer in links.between(cuts):
            end = layer.source.output
            layers.append(self.settled[end][0] if end in self.settled else layer)
            if end not in self.settled:
                gaps[end] = _PASSED_OVER
        if faults and any(map(self._disagrees, self.outputs)):
            gaps |= dict.fromkeys([*gaps, *faults], DISAGREES)
        return Trace("prefixes", layers, {x: known[x] for x in (*cuts, *self.seen)}, gaps)


def _only_dequantizes(layer: Layer) -> bool:
    ops: list[Op] = [op for op in layer.source.ops if op.operands]
    return len(ops) == 1 and isinstance(ops[0], Dequantizes)
