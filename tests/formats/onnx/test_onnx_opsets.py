"""A node must be one that its own opset allows."""

import ml_dtypes
import numpy as np
import pytest

import qopt
from support.models import model_of

X = {"x": np.ones((2, 32), np.float32)}
CONSTANTS = {
    "q": np.ones((2, 32), np.int8),
    "q4": np.ones((2, 32), ml_dtypes.int4),
    "s": np.float32(1),
    "half": np.float16(1),
    "blocks": np.ones((2, 2), np.float32),
    "axes": np.int64([0]),
}
BODY = "g () => (z) {z = Relu(q)}"


def load(nodes, opset):
    return qopt.load(model_of(nodes, X, opset=opset, **CONSTANTS))


@pytest.mark.parametrize(
    ("nodes", "opset", "cause", "later"),
    [
        ("y = DequantizeLinear<block_size=16>(q, blocks)", 19, "attribute 'block_size'", 21),
        ("y = DequantizeLinear(q4, s)", 19, r"tensor\(int4\) as 'x'", 21),
        ("y = QuantizeLinear(x, half)", 21, r"tensor\(float\) as 'x' with tensor\(float16\)", 23),
        ("y = ReduceMean(x, axes)", 13, "more than 1 operand", 18),
        ("y = Cast<to=22>(x)", 19, r"tensor\(int4\) as 'output'", 21),
        ("y = Gelu(x)", 17, "this op", 20),
        (f"c = Less(s, s)  y = If<then_branch={BODY}, else_branch={BODY}>(c)", 13, "tensor", 14),
    ],
)
def test_a_form_of_a_later_opset_is_refused(nodes, opset, cause, later):
    with pytest.raises(qopt.Error, match=f"{opset} does not allow {cause}.*; opset {later} does"):
        load(nodes, opset)
    assert load(nodes, later)


def test_a_form_of_an_earlier_opset_is_refused():
    assert load("y = ReduceMean<axes=[0]>(x)", 17)
    with pytest.raises(qopt.Error, match=r"'y': opset 18 does not allow attribute 'axes'$"):
        load("y = ReduceMean<axes=[0]>(x)", 18)


@pytest.mark.parametrize("nodes", ["y = LayerNormalization(x, s)", "y = ThresholdedRelu(x)"])
def test_what_onnxruntime_had_before_onnx_loads(nodes):
    assert not qopt.run(load(nodes, 9), X)["y"].any()
