"""Quantizing float models: fold batch norm, annotate, calibrate, insert quantizes."""

from xdsl.passes import ModulePass

from .annotate import AnnotateQuantization
from .calibrate import Calibrate
from .fold_batch_norm import FoldBatchNorm
from .insert_qdq import InsertQdq
from .modes import Mode
from .observers import DEFAULT_OBSERVER, OBSERVERS
from .pipeline import quantize

__all__ = ["DEFAULT_OBSERVER", "OBSERVERS", "PASSES", "Mode", "quantize"]

PASSES: dict[str, type[ModulePass]] = {
    FoldBatchNorm.name: FoldBatchNorm,
    AnnotateQuantization.name: AnnotateQuantization,
    Calibrate.name: Calibrate,
    InsertQdq.name: InsertQdq,
}
