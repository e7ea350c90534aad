"""What LiteRT's kernels do by design passes, and a fault beside it does not."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

from qopt.analysis.judging.allowances import USUAL
from qopt.analysis.judging.layer import judge_module
from qopt.analysis.litert_allowances import FIXED_POINT, XNNPACK
from support.litert_files import draw
from support.tflite import File, load, run_litert


def verdict(data, inputs, got, allowances):
    return judge_module(load(data), inputs, got, allowances)[0].verdict


def test_a_mask_s_infinity_may_be_clamped():
    f, x = File(), np.float32([1, 2])
    y = f.op("ADD", [f.input([2]), f.constant(np.float32([-np.inf, 0]))], f.tensor([2]), "Add")
    (got,) = run_litert(data := f.finish(y), [x])
    assert verdict(data, [x], got, FIXED_POINT) == "rounding"
    assert verdict(data, [x], got, USUAL) == "wrong"
    assert verdict(data, [x], got * np.float32([-1, 1]), FIXED_POINT) == "wrong"


@pytest.mark.parametrize(
    ("seed", "kind", "a_step_off"),
    [
        (279, "SQUARED_DIFFERENCE", "wrong"),
        (1207, "ABS", "wrong"),
        (341, "RESIZE_BILINEAR", "unjudged"),  # The reference kernel's stride drifts that far.
    ],
)
def test_a_kernel_s_inner_roundings_excuse_no_whole_step(seed, kind, a_step_off):
    drawn = draw(seed)
    assert drawn.kind == kind
    (got,) = run_litert(drawn.data, drawn.inputs, "AUTO")
    assert verdict(drawn.data, drawn.inputs, got, XNNPACK) == "rounding"
    assert verdict(drawn.data, drawn.inputs, got, USUAL) == "wrong"
    lower = np.maximum(got, np.iinfo(got.dtype).min + 1) - 1
    assert verdict(drawn.data, drawn.inputs, lower, XNNPACK) == a_step_off
