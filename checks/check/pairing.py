"""Which of a file's values stands for which of the source's so far, and the evidence for more."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.alignment import View
from ...analysis.judging.allowances import Allowances
from ...analysis.judging.verdicts import Verdict
from ...analysis.layers.cuts import layer_ends, layers_between
from ...analysis.layers.split import Layer, Slicer, Values
from ...dialects.base import Op
from ...dialects.interfaces import Product
from ...dialects.locations import source_name
from ...dialects.onnx.movement import TransposeOp
from ...dialects.program import varying_values
from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import Array, is_integer
from ...numerics.distance import is_same
from .file_values import FileValues
from .in_place import attempt_in_place

RIGHT = ("exact", "rounding")
REACH = 32
"""How many of the file's values are searched around a match."""


class Source:
    """The source's finest layers, by their results."""

    def __init__(self, function: FuncOp, allowances: Allowances) -> None:
        self.allowances = allowances
        layers = layers_between(function, layer_ends(function))
        self.layers = {layer.source.output: layer for layer in layers if layer.source.ops}
        self.position = {end: index for index, end in enumerate(self.layers)}
        self.varying = set(varying_values(function))
        self.slicer = Slicer(function, {end: end for end in (*function.args, *self.layers)})
        self.readers = defaultdict[SSAValue, list[SSAValue]](list)
        for end in self.layers:
            for value in self.reads(end):
                self.readers[value].append(end)

    def reads(self, end: SSAValue) -> list[SSAValue]:
        return list(self.layers[end].source.inputs) if end in self.layers else []

    def ops(self, layer: Layer) -> list[Op]:
        """Those that depend on an input."""
        return [op for op in layer.source.ops if op.result in self.varying]


class Likeness(NamedTuple):
    """Why a value may be a layer's result, whatever it holds. The best reason is first."""

    same_ops: bool
    same_name: bool
    same_place: bool
    """Codes of the same values, through as many products and transposes."""


@dataclass(frozen=True)
class _Except:
    values: Container[SSAValue]
    excluded: Container[SSAValue]

    def __contains__(self, value: Any) -> bool:
        return value in self.values and value not in self.excluded


