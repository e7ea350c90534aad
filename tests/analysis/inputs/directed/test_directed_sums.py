"""Codes that reach a wanted sum, and their places in a layer's input."""

import itertools

import numpy as np
import pytest

import qopt
from qopt.analysis.inputs.directed.sums import reach_sum, terms_of
from qopt.dialects.program import body_ops, entry


def test_a_sum_is_missed_only_if_no_codes_give_it():
    random = np.random.default_rng(0)
    for _ in range(25):
        weights = random.integers(-40, 41, random.integers(1, 4))
        every = np.array(list(itertools.product(range(-4, 8), repeat=len(weights))))
        sums = (every - 2) @ weights
        for wanted in random.integers(sums.min() - 3, sums.max() + 4, 20).tolist():
            codes, total = reach_sum(weights, (-4, 7), 2, wanted)
            assert codes.min() >= -4 and codes.max() <= 7
            assert (codes - 2) @ weights == total
            assert abs(total - wanted) == np.abs(sums - wanted).min()


def test_a_long_sum_is_reached_from_any_start():
    random = np.random.default_rng(0)
    weights, start = random.integers(-127, 128, 4608), random.integers(0, 256, 4608)
    for wanted in (0, 1, -12_345_677, 30_000_001):
        codes, total = reach_sum(weights, (0, 255), 114, wanted, start)
        assert total == wanted == (codes - 114) @ weights


@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "y_shape"),
    [
        ("conv(%x, %w, %z, %v) {group = 2, pads = [1,0,1,2], strides = [2,1], dilations = [1,2]}",
         "2x4x4x3", "6x2x3x2", "2x6x2x3"),
        ("conv(%x, %w, %z, %v) {group = 2, pads = [1, 0], strides = [2], transposed = true}",
         "1x4x3", "4x3x3", "1x6x6"),
        ("matmul(%x, %w, %z, %v)", "2x1x3x4", "2x4x5", "2x2x3x5"),
        ("matmul(%x, %w, %z, %v)", "4", "4x5", "5"),
        ("matmul(%x, %w, %z, %v)", "3x4", "4", "3"),
    ],
)  # fmt: skip
def test_the_terms_add_up_to_the_accumulator(tmp_path, op, x_shape, w_shape, y_shape):
    (path := tmp_path / "layer.mlir").write_text(f"""
        func.func @main(%x: tensor<{x_shape}xsi8>, %w: tensor<{w_shape}xsi8>, %z: tensor<si8>,
                        %v: tensor<si8>) -> tensor<{y_shape}xsi32> {{
          %y = qint.{op} : tensor<{y_shape}xsi32>
          func.return %y : tensor<{y_shape}xsi32>
        }}""")
    module, random = qopt.load(path), np.random.default_rng(0)
    x, w = (
        random.integers(-128, 128, [*map(int, s.split("x"))], np.int8) for s in (x_shape, w_shape)
    )
    zeros = np.array(3, np.int8), np.array(-5, np.int8)
    (sums,) = qopt.run(module, [x, w, *zeros]).values()
    for element in np.ndindex(sums.shape):
        terms = terms_of(body_ops(entry(module))[0], x.shape, w, *zeros, element)
        assert (x.flat[terms.places] - terms.zero_points) @ terms.weights == sums[element]
