"""The errors of running sums, and what a clamp leaves of them."""

import numpy as np
import pytest

import qopt
from qopt.analysis.judging.layer import judge_module
from support.models import model_of

f32 = np.float32


def verdict(nodes, x, got, **constants):
    module = qopt.load(model_of(nodes, {"x": x}, **constants))
    return judge_module(module, {"x": x}, got)[0].verdict


@pytest.mark.parametrize(("op", "kept"), [("CumSum", slice(None)), ("ReduceSum", slice(-1, None))])
def test_only_equal_terms_may_drift(op, kept):
    def judged(x, gain=1):
        running = np.cumsum(x, 1, f32)[:, kept] * f32(gain)
        return verdict(f"y = {op}(x, axis)", x, running, axis=np.array([1]))

    steady = np.full((1, 48000), 1.2975, f32)
    assert judged(steady) == "rounding"
    assert judged(steady, 1.01) == "wrong"
    varied = np.random.default_rng(0).uniform(1, 2, steady.shape).astype(f32)
    assert judged(varied) == "rounding"
    assert judged(varied, 1.0003) == "wrong"


def test_a_sum_far_below_a_relu_has_no_error_left():
    x, w = f32([[1, 2, 3]]), f32([[1, -1], [1, -1], [1, -1]])
    nodes = "t = MatMul(x, w) y = Relu(t)"
    assert verdict(nodes, x, f32([[6.0000005, 0]]), w=w) == "rounding"
    assert verdict(nodes, x, f32([[6, 5e-7]]), w=w) == "wrong"
