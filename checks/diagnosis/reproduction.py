"""What a report keeps, so that a reproducer can be made of it later."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp

from ...analysis.judging.evidence import Evidence
from ...numerics.arrays import Array
from ...numerics.targets import Target
from ...peers.models import Handover, PeerModel
from ...peers.onnx_models import OnnxHandover

Rerun: TypeAlias = Callable[[ModuleOp, dict[str, Array]], Array]
"""Runs the judged side on a layer."""


@dataclass(frozen=True)
class Way:
    """How to put a smaller model to the judged side."""

    rerun: Rerun | None
    flags: Sequence[str]
    format: type[Handover] = OnnxHandover
    target: Target | None = None
    """The one whose bits the judged side claims."""


@dataclass(frozen=True)
class Reproduction:
    evidence: Evidence | None
    ways: Sequence[Way]
    whole: Callable[[], tuple[PeerModel, dict[str, Array]]] | None = None
    """Gives the model as the peer got it, and the inputs on which it is wrong."""
