"""Users' own targets, from Python and from TOML, against worked examples."""

import numpy as np
import onnx.parser
import pytest

import qopt

QUARTER = """
<ir_version: 10, opset_import: ["" : 21]> g (int8[5,1] x) => (int8[5,1] y)
<float s = {1.0}, int8 z = {0}, int8[1,1] w = {WEIGHT}, float ys = {SCALE}, int8 yz = {1}>
{ [dense] y = QLinearMatMul(x, s, z, w, s, z, ys, yz) }
"""
X = np.int8([[1], [-2], [5], [-6], [10]])


def model(weight=1, scale=4.0):
    text = QUARTER.replace("WEIGHT", str(weight)).replace("SCALE", str(scale))
    return qopt.load(onnx.parser.parse_model(text))


def run(target, **settings):
    return qopt.run(qopt.lower(model(**settings), target), [X])["y"].ravel().tolist()


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({}, [1, 1, 2, -1, 3]),
        ({"conv": "fixed"}, [1, 1, 2, 0, 4]),
        ({"conv": "fixed", "rounding": "half_away"}, [1, 0, 2, -1, 4]),
        ({"conv": "fixed-twice"}, [2, 0, 3, -1, 4]),
        ({"conv": "float32-inside"}, [1, 0, 2, 0, 4]),
    ],
)
def test_a_quarter_under_each_choice(choices, expected):
    assert run(qopt.Target(**choices)) == expected


def test_a_short_multiplier_and_a_narrow_accumulator():
    # In two bits, 1/3 is 3/8.
    assert run(qopt.Target(conv="fixed", multiplier_bits=2), scale=3.0) == [1, 0, 3, -1, 5]
    # In eight bits, 150, -180 and 300 are -106, 76 and 44.
    narrow = qopt.Target(conv="fixed", accumulator_bits=8)
    assert run(narrow, weight=30, scale=2.0) == [16, -29, -52, 39, 23]
    assert qopt.check(model(30, 2.0), [X], narrow).verdict == "wrong"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_toml_file_changes_a_built_in_target(tmp_path, encoding):
    path = tmp_path / "npu.toml"
    path.write_text('base = "tosa"\r\nrounding = "half_away"\r\nmax_multiplier = 1\r\n', encoding)
    assert run(str(path)) == [1, 0, 2, -1, 4]
    with pytest.raises(qopt.Error, match="'dense': npu refuses a multiplier of 2"):
        run(str(path), scale=0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('conv = "quick"', "conv must be one of exact, fixed"),
        ('convolution = "fixed"', "unknown choice 'convolution'"),
        ('base = "gpu"', "unknown base target 'gpu'"),
        ('conv = "fixed"\nmultiplier_bits = "16"', "multiplier_bits must be of type int"),
        ('rounding = "half_away"', "need a formula"),
        ("accumulator_bits = 24", "need a formula"),
        ("conv = ", "line 1|end of document"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, text, message):
    path = tmp_path / "npu.toml"
    path.write_text(text)
    with pytest.raises(qopt.Error, match=rf"npu\.toml: .*({message})"):
        run(str(path))
