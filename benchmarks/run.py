"""Lower and check real networks, compare their accuracy with onnxruntime's, and print a table."""

import argparse
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import onnx
from speed import session
from xdsl.dialects.builtin import ModuleOp

import qopt
from qopt.dialects.program import body_ops, entry
from qopt.dialects.tensors import dtype_of
from qopt.numerics.arrays import is_float

COLUMNS = (
    "Model",
    "Form",
    "Layers in `qint`",
    "Float ops inside",
    "Verdict",
    "SQNR, qopt",
    "SQNR, onnxruntime",
)

Runner = Callable[[np.ndarray], np.ndarray]


def onnxruntime_runner(path: Path) -> Runner:
    exact = session(path)
    return lambda x: exact.run(None, {"x": x})[0]


def qopt_runner(module: ModuleOp) -> Runner:
    interpreter = qopt.Interpreter(module, threads=1)
    return lambda x: interpreter.run({"x": x})["logits"]


def float_ops_inside(module: ModuleOp) -> int:
    """Ops that read or write floats, after the first quantize and before the last dequantize."""
    ops = [op for op in body_ops(entry(module)) if op.operands]
    floating = [any(is_float(dtype_of(v)) for v in (*op.operands, *op.results)) for op in ops]
    quantized = [index for index, op in enumerate(ops) if "quantize" in op.name.lower()]
    return sum(floating[quantized[0] + 1 : quantized[-1]])


def sqnr(signal: np.ndarray, approximation: np.ndarray) -> float:
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(approximation - signal))


def measure(name: str, form: str) -> list[object]:
    path, float_path = models.model(name, form), models.model(name, "float")
    photographs = np.load(models.photographs("held-out"))["x"]
    source = qopt.load(path)
    lowered = qopt.lower(source)
    layers = sum(node.op_type in ("Conv", "Gemm") for node in onnx.load(float_path).graph.node)
    in_qint = sum(op.name in ("qint.conv", "qint.matmul") for op in lowered.walk())

    runners = [qopt_runner(lowered), onnxruntime_runner(path)]
    logits = onnxruntime_runner(float_path)(photographs)
    return [
        name,
        form,
        f"{in_qint} of {layers}",
        float_ops_inside(lowered),
        qopt.check(source, {"x": photographs}).verdict,
        *(f"{sqnr(logits, run(photographs)):.1f} dB" for run in runners),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    for name in arguments.models:
        for form in ("qdq", "qoperator"):
            row = measure(name, form)
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
