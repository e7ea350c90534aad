"""Finding the wrong layer among those that no value of the file agrees with.

Such a layer was either fused with the next, or is wrong. It is wrong if the file has its result
after all: a value that is computed like it, or on which the later layers agree again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.interfaces import Clamps
from ...dialects.onnx.elementwise import CastOp, MaxOp, MinOp
from ...dialects.onnx.moves import is_move
from ...numerics.distance import is_same
from .pairing import REACH, RIGHT, Likeness, Pairing, is_codes, kinds

_CANDIDATES = 4
"""How many values are tried as one suspect's result."""
_LOOKAHEAD = 8
"""How many later layers are tried on each."""
_LIGHT = (CastOp, Clamps, MaxOp, MinOp)
_UNLIKE = Likeness(False, False, False)


@dataclass(frozen=True)
class Lead:
    """One of the file's values, as a suspect's result."""

    end: SSAValue
    theirs: SSAValue
    likeness: Likeness = _UNLIKE
    is_near: bool = False


class Suspects:
    """The unmatched layers that lead to one layer, in order, and that layer last."""

    def __init__(self, pairing: Pairing, ends: Sequence[SSAValue]) -> None:
        self._pairing, self.ends = pairing, ends

    def evident(self, last: SSAValue, is_masked: bool) -> Lead | None:
        """A layer that is wrong even if the last one's result is right, which it is if `is_masked`.

        A float that differs may be a step on another way to the same result. Codes that the same
        ops make of the same values are not.
        """
        pairing = self._pairing
        for end in self.ends[:-1]:
            if is_masked and not is_codes(end):
                continue
            leads = self._leads(end)
            for lead in leads:
                is_alike = lead.likeness.same_ops or (is_codes(end) and lead.likeness.same_place)
                if is_alike and lead.is_near and not is_masked and self._resynchronizes(lead):
                    return lead
            for lead in leads:
                is_same_layer = lead.likeness.same_ops and lead.likeness.same_place
                if is_same_layer and not pairing.has_rival(end):
                    return lead
        lead = self.placed(last)
        return lead if lead and self._resynchronizes(lead) else None

    def placed(self, last: SSAValue) -> Lead | None:
        """Codes with a layer's shape and place, from which the file goes on to compute `last`.

        They are that layer's result although they differ, however well a later layer hides it.
        """
        pairing, file = self._pairing, self._pairing.file
        if not (ends := list(filter(is_codes, self.ends[:-1]))):
            return None
        on_the_way = {
            x for op in file.upstream(last, pairing.taken, math.inf).ops for x in op.operands
        }
        free = [x for x in on_the_way if x in file.position and x not in pairing.taken]
        free.sort(key=file.position.__getitem__, reverse=True)  # A clamp comes after its operand.
        for end in ends:
            expected, reads = pairing.unmatched.get(end), pairing.source.reads(end)
            if expected is None or not expected.size or any(x not in pairing.seen for x in reads):
                continue
            gaps = file.gaps(free, end, expected)
            placed = [x for x in gaps if pairing.has_place(end, x)]
            best = min(placed, key=gaps.__getitem__, default=None)
            if best is not None and not self._is_something_else(end, best, last):
                return Lead(end, best)
        return None

    def _is_something_else(self, end: SSAValue, theirs: SSAValue, last: SSAValue) -> bool:
        """An operand in another form, the right codes reordered, or `last` before a clamp."""
        pairing = self._pairing
        held = np.sort(pairing.held(end, theirs), axis=None)
        others = [pairing.unmatched[end], *(pairing.seen[x] for x in pairing.source.reads(end))]
        rest = pairing.file.upstream(last, {theirs, *pairing.taken}).ops
        return all(isinstance(op, _LIGHT) or is_move(op) for op in rest) or any(
            other.size == held.size and np.ptp(np.sort(other, axis=None).astype(int) - held) == 0
            for other in others
        )

    def proven(self) -> Lead | None:
        """The first layer whose result in the file explains a later one."""
        leads = (lead for end in self.ends[:-1] for lead in self._leads(end))
        return next(filter(self._resynchronizes, leads), None)

    def likeliest(self, last: Lead | None) -> Lead | None:
        """The wrong layer, given that the last one is not right. Its result may be known."""
        alike: list[Lead] = []
        for end in self.ends:
            leads = self._leads(end)
            if end is self.ends[-1] and last:
                return self._first_cause(last, alike)
            if found := next(filter(self._resynchronizes, leads), None):
                return self._first_cause(found, alike)
            alike += [lead for lead in leads if any(lead.likeness)]
            if alike and self.ends.index(end) > self.ends.index(alike[0].end) + _LOOKAHEAD:
                break
        return alike[0] if alike else None

    def _first_cause(self, lead: Lead, alike: list[Lead]) -> Lead:
        """`lead` is wrong, but perhaps only because it reads a layer that is."""
        pairing = self._pairing
        piece = pairing.file.upstream(lead.theirs, pairing.taken)
        inside = {value for op in piece.ops for value in op.operands}
        ours = {value for op in pairing.window(lead.end).source.ops for value in op.operands}
        for earlier in alike:
            if earlier.end in ours and earlier.theirs in inside:
                return earlier
        # If the file has just this layer's ops here, the one before was dropped with its grid.
        if kinds(piece.ops) == kinds(pairing.source.ops(pairing.source.layers[lead.end])):
            for end in filter(is_codes, pairing.source.reads(lead.end)):
                for value in pairing.source.reads(end):
                    theirs = pairing.theirs.get(value)
                    if theirs is not None and theirs in inside and pairing.fits(end, theirs):
                        return Lead(end, theirs)
        return lead

    def _leads(self, end: SSAValue) -> list[Lead]:
        """The best first. A dropped op's result is its operand, which is taken already."""
        pairing = self._pairing
        if end not in pairing.unmatched:
            return []
        gaps = pairing.candidates(end, pairing.unmatched[end])
        # An unused copy of the right result explains nothing.
        free = [x for x in gaps if x not in pairing.taken and (gaps[x] or x in pairing.file.live)]
        # The nearest by position, by value and by name.
        few = [*free[: 2 * _CANDIDATES], *sorted(free, key=gaps.__getitem__)[:_CANDIDATES]]
        few += [value for value in pairing.named(end) if value in free]
        window = pairing.window(end)
        leads = [
            Lead(end, value, pairing.likeness(end, value), gaps[value] <= 1)
            for value in dict.fromkeys(few)
            if not pairing.is_beyond(window, value)
        ]
        leads.sort(key=lambda x: (sum(x.likeness), x.is_near, x.likeness), reverse=True)
        operands = (pairing.theirs.get(value) for value in pairing.source.reads(end))
        dropped = [Lead(end, value) for value in operands if value is not None and value in gaps]
        return sorted(dropped + leads[:_CANDIDATES], key=lambda lead: not any(lead.likeness))

    def _resynchronizes(self, lead: Lead) -> bool:
        """Whether a later layer agrees with the file once it reads this value."""
        pairing = self._pairing
        assumed = {lead.end: pairing.held(lead.end, lead.theirs)}
        following = pairing.file.downstream([lead.theirs], 2 * REACH)[1:]
        following = [value for value in following if value not in pairing.taken]
        for end, gaps in self._recomputed(lead, following):
            closest = min(gaps, key=gaps.__getitem__, default=None)
            if closest is not None and gaps[closest] <= 1:
                layer = pairing.window(end, assumed=assumed)
                if pairing.verdict(layer, closest, assumed) in RIGHT:
                    return True
        return False

    def _recomputed(
        self, lead: Lead, following: list[SSAValue]
    ) -> Iterator[tuple[SSAValue, dict[SSAValue, float]]]:
        """The next layers that `lead` changes, and how far the `following` values are from each."""
        pairing = self._pairing
        changed = {lead.end: pairing.held(lead.end, lead.theirs)}
        for end in self.ends:
            if len(changed) > _LOOKAHEAD:
                return
            if changed.keys().isdisjoint(pairing.source.reads(end)):
                continue
            result, before = pairing.compute(end, changed), pairing.unmatched.get(end)
            if result is not None and (before is None or not is_same(result, before)):
                changed[end] = result
                yield end, pairing.file.gaps(following, end, result)
