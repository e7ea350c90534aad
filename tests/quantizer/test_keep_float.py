"""Layers that the user names stay float, and no others."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import qopt

NAMES = ["/blocks[0]/fc", "/blocks0/fc", "/head/MatMul"]
RANDOM = np.random.default_rng(0)
DATA = [{"x": RANDOM.normal(size=(4, 8)).astype(np.float32)} for _ in range(2)]


def chain():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[4,8] x) => (float[4,8] y) {'
        "a = Gemm(x, u) n = BatchNormalization(a, s, s, s, s) b = MatMul(n, v) y = MatMul(b, w) }"
    )
    for node, name in zip(model.graph.node, [NAMES[0], "norm", *NAMES[1:]], strict=True):
        node.name = name
    values = {name: RANDOM.normal(size=(8, 8)) for name in "uvw"} | {"s": np.ones(8)}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(array), name) for name, array in values.items()
    )
    return qopt.load(model)


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        ([], []),
        ("/blocks[0]/fc", [0]),
        (["/blocks[0]/*"], [0]),
        (["/blocks[0-9]/fc"], [1]),
        (["*fc"], [0, 1]),
        (["norm", "*/head/*"], [0, 2]),
    ],
)
def test_only_the_named_layers_stay_float(quantized, patterns, kept):
    model = quantized(chain(), DATA, keep_float=patterns)
    for operand in (0, 1):
        assert [i for i, name in enumerate(NAMES) if not model.operand(name, operand)] == kept


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("head", "'head' matches no layer; did you mean '/head/MatMul'"),
        ("/haed/MatMul", "did you mean '/head/MatMul'"),
        ("", "matches no layer; the first layers are"),
        (3, "names or patterns, not int"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(pattern, message):
    with pytest.raises(qopt.Error, match=message):
        qopt.quantize(chain(), DATA, keep_float=["*fc", pattern], quiet=True)
