"""Naming the optimizer of a peer that makes a layer wrong."""

from collections.abc import Callable, Sequence

from ...analysis.judging.verdicts import Failed
from ...errors import Error
from ...peers.models import PeerModel
from ...peers.peer import Peer
from .tally import Culprit


def find_culprit(
    peer: Peer, model: PeerModel, is_right: Callable[[Sequence[str]], bool]
) -> Culprit | None:
    """`is_right` judges the peer with some optimizers switched off."""

    def cures(names: Sequence[str]) -> bool:
        try:
            return is_right(names)
        except (Failed, Error):
            return False

    if (switch := peer.backend.switch) is None:
        return None
    try:
        candidates = peer.optimizers(model)
    except Failed:
        return None
    # Earlier optimizers prepare the ground for later ones, so the last that cures is to blame.
    alone: list[str] = []
    for name, rules in reversed(candidates.items()):
        if cures([name]):
            alone += [*(rule for rule in rules if cures([rule])), name]
    if alone:
        return Culprit(alone[0], switch.format(alone[:1]), alone[1:])
    needed = list(candidates)
    if not needed or not cures(needed):
        return Culprit(None, "", [])
    for name in candidates:
        if cures(rest := [other for other in needed if other != name]):
            needed = rest
    return Culprit(needed[-1], switch.format(needed), []) if needed else None
