"""A runtime's known bits excuse its rounding, and none of its faults."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

from qopt.analysis.judging.allowances import USUAL
from qopt.analysis.judging.layer import judge_module
from qopt.analysis.layers import unroll
from qopt.analysis.litert_allowances import FIXED_POINT
from qopt.analysis.litert_bits import has_known_bits
from support.tflite import File, load, lstm, run_litert, run_qopt


def verdict(data, x, got, allowances=FIXED_POINT):
    return judge_module(load(data), [x], got, allowances)[0].verdict


def run_micro(data, x):
    micro = pytest.importorskip("tflite_micro").runtime
    runtime = micro.Interpreter.from_bytes(data, arena_size=2**20)
    runtime.set_input(x, 0)
    runtime.invoke()
    return runtime.get_output(0)


@pytest.mark.slow
def test_an_lstm_passes_with_a_runtime_s_own_bits():
    data, x = lstm(shape=(2, 12, 19))
    (right,) = run_litert(data, [x])
    assert verdict(data, x, right) == verdict(data, x, run_micro(data, x)) == "rounding"
    assert verdict(data, x, np.roll(right, 1, axis=2)) == "wrong"
    right[0, -1, 0] += 3
    assert verdict(data, x, right) == "wrong"


@pytest.mark.parametrize("is_float", [False, True])
def test_an_lstm_is_judged_step_by_step_without_its_bits(is_float):
    bounds = replace(FIXED_POINT, recognizes=USUAL.recognizes)
    (data, x), (off, _) = (lstm((2, 8, 19), gain=gain, is_float=is_float) for gain in (1, 1.02))
    found = [verdict(data, x, run_litert(file, [x])[0], bounds) for file in (data, off)]
    assert found == ["rounding", "wrong"]


@pytest.mark.parametrize(
    ("gain", "most_ops", "expected"),
    [(9, unroll.MOST_OPS, "wrong"), (9, 1, "unjudged")],
)
def test_tflite_micro_s_early_saturation_is_not_excused(gain, most_ops, expected, monkeypatch):
    """A loop that is too long to unroll has no bound at all."""
    monkeypatch.setattr(unroll, "MOST_OPS", most_ops)
    data, x = lstm(shape=(2, 6, 19), gain=gain)
    (right,), saturated = run_litert(data, [x]), run_micro(data, x)
    np.testing.assert_array_equal(run_qopt(data, [x], "tflite-micro")[0], saturated)
    assert np.abs(saturated.astype(int) - right).max() > 10
    assert verdict(data, x, right) == "rounding"
    assert verdict(data, x, saturated) == expected


def test_a_coarse_table_passes_only_within_its_bound():
    f, x = File(), np.arange(-(2**15), 2**15, 7, np.int16)
    y = f.tensor(x.shape, "int16", (2**-15, 0))
    f.op("TANH", [f.input(x.shape, "int16", (0.0003, 0))], y)
    (right,) = run_litert(data := f.finish(y), [x])
    assert verdict(data, x, right) == "rounding"
    assert verdict(data, x, right, USUAL) == "wrong"
    too_tight = replace(USUAL, recognizes=partial(has_known_bits, USUAL))
    assert verdict(data, x, right, too_tight) == "wrong"
    right[len(x) // 2] += 8
    assert verdict(data, x, right) == "wrong"
