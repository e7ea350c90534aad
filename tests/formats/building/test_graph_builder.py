"""The builder that all readers share, and the importer under it."""

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp

import qopt
from qopt.dialects.locations import location
from qopt.dialects.program import Port
from qopt.dialects.tensors import tensor_type
from qopt.formats.building.builder import GraphBuilder
from qopt.formats.building.importer import Importer
from qopt.formats.building.problems import Problems
from qopt.formats.onnx.rules import ONNX_RULES


def started(rules=ONNX_RULES):
    importer = Importer(Problems(), rules)
    return GraphBuilder(importer), importer.add_argument(tensor_type([2], np.int32))


def test_the_importer_follows_the_table_that_it_is_handed():
    def twice(node, b):
        return [b.emit("Mul", *node.operands, np.array(2, np.int32))]

    b, x = started(ONNX_RULES._replace(all_rewrites=lambda: {"Twice": twice}))
    y = b.cast(b.emit("Twice", x), np.float32)
    module = ModuleOp([b.graph.finish("main", [Port("x", x)], [Port("y", y)], location())])
    found = qopt.run(module, [np.int32([3, -4])])["y"]
    assert (found.dtype, found.tolist()) == (np.float32, [6, -8])

    b, x = started()
    with pytest.raises(qopt.Error, match="not supported"):
        b.emit("Twice", x)


def test_a_cast_to_the_same_type_adds_no_op():
    b, x = started()
    assert b.cast(x, np.int32) is x
    assert b.graph.body.first_op is None
