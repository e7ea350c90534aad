"""For each layer, whether a fault in it would have shown on the inputs so far."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from xdsl.ir import Block, SSAValue

from ...analysis.exercise.chain import Chain, parts_of
from ...analysis.exercise.kinds import Kinds
from ...analysis.exercise.layer import CLEAR, Level, Showing, Showings, hidden, showing_of
from ...analysis.inputs.directed.vectors import layer_vectors
from ...analysis.inputs.further import redrawn
from ...analysis.judging.allowances import Allowances
from ...analysis.judging.layer import judge_layer
from ...analysis.layers.cuts import layer_ends
from ...analysis.layers.split import Layer, Slice, Trace, Values
from ...dialects.interfaces import Product
from ...dialects.program import returned_values
from ...dialects.tensors import CODES, dtype_of
from ...errors import Error

_MOST_TRIES = 8
"""To improve on a layer that already counts."""


class Exercised:
    """Any thread may ask. Only `add` changes what is known."""

    def __init__(self) -> None:
        self._best: Showings = {}
        self._tries = Counter[SSAValue]()
        self._settled = set[SSAValue]()
        self._kinds, self._ends = cache(Kinds), cache(_ends)
        self._known_parts: dict[tuple[SSAValue, int], list[Slice]] = {}

    def add(self, showings: Showings) -> None:
        for value, showing in showings.items():
            best = max(self._best.get(value, showing), showing, key=lambda x: x.level)
            self._best[value] = best
            self._tries[value] += best.level == Level.FAINT
            if best.level == Level.CLEAR or self._tries[value] >= _MOST_TRIES:
                self._settled.add(value)

    def worst(self, values: Iterable[SSAValue]) -> Showing:
        return min((self._best[value] for value in values), default=CLEAR)

    def ask(
        self, layer: Layer, written: Values, is_exact: bool, allowances: Allowances
    ) -> Showings:
        """For a layer or a window whose result was judged to be right."""
        piece = layer.source
        if (body := _body(piece)) is None:
            return {}
        parts = self._parts(layer, body)
        if self._settled.issuperset(part.output for part in parts):
            return self._with_settled({}, parts)

        def notices(changed: Values) -> bool:
            if is_exact or piece.output not in changed:
                return piece.output in changed
            judgement, _ = judge_layer(layer, written, changed[piece.output], allowances)
            return judgement.verdict not in ("exact", "rounding")

        kinds = self._kinds(body)
        try:
            if len(parts) == 1:
                found = {piece.output: self._alone(piece, written, kinds)}
            else:
                chain = Chain(kinds, parts, {x: written[x] for x in piece.inputs}, notices)
                found = chain.showings({piece.output}, self._settled)
        except Error as error:
            found = {part.output: hidden(str(error)) for part in parts}
        return self._with_settled(found, parts)

    def ask_through_outputs(
        self, body: Block, layers: Sequence[Layer], sample: Values
    ) -> dict[Layer, Showings]:
        """For the layers of a model of which only the outputs' bits were seen."""
        own = {x: self._parts(x, body) for x in layers if _body(x.source) is body}
        parts, found = [part for parts in own.values() for part in parts], Showings()
        if not self._settled.issuperset(part.output for part in parts):
            outputs = set(returned_values(body))
            chain = Chain(self._kinds(body), parts, sample, lambda x: not outputs.isdisjoint(x))
            found = chain.showings(outputs, self._settled)
        return {layer: self._with_settled(found, parts) for layer, parts in own.items()}

    def _alone(self, piece: Slice, written: Values, kinds: Kinds) -> Showing:
        showing = showing_of(piece, written, kinds)
        if showing.level or piece.output in self._best:
            return showing
        return CLEAR if _is_degenerate(piece, written, kinds) else showing

    def _with_settled(self, found: Showings, parts: list[Slice]) -> Showings:
        return {x.output: found.get(x.output) or self._best[x.output] for x in parts}

    def _parts(self, layer: Layer, body: Block) -> list[Slice]:
        piece = layer.source
        if (key := (piece.output, len(piece.ops))) not in self._known_parts:
            is_window = layer.merged > 1 or sum(isinstance(op, Product) for op in piece.ops) > 1
            self._known_parts[key] = (
                parts_of(piece, body, self._ends(body)) if is_window else [piece]
            )
        return self._known_parts[key]


def _is_degenerate(piece: Slice, written: Values, kinds: Kinds) -> bool:
    """Whether no codes at all would exercise it, as with a grid that was never calibrated."""
    if not all(CODES.accepts(dtype_of(x)) and written[x].size for x in piece.inputs):
        return False
    traced = piece.trace(written)

    def vectors() -> Iterator[Values]:
        yield from redrawn(piece, traced)
        yield from layer_vectors(piece, traced)

    levels = (showing_of(piece, Trace(piece, x), kinds).level for x in vectors())
    return next(levels, None) == Level.HIDDEN and not any(levels)


def _ends(body: Block) -> set[SSAValue]:
    return set(layer_ends(body))


def _body(piece: Slice) -> Block | None:
    return piece.ops[-1].parent if piece.ops else None
