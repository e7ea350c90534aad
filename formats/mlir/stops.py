"""Stopping a run, for which ONNX has no op."""

import numpy as np
from xdsl.dialects.builtin import LocationAttr, NameLoc, StringAttr
from xdsl.ir import SSAValue

from ..onnx.emit import Emitter, Operand
from ..onnx.importer import Importer
from ..onnx.node import Node


def true_unless(importer: Importer, fails: Operand, why: str, where: LocationAttr) -> SSAValue:
    """If the index `fails` is 1, a Gather that is named after the reason leaves its tensor."""
    emit = Emitter(importer, Node("Gather", [], {}, NameLoc(StringAttr(why), where)))
    return emit("Gather", np.array([True]), fails)
