"""The Arm targets on any processor. benchmarks/arm.py makes the full comparison."""

import numpy as np
import pytest

from support.backends.cases import Case, Maker, Tensor, run_lowered

# From onnxruntime 1.32.0 and ai-edge-litert 2.4.1 for aarch64, under qemu as a Neoverse N1.
# Each row is the scale, the zero point and the codes: of both operands, and then of the result.
RECORDED = {
    ("onnxruntime", "add", np.uint8): (
        (0.5, 120, [221, 41, 216, 111, 1, 159]),
        (0.25, 131, [62, 232, 48, 96, 236, 214]),
        (0.5, 128, [195, 99, 183, 101, 61, 209]),
    ),
    ("onnxruntime", "mul", np.uint8): (
        (0.03, 120, [150, 62, 91, 139, 141, 186]),
        (0.05, 131, [66, 166, 201, 41, 21, 96]),
        (0.03, 117, [19, 15, 15, 31, 1, 1]),
    ),
    ("xnnpack", "mul", np.int8): (
        (0.07, -3, [1, 112, 17, 16, -48, -127]),
        (0.05, 5, [80, 25, -110, 105, 65, 30]),
        (0.1, 2, [13, 83, -79, 69, -93, -107]),
    ),
}


@pytest.mark.parametrize(("x86", "op", "dtype"), RECORDED)
def test_recorded_outputs(x86, op, dtype):
    *inputs, y = (
        Tensor(np.array(codes, dtype), np.array(scale, np.float32), zero_point)
        for scale, zero_point, codes in RECORDED[x86, op, dtype]
    )
    codes, doubts = run_lowered(Case(op, inputs, y), f"{x86}-arm")
    assert codes.tolist() == y.values.tolist() and not doubts
    assert (run_lowered(Case(op, inputs, y), x86)[0] != y.values).all()


def test_an_add_beyond_the_vector_kernel_is_marked():
    case = Maker(2, np.uint8).add()
    case.y = case.y._replace(scale=np.array(200, np.float32))
    assert "leaves its vector kernel" in run_lowered(case, "onnxruntime-arm")[1][0]
