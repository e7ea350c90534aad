"""Missing evidence is status 3, and the last line says how to get it."""

from pathlib import Path

import numpy as np
import pytest

FLOAT = """\
func.func @main(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = onnx.Erf(%x) : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}"""
QUANTIZE = """\
func.func @main(%x: tensor<?x4xf32>) -> tensor<?x4xui8> {
  %s = onnx.Constant dense<0.5> : tensor<f32>
  %y = onnx.QuantizeLinear(%x, %s) : tensor<?x4xui8>
  return %y : tensor<?x4xui8>
}"""


def statuses(qopt_main, *arguments):
    """Without --strict and with it, and the report's last line."""
    outcome = qopt_main(*arguments)
    return outcome.status, qopt_main(*arguments, "--strict").status, outcome.out.splitlines()[-1]


def test_a_proof_that_proves_nothing(qopt_main, examples):
    Path("m.mlir").write_text(FLOAT)
    *found, line = statuses(qopt_main, "prove", "m.mlir")
    assert found == [3, 1] and line.startswith("unjudged") and "qopt check" in line
    assert statuses(qopt_main, "prove", examples / "qdq-conv.mlir")[:2] == (0, 0)


def test_a_peer_that_was_given_no_layer(qopt_main, peer_package):
    peer_package("ai_edge_litert")
    Path("m.mlir").write_text(FLOAT)
    *found, line = statuses(qopt_main, "check", "m.mlir", "--against", "litert")
    missing, _, remedy = line.removeprefix("verdict: unjudged: ").rpartition("; ")
    assert found == [3, 1] and ".tflite" in missing and remedy


@pytest.mark.parametrize(("rows", "expected"), [(0, (3, 1)), (5, (0, 0))])
def test_a_check_must_compare_an_element(qopt_main, qopt_opt, rows, expected):
    Path("m.mlir").write_text(QUANTIZE)
    np.save("x.npy", np.linspace(1, 99, 4 * rows, dtype=np.float32).reshape(rows, 4))
    assert statuses(qopt_main, "check", "m.mlir", "--input", "x.npy")[:2] == expected
    flags = "-p", "lower-to-integer", "--check-each", "--input", "x.npy", "-o", "out.mlir"
    assert qopt_opt("m.mlir", *flags).status == expected[0]
    assert "qint.quantize" in Path("out.mlir").read_text()


def test_a_back_end_that_was_given_no_case(qopt_main, peer_package):
    peer_package("ai_edge_litert")
    arguments = "conform", "--against", "litert", "--only", "MatMulInteger"
    *found, line = statuses(qopt_main, *arguments)
    assert found == [3, 1] and line.startswith("verdict: unjudged: no case could be judged; ")
