"""Running a file's ops between two matches alone, on directed inputs."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.inputs.directed.vectors import MOST_VECTORS, layer_vectors
from ...analysis.judging.layer import judge_layer
from ...analysis.judging.verdicts import Judgement
from ...analysis.layers.split import Layer, Slice, Slicer, Values
from ...dialects.interfaces import Product
from ...dialects.program import returned_values, values_of
from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import Array, integer_range
from ...numerics.distance import is_same
from .loop import Attempt, Subject
from .matching import Match
from .pairing import RIGHT, Pairing, is_codes

_LARGE = 2**12
"""Elements in a result. With so many, one random input tries as much as several aimed ones."""
_FURTHEST = 4
"""Across how many layers a clamp is looked for."""


class FileLayers(Subject):
    """The layers of one matched sample, in order.

    Several of the file's values may have held a layer's result, as before and after a clamp that
    the sample did not reach. The last one that stays right is what the later layers read.
    """

    def __init__(
        self, function: FuncOp, other: FuncOp, pairing: Pairing, matches: Sequence[Match]
    ) -> None:
        super().__init__(function, pairing.source.allowances)
        self._pairing = pairing
        self._matches = {x.layer.source.output: x for x in matches if x.layer.source.ops}
        self._slicer = Slicer(other, {value: value for value in values_of(other)})
        self._theirs = dict(pairing.theirs)
        self._known = {self._theirs[argument] for argument in function.args}
        self._pieces: list[Slice] = []
        """The file's ops that may be the current layer, the most first."""
        self._joined = set[SSAValue]()
        """The layers that are right only together with the one before."""
        self._ranges: dict[SSAValue, Array] = {}
        """The least and the greatest element that each layer has given."""
        self._random = np.random.default_rng(0)

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        for end, match in self._matches.items():
            ours = match.layer.source
            self._widen(end, match.got)
            self._pieces = [] if end in self._joined else self._counterparts(ours)
            if self._pieces:
                yield match.layer, {value: self._pairing.seen[value] for value in ours.inputs}
                self._theirs[end] = self._pieces[0].output
            self._known.add(self._theirs[end])

    def _counterparts(self, ours: Slice) -> list[Slice]:
        """Only ops that read just what the layer reads can be held to it on other inputs."""
        pairing, end, match = self._pairing, ours.output, self._matches[ours.output]
        inputs = {self._theirs[value]: value for value in ours.inputs}
        if len(inputs) < len(ours.inputs) or any(map(self._has_open_layout, (*ours.inputs, end))):
            return []
        equal = [match.theirs]
        if (end, match.theirs) not in pairing.ports:
            gaps = pairing.candidates(end, match.got)
            near = (value for value, gap in gaps.items() if not gap and value is not match.theirs)
            equal += [x for x in near if is_same(pairing.held(end, x), match.got)]
        pieces = [self._slicer.slice(value, self._known) for value in equal]
        pieces = [replace(x, inputs=inputs) for x in pieces if x.inputs.keys() == inputs.keys()]
        if not any(piece.output is match.theirs or not piece.ops for piece in pieces):
            return []
        return sorted(pieces, key=lambda piece: -pairing.file.position.get(piece.output, -1))

    def _has_open_layout(self, ours: SSAValue) -> bool:
        """One value in every element does not show where the file has the channels."""
        pairing, held = self._pairing, self._pairing.seen[ours]
        ways = {view.channels for view in pairing.file.views_of(self._theirs[ours], held)}
        return len(ways) > 1 and bool((held == held.flat[:1]).all())

    def vectors(self, piece: Slice, written: Values) -> list[Values]:
        """They keep to the ranges that earlier layers gave, which a compiler may rely on."""
        is_large, drawn = written[piece.output].size >= _LARGE, self._drawn(piece, written)
        if is_large and drawn and _saturates(piece, written | drawn[0]):
            return drawn  # Aiming is most of the time.
        return [
            {value: self._in_range(value, array) for value, array in vector.items()}
            for vector in layer_vectors(piece, written, 2 if is_large else MOST_VECTORS)
        ] or drawn

    def _drawn(self, piece: Slice, written: Values) -> list[Values]:
        """Random codes, of which half lie at the ends of their range."""
        if any(op.regions for op in piece.ops) or not all(
            is_codes(value) and value in self._ranges for value in piece.inputs
        ):
            return []
        vector: Values = {}
        for value in piece.inputs:
            low, high = map(int, self._ranges[value])
            beyond = (high - low) // 2
            codes = self._random.integers(low - beyond, high + beyond + 1, written[value].shape)
            vector[value] = np.asarray(np.clip(codes, low, high)).astype(dtype_of(value))
        return [vector]

    def _in_range(self, value: SSAValue, array: Array) -> Array:
        if value not in self._ranges:
            return array
        low, high = self._ranges[value]
        return np.where(array > high, high, np.where(array >= low, array, low))

    def _widen(self, value: SSAValue, array: Array) -> None:
        if array.size and not array.dtype.hasobject:
            both = np.concatenate([array.ravel(), self._ranges.get(value, array.flat[:1])])
            self._ranges[value] = np.array([np.fmin.reduce(both), np.fmax.reduce(both)])

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        self._widen(layer.source.output, written[layer.source.output])
        tried = list(self._tried(layer, self._pieces, written))
        if tried and tried[-1][2][0].verdict != "wrong":
            piece, got, judged = tried[-1]
            self._pieces = self._pieces[self._pieces.index(piece) :]
        elif tried and not self._is_made_good(layer.source, written):
            _, got, judged = tried[0]
        else:
            return
        yield Attempt(0, lambda _: got, lambda _: judged)

    def _tried(
        self, layer: Layer, pieces: list[Slice], written: Values
    ) -> Iterator[tuple[Slice, Array, tuple[Judgement, Array]]]:
        """Up to the first that is not wrong."""
        for piece in pieces:
            with suppress(Error):  # An op may be undefined for inputs that qopt made up.
                got = self._run(piece, layer.source.output, written)
                yield piece, got, (judged := judge_layer(layer, written, got, self.allowances))
                if judged[0].verdict != "wrong":
                    return

    def _is_made_good(self, ours: Slice, written: Values) -> bool:
        """Whether it is right with the next layers, as when a clamp and a pool change places."""
        source, later = self._pairing.source, list[SSAValue]()
        for end in _sole_readers(source.readers, ours.output, returned_values(self.function)):
            piece = source.slicer.slice(end, ours.inputs)
            if len(source.reads(end)) > 1 or any(
                isinstance(op, Product) for op in source.layers[end].source.ops
            ):
                break
            later.append(end)
            if end not in self._matches:
                continue
            tried = self._tried(Layer(piece, []), self._counterparts(piece), piece.trace(written))
            if any(judged[0].verdict in RIGHT for _, _, judged in tried):
                self._joined.update(later)
                return True
        return False

    def _run(self, piece: Slice, end: SSAValue, written: Values) -> Array:
        pairing = self._pairing
        given = {
            ours: pairing.view(ours, theirs).undo(written[ours], pairing.file.arrays[theirs])
            for theirs, ours in piece.inputs.items()
        }
        return pairing.view(end, piece.output).apply(piece.run(given)[0], dtype_of(end))


def _saturates(piece: Slice, values: Values) -> bool:
    with suppress(Error):
        if is_codes(piece.output):
            codes = piece.result(values)
            return (codes.min(), codes.max()) == integer_range(codes.dtype)
    return False


def _sole_readers(
    readers: Mapping[SSAValue, list[SSAValue]], end: SSAValue, returned: Container[SSAValue]
) -> Iterator[SSAValue]:
    """The next few layers, while each is all that reads the one before."""
    for _ in range(_FURTHEST):
        if end in returned or len(readers[end]) != 1:
            return
        yield (end := readers[end][0])
