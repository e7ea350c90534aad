"""Running a file's ops between two matches alone, on directed inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.inputs.directed.vectors import MOST_VECTORS, layer_vectors
from ...analysis.judging.layer import judge_layer
from ...analysis.judging.verdicts import Judgement
from ...analysis.layers.split import Layer, Slice, Slicer, Values
from ...dialects.program import values_of
from ...dialects.tensors import dtype_of
from ...errors import Error
from ...numerics.arrays import Array
from ...numerics.distance import is_same
from .loop import Attempt, Subject
from .matching import Match
from .pairing import Pairing

_ELEMENTS = 2**17
"""A layer gets as many vectors as give about this many results. A large one needs few."""


class FileLayers(Subject):
    """The layers of one matched sample, in order.

    Several of the file's values may have held a layer's result, as before and after a clamp that
    the sample did not reach. The last one that stays right is what the later layers read.
    """

    def __init__(
        self, function: FuncOp, other: FuncOp, pairing: Pairing, matches: Sequence[Match]
    ) -> None:
        super().__init__(function, pairing.source.allowances)
        self._pairing, self._matches = pairing, matches
        self._slicer = Slicer(other, {value: value for value in values_of(other)})
        self._theirs = dict(pairing.theirs)
        self._pieces: list[Slice] = []
        """The file's ops that may be the current layer, the most first."""
        self._ranges: dict[SSAValue, Array] = {}
        """The least and the greatest element that each layer has given."""

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        seen = self._pairing.seen
        known = {self._theirs[argument] for argument in self.function.args}
        for match in self._matches:
            ours = match.layer.source
            if not ours.ops:
                continue
            self._widen(ours.output, match.got)
            self._pieces = self._counterparts(match, known)
            if self._pieces:
                yield match.layer, {value: seen[value] for value in ours.inputs}
                self._theirs[ours.output] = self._pieces[0].output
            known.add(self._theirs[ours.output])

    def _counterparts(self, match: Match, known: set[SSAValue]) -> list[Slice]:
        """Only ops that read just what the layer reads can be held to it on other inputs."""
        pairing, ours = self._pairing, match.layer.source
        inputs = {self._theirs[value]: value for value in ours.inputs}
        if len(inputs) < len(ours.inputs) or any(
            map(self._has_open_layout, (*ours.inputs, ours.output))
        ):
            return []
        equal = [match.theirs]
        if (ours.output, match.theirs) not in pairing.ports:
            gaps = pairing.candidates(ours.output, match.got)
            near = (value for value, gap in gaps.items() if not gap and value is not match.theirs)
            equal += [x for x in near if is_same(pairing.held(ours.output, x), match.got)]
        pieces = [self._slicer.slice(value, known) for value in equal]
        pieces = [replace(x, inputs=inputs) for x in pieces if x.inputs.keys() == inputs.keys()]
        if not any(piece.output is match.theirs for piece in pieces):
            return []
        return sorted(pieces, key=lambda piece: -pairing.file.position[piece.output])

    def _has_open_layout(self, ours: SSAValue) -> bool:
        """One value in every element does not show where the file has the channels."""
        pairing, held = self._pairing, self._pairing.seen[ours]
        ways = {view.channels for view in pairing.file.views_of(self._theirs[ours], held)}
        return len(ways) > 1 and bool((held == held.flat[:1]).all())

    def vectors(self, piece: Slice, written: Values) -> list[Values]:
        """They keep to the ranges that earlier layers gave, which a compiler may rely on."""
        most = min(max(_ELEMENTS // max(written[piece.output].size, 1), 1), MOST_VECTORS)
        return [
            {value: self._in_range(value, array) for value, array in vector.items()}
            for vector in layer_vectors(piece, written, most)
        ]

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
        end, tried = layer.source.output, list[tuple[Array, tuple[Judgement, Array]]]()
        self._widen(end, written[end])
        for piece in self._pieces:
            with suppress(Error):  # An op may be undefined for inputs that qopt made up.
                got = self._run(piece, end, written)
                tried.append((got, judged := judge_layer(layer, written, got, self.allowances)))
                if judged[0].verdict != "wrong":
                    self._pieces, tried = self._pieces[self._pieces.index(piece) :], tried[-1:]
                    break
        if tried:
            yield Attempt(0, lambda _: tried[0][0], lambda _: tried[0][1])

    def _run(self, piece: Slice, end: SSAValue, written: Values) -> Array:
        pairing = self._pairing
        given = {
            ours: pairing.view(ours, theirs).undo(written[ours], pairing.file.arrays[theirs])
            for theirs, ours in piece.inputs.items()
        }
        return pairing.view(end, piece.output).apply(piece.run(given)[0], dtype_of(end))