class Pairing:
    def __init__(self, source: Source, file: FileValues, ports: Container[object]) -> None:
        """`ports` are the pairs of inputs and of outputs, which have the same layout and bits."""
        self.source, self.file, self.ports = source, file, ports
        self.theirs: dict[SSAValue, SSAValue] = {}
        """For each matched value of the source, the file's."""
        self.taken = Counter[SSAValue]()
        self.seen: Values = {}
        """What the file holds for each matched value."""
        self.unmatched: Values = {}
        """What the source makes of those, where the file has no such value."""
        self._named = {
            name: value for value in file.position for name in _names(value, value.owner)
        }
        self._latest: list[SSAValue] = []

    def add(self, ours: SSAValue, theirs: SSAValue) -> None:
        self.theirs[ours], self.seen[ours] = theirs, self.held(ours, theirs)
        self.unmatched.pop(ours, None)
        self.taken[theirs] += 1
        self._latest = [theirs]

    def forget(self, ours: SSAValue) -> None:
        self.unmatched.pop(ours, None)
        if (theirs := self.theirs.pop(ours, None)) is not None:
            del self.seen[ours]
            self.taken[theirs] -= 1
            if not self.taken[theirs]:
                del self.taken[theirs]

    def view(self, ours: SSAValue, theirs: SSAValue) -> View:
        is_port = (ours, theirs) in self.ports
        return View() if is_port else self.file.views.get((ours, theirs), View())

    def held(self, ours: SSAValue, theirs: SSAValue) -> Array:
        return self.view(ours, theirs).apply(self.file.arrays[theirs], dtype_of(ours))

    def compute(self, end: SSAValue, assumed: Values) -> Array | None:
        """The finest layer's result as written, unless a fault has made its inputs unusable."""
        piece, values = self.source.layers[end].source, ChainMap(assumed, self.seen, self.unmatched)
        if not all(value in values for value in piece.inputs):
            return None
        try:
            return piece.result({value: values[value] for value in piece.inputs})
        except Error:
            return None

    def window(
        self, end: SSAValue, skipped: Iterable[SSAValue] = (), assumed: Values | None = None
    ) -> Layer:
        """The layer that reaches back to the nearest matches, apart from the `skipped`."""
        known = _Except(ChainMap(assumed or {}, self.seen), {end, *skipped})
        return Layer(self.source.slicer.slice(end, known), [])

    def verdict(self, layer: Layer, theirs: SSAValue, assumed: Values | None = None) -> Verdict:
        output, values = layer.source.output, ChainMap(assumed or {}, self.seen)
        got, given = self.held(output, theirs), {v: values[v] for v in layer.source.inputs}
        try:
            written = layer.source.trace(given)
            if is_same(got, written[output]):
                return "exact"
            given |= self._siblings(output, theirs)
            attempt = attempt_in_place(layer, written, got, given, self.source.allowances)
            return attempt.judge(got)[0].verdict
        except Error:
            return "wrong"

    def _siblings(self, ours: SSAValue, theirs: SSAValue) -> Values:
        first, second = ours.owner, theirs.owner
        if not isinstance(first, Op) or not isinstance(second, Op) or first.name != second.name:
            return {}
        pairs = zip(first.results, second.results, strict=False)
        return {a: self.held(a, b) for a, b in pairs if a.type == b.type and b in self.file.arrays}

    def candidates(self, end: SSAValue, expected: Array) -> dict[SSAValue, float]:
        """The values that are placed, named or filled like the layer's result, with their gaps."""
        starts, between = self._nearest_matches(end)
        # A miswired or fused op may read what the layer before it reads.
        earlier = [value for start in starts for value in self._nearest_matches(start)[0]]
        theirs = [self.theirs[value] for value in starts]
        reach = REACH + 4 * (between + len(self.source.layers[end].source.ops))
        found = [
            *self.file.downstream(theirs, reach),
            *self.named(end),
            *self.file.downstream((self.theirs[value] for value in earlier), REACH),
            *(value for start in theirs + self._latest for value in self.file.after(start, 8)),
            *self.file.similar(expected),
        ]
        return self.file.gaps(found, end, expected)

    def named(self, end: SSAValue) -> list[SSAValue]:
        names = _names(end, self.source.layers[end].main_op)
        return [self._named[name] for name in names if name in self._named]

    def _nearest_matches(self, end: SSAValue) -> tuple[list[SSAValue], int]:
        """Also gives the number of unmatched layers on the way."""
        found, between = dict[SSAValue, None](), dict[SSAValue, None]()
        pending = self.source.reads(end)
        for value in pending:
            if value in self.theirs:
                found[value] = None
            elif value not in between and len(between) < REACH:
                between[value] = None
                pending += self.source.reads(value)
        return list(found), len(between)

    def likeness(self, end: SSAValue, theirs: SSAValue) -> Likeness:
        layer, piece = self.source.layers[end], self.file.upstream(theirs, self.taken)
        ours = self.source.ops(layer)
        read = {self.theirs.get(value) for value in layer.source.inputs}
        named = {name for op in piece.ops for name in _names(theirs, op)}
        return Likeness(
            None not in read and kinds(ours) == kinds(piece.ops) and _index(end) == _index(theirs),
            not named.isdisjoint(_names(end, layer.main_op)),
            is_codes(end)
            and bool(piece.ops)
            and read == piece.inputs.keys()
            and _landmarks(ours) == _landmarks(piece.ops),
        )

    def is_beyond(self, layer: Layer, theirs: SSAValue) -> bool:
        """Whether it takes more products than `layer` has, as a later block's value does."""
        piece = self.file.upstream(theirs, self.taken)
        return _landmarks(piece.ops)[0] > _landmarks(self.source.ops(layer))[0]

    def is_in_place(self, end: SSAValue, theirs: SSAValue) -> bool:
        """Whether it is computed from just what the finest layer reads."""
        layer = self.source.layers[end]
        read = {self.theirs.get(value) for value in layer.source.inputs}
        piece = self.file.upstream(theirs, _Except(self.taken, {theirs}))
        return read == piece.inputs.keys() and not self.is_beyond(layer, theirs)

    def has_place(self, end: SSAValue, theirs: SSAValue) -> bool:
        """Whether it is made of just what the finest layer reads, through as many products."""
        ours, piece = (
            self.source.ops(self.source.layers[end]),
            self.file.upstream(theirs, self.taken),
        )
        return self.is_in_place(end, theirs) and _landmarks(ours)[0] == _landmarks(piece.ops)[0]

    def has_rival(self, end: SSAValue) -> bool:
        """Whether another unmatched layer applies the same ops to the same values."""
        source = self.source
        reads, ops = source.reads(end), kinds(source.ops(source.layers[end]))
        return any(
            other is not end
            and other not in self.theirs
            and set(source.reads(other)) == set(reads)
            and kinds(source.ops(source.layers[other])) == ops
            for value in reads[:1]
            for other in source.readers[value][:REACH]
        )

    def unread(self, layer: Layer, theirs: SSAValue) -> set[SSAValue]:
        """The earlier layers' results that `layer` reads, but the file does not for `theirs`."""
        read = self.file.upstream(theirs, _Except(self.taken, {theirs})).inputs
        return {
            value
            for value in layer.source.inputs
            if value in self.source.layers and self.theirs[value] not in read
        }

    def fits(self, end: SSAValue, theirs: SSAValue) -> bool:
        expected = self.unmatched.get(end)
        return expected is not None and bool(self.file.gaps([theirs], end, expected))


def is_codes(value: SSAValue) -> bool:
    return is_integer(dtype_of(value)) and dtype_of(value).itemsize <= 2


def kinds(ops: Iterable[Op]) -> Counter[str]:
    return Counter(op.name for op in ops)


def _landmarks(ops: list[Op]) -> tuple[int, int]:
    products = sum(isinstance(op, Product) for op in ops)
    return products, sum(isinstance(op, TransposeOp) for op in ops)


def _index(value: SSAValue) -> int:
    return value.owner.results.index(value) if isinstance(value.owner, Op) else -1


def _names(value: SSAValue, op: object) -> list[str]:
    names = (value.name_hint, source_name(op) if isinstance(op, Op) else None)
    return [name for name in names if name]
