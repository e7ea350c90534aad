"""A residual network from onnxruntime's own quantizer. benchmarks/bit_exact.py has large ones."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import qopt
from qopt.passes.list_float_ops import unverified_ops
from support.backends import ort
from support.backends.differential import host_target
from support.programs import parse_graph

NETWORK = """main (float[batch, 3, 16, 16] x) => (float[batch, 10] y) {
    stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    active = Relu(stem)
    small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    spread = Conv<pads = [1, 1, 1, 1], group = 16>(small, w2, b2)
    mixed = Conv(spread, w3)
    sum = Add(mixed, small)
    mean = GlobalAveragePool(sum)
    flat = Flatten(mean)
    y = Gemm<transB = 1>(flat, w4, b4)
}"""
WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (10, 16)}
BIASES = {"b1": 16, "b2": 16, "b4": 10}


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
@pytest.mark.parametrize("exact_sums", [True, False])
def test_network_equals_onnxruntime_with_no_mark(peer_module, tmp_path, exact_sums, form):
    quantization = peer_module("onnxruntime.quantization")
    rng, model = np.random.default_rng(0), parse_graph(NETWORK)
    for name, shape in (WEIGHTS | BIASES).items():
        values = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    x = rng.standard_normal((64, 3, 16, 16), np.float32)
    batches = iter([{"x": x}])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    path, form = tmp_path / "model.onnx", quantization.QuantFormat[form]
    codes = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, path, Reader(), quant_format=form, per_channel=True, activation_type=codes
    )
    target = "onnxruntime" if exact_sums else host_target("onnxruntime-default")
    lowered = qopt.lower(qopt.load(path), target=target)
    expected = ort.run_model(onnx.load(path), [x], exact_sums)
    np.testing.assert_array_equal(qopt.run(lowered, [x])["y"], expected)
    assert not unverified_ops(lowered)
    assert sum(op.name in ("qint.conv", "qint.matmul") for op in lowered.walk()) == len(WEIGHTS)
