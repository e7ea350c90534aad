"""Compare qopt with onnxruntime on real networks, on one thread, and print a Markdown table."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
from speed import session
from timing import in_turns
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
    "Run, onnxruntime",
    "Run, qopt",
    "`qopt check`",
    "Peak memory",
)

# A child's peak memory starts at its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status not in (0, 1))
"""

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


def check_cost(path: Path, x: np.ndarray) -> tuple[float, int]:
    """The seconds and peak bytes of the whole `qopt check` command."""
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(inputs := Path(scratch, "inputs.npz"), x=x)
        command = [Path(sysconfig.get_path("scripts"), "qopt"), "check", path, "--input", inputs]
        seconds, peak = subprocess.check_output(
            [sys.executable, "-c", MEASURE, *command], env=os.environ | one_thread
        ).split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def measure(name: str, form: str, rounds: int) -> list[object]:
    path, float_path = models.model(name, form), models.model(name, "float")
    photographs = np.load(models.photographs("held-out"))["x"]
    source = qopt.load(path)
    lowered = qopt.lower(source)
    layers = sum(node.op_type in ("Conv", "Gemm") for node in onnx.load(float_path).graph.node)
    in_qint = sum(op.name in ("qint.conv", "qint.matmul") for op in lowered.walk())

    runners = [qopt_runner(lowered), onnxruntime_runner(path)]
    logits = onnxruntime_runner(float_path)(photographs)
    theirs, ratio = in_turns([partial(run, photographs[:1]) for run in runners[::-1]], rounds)
    check_seconds, check_bytes = check_cost(path, photographs[:1])
    return [
        name,
        form,
        f"{in_qint} of {layers}",
        float_ops_inside(lowered),
        qopt.check(source, {"x": photographs}).verdict,
        *(f"{sqnr(logits, run(photographs)):.1f} dB" for run in runners),
        f"{theirs * 1e3:.1f} ms",
        f"{ratio:.2f}x",
        f"{check_seconds / theirs:.0f}x",
        f"{check_bytes / 1e6:.0f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each side")
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    for name in arguments.models:
        for form in ("qdq", "qoperator"):
            row = measure(name, form, arguments.rounds)
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
