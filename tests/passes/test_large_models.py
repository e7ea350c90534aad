"""What changes when weights or graphs are large."""

import numpy as np
import onnx
import pytest
from xdsl.dialects.builtin import IntegerAttr
from xdsl.passes import ModulePass

import qopt
from qopt.dialects.program import body_ops, entry
from qopt.numerics.quantization import Quantization
from qopt.passes.pipelines import run_pass


@pytest.mark.parametrize("parameters", [(), (1500, 1), (1000,), (1500, 1000)])
def test_quantizing_in_slabs(parameters):
    random = np.random.default_rng(0)
    codes = random.integers(-100, 100, (1500, 1000), np.int8)
    scale = np.float32(2.0 ** random.integers(-8, 8, parameters))
    zero_point = random.integers(-20, 20, parameters, np.int8)
    got = Quantization(np.asarray(scale), zero_point).quantize(codes * scale)
    np.testing.assert_array_equal(got, codes + zero_point, strict=True)


def model(signature, body):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return onnx.parser.parse_model(f"{header} main {signature} {{ {body} }}")


def test_slabs_of_weights_together_widen_the_accumulator():
    proto = model(
        "(uint8[1,70000] x) => (float[] y) <float s = {1.0}>",
        "a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b)",
    )
    w = np.zeros((70000, 32), np.int8)
    w[:, -1] = 127
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    lowered = qopt.lower(qopt.load(proto))
    assert "qint.matmul" in [op.name for op in lowered.walk()]
    y = qopt.run(lowered, [np.full((1, 70000), 255, np.uint8)])["y"]
    assert y[0, -1] == np.float32(70000 * 255 * 127)


def test_a_long_table_counts_its_exact_layers():
    products = " ".join(f"y{i} = MatMulInteger(x, x)" for i in range(50))
    results = ", ".join(f"int32[] y{i}" for i in range(50))
    table = str(qopt.check(qopt.load(model(f"(uint8[2,2] x) => ({results})", products))))
    assert table.splitlines()[0] == "layers: 50 exact"


@pytest.mark.parametrize("in_place", ["operands", "properties"])
def test_an_op_that_a_pass_changes_in_place_is_verified_again(in_place):
    class Damage(ModulePass):
        name = "damage"

        def apply(self, ctx, module):
            (op,) = body_ops(function := entry(module))
            if in_place == "operands":
                op.operands[0] = function.args[1]
            else:
                op.properties["axis"] = IntegerAttr(7, 64)

    module = qopt.load(model("(float[2] x, int8[3] z) => (float[] y)", "y = Softmax(x)"))
    with pytest.raises(qopt.Error, match="after damage"):
        run_pass(Damage(), module)
