"""Stopping a run, for which ONNX has no op."""

import numpy as np
from xdsl.dialects.builtin import LocationAttr, NameLoc, StringAttr
from xdsl.ir import SSAValue

from ..building.builder import GraphBuilder, Operand
from ..building.graph import Graph


def true_unless(graph: Graph, fails: Operand, why: str, where: LocationAttr) -> SSAValue:
    """If the index `fails` is 1, a Gather that is named after the reason leaves its tensor."""
    b = GraphBuilder(graph, NameLoc(StringAttr(why), where))
    return b.emit("Gather", np.array([True]), fails)
