"""Time qopt and its peers in turns: inference, threads and start-up. Prints Markdown tables."""

import argparse
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import minilm
import models
import numpy as np
import onnx.reference
import onnxruntime
from threadpoolctl import threadpool_limits

import qopt

SCRIPTS = Path(sysconfig.get_path("scripts"))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(works: list[Callable[[], object]], rounds: int, warm: bool = True) -> list[float]:
    """The first side's median time, then each other side's median ratio to it.

    The sides take turns and a ratio is taken within one round, so that both meet the same load.
    """
    times = np.empty((len(works), rounds))
    for turn in range(rounds):
        for side, work in enumerate(works):
            if warm:
                work()
            times[side, turn] = seconds(work)
    return [np.median(times[0]), *np.median(times[1:] / times[0], axis=1)]


def session(path: Path, exact: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def case(name: str) -> tuple[Path, dict[str, np.ndarray]]:
    if name == "minilm":
        return minilm.model("quantized"), minilm.tokenize(minilm.SENTENCES[:1], 128)
    return models.model(name, "qdq"), {"x": np.load(models.photographs("held-out"))["x"][:1]}


def reference_time(path: Path, inputs: dict[str, np.ndarray]) -> float | None:
    try:
        with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            return seconds(partial(onnx.reference.ReferenceEvaluator(str(path)).run, None, inputs))
    except RuntimeError:  # It has no DequantizeLinear below opset 19.
        return None


def inference(rounds: int) -> None:
    print("| Model | onnxruntime | qopt | qopt, NumPy | onnxruntime, default | onnx.reference |")
    print("|---" * 6 + "|")
    for name in (*models.MODELS, "minilm"):
        path, inputs = case(name)
        lowered = qopt.lower(qopt.load(path))
        exact, default = (partial(session(path, mode).run, None, inputs) for mode in (True, False))
        ours = [partial(qopt.Interpreter(lowered, e).run, inputs) for e in ("native", "numpy")]
        base, *ratios = in_turns([exact, *ours, default], rounds)
        ratios.append((reference := reference_time(path, inputs)) and reference / base)
        cells = " | ".join("refuses" if ratio is None else f"{ratio:.2f}x" for ratio in ratios)
        print(f"| {name} | {base * 1e3:.1f} ms | {cells} |", flush=True)


def threads(rounds: int) -> None:
    path, inputs = case("resnet50")
    lowered = qopt.lower(qopt.load(path))
    runs = [partial(qopt.Interpreter(lowered, "native", count).run, inputs) for count in (1, 2)]
    _, ratio = in_turns(runs, rounds)
    print(f"\nTwo threads are {1 / ratio:.2f}x as fast as one on resnet50.\n")


PREPARE = """
import sys, time, numpy, qopt
lowered, x = qopt.lower(qopt.load(sys.argv[1])), numpy.zeros((1, 3, 224, 224), "float32")
start = time.perf_counter()
qopt.Interpreter(lowered, "native").run([x])
print(time.perf_counter() - start)
"""


def start_up(rounds: int) -> None:
    # pip compiles the peers' bytecode as it installs them; a checkout has to cache its own.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, check=True, capture_output=True, env=environment)
    path = case("resnet18")[0]
    pipeline = (
        "torch-onnx-to-torch-backend-pipeline,torch-backend-to-linalg-on-tensors-backend-pipeline"
    )
    with tempfile.TemporaryDirectory() as folder:
        imported, output = Path(folder, "imported.mlir"), Path(folder, "output.mlir")

        def peers() -> None:
            run([SCRIPTS / "iree-import-onnx", path, "-o", imported])
            flag = f"--pass-pipeline=builtin.module({pipeline})"
            run([SCRIPTS / "torch-mlir-opt", flag, imported, "-o", output])

        ours = partial(run, [SCRIPTS / "qopt-opt", path, "-p", "lower-to-integer", "-o", output])
        theirs, lowering = in_turns([peers, ours], rounds, warm=False)
    command = [SCRIPTS / "python", "-c", PREPARE, case("resnet50")[0]]
    preparing = statistics.median(float(run(command).stdout) for _ in range(rounds))
    print("| Work | Time |\n|---|---|")
    print(f"| `iree-import-onnx`, then `torch-mlir-opt` to linalg, on resnet18 | {theirs:.2f} s |")
    print(f"| `qopt-opt -p lower-to-integer` on resnet18 | {lowering:.2f}x |")
    print(f"| Preparing resnet50 for the native engine, and one run | {preparing / theirs:.2f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each side")
    count = parser.parse_args().rounds
    inference(count)
    threads(2 * count)
    start_up(max(count // 2, 1))
