"""A target refuses a layer exactly where its back end does."""

import numpy as np
import pytest

import qopt
from support.backends import litert, ort
from support.backends.cases import Refused, assert_reproduced, run_lowered


def scaled(tensor, scale):
    return tensor._replace(scale=np.full(tensor.scale.shape, scale, np.float32))


def below(value):
    return np.nextafter(np.float32(value), np.float32(0))


def assert_same_fate(real, name, case, refused):
    if not refused:
        assert_reproduced([case], real.run_all([case]), name)
        return
    with pytest.raises(Refused):
        real.run_all([case])
    with pytest.raises(qopt.Error, match=f"'layer'.*{name} refuses"):
        qopt.lower(qopt.load(ort.model(case)), target=name)


@pytest.mark.parametrize("op", ["conv", "matmul"])
@pytest.mark.parametrize("multiplier", [1.11, below(256), 256, 1e4])
@pytest.mark.parametrize("name", ["xnnpack", "tflite", "qnnpack", "fbgemm", "onnxruntime"])
def test_only_xnnpack_refuses_a_large_multiplier(back_end, name, multiplier, op):
    real = back_end(name)
    case = getattr(real.maker(0), op)(per_channel=False)
    case.inputs, case.w, case.y = [scaled(case.x, multiplier)], scaled(case.w, 1), scaled(case.y, 1)
    if (name, multiplier) == ("tflite", 1e4):  # Other codes could overflow its kernel.
        y, (doubt,) = run_lowered(case, name)
        np.testing.assert_array_equal(y, real.run_all([case])[0])
        assert "can leave int32" in doubt
    else:
        assert_same_fate(real, name, case, name == "xnnpack" and multiplier >= 256)


def binary(real, op, operand, ratio):
    case = getattr(real.maker(0), op)()
    case.inputs, case.y = [scaled(x, 1) for x in case.inputs], scaled(case.y, 1)
    case.inputs[operand] = scaled(case.inputs[operand], ratio)
    return case


@pytest.mark.parametrize("ratio", [below(2**-14), 2**-14, 255, 256])
@pytest.mark.parametrize("operand", [0, 1])
def test_range_of_qnnpacks_add(back_end, ratio, operand):
    real = back_end("qnnpack")
    case = binary(real, "add", operand, ratio)
    assert_same_fate(real, "qnnpack", case, not 2**-14 <= ratio < 256)


@pytest.mark.parametrize("op", ["add", "mul"])
def test_litert_takes_over_what_xnnpack_cannot_scale(back_end, op):
    real = back_end("xnnpack")
    for ratio in (2**-10, 255):
        assert_same_fate(real, "xnnpack", binary(real, op, 0, ratio), refused=False)
    case = binary(real, op, 0, 256)
    own = litert.run(case, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    np.testing.assert_array_equal(real.run_all([case])[0], own)
    assert "a kernel of its own" in run_lowered(case, "xnnpack")[1][0]
