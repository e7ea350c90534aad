"""Measure what `check` costs: time for one more sample, and memory for one large layer.

Prints a Markdown table with the goals. docs/benchmarks.md gives the method.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import models
import numpy as np
import onnx
import scaling
from onnx import TensorProto, helper, numpy_helper
from runtime import onnxruntime

import qopt

SUBJECTS = {"onnxruntime": "`check --against onnxruntime`", None: "`check` of the passes"}
TIME_GOALS, MEMORY_GOAL = {"onnxruntime": 20, None: 40}, 6
FIRST_SAMPLES = 5
"""They prepare the layers, and the first four on which a layer is wrong are searched for causes."""
WIDTH, IMAGE = 8000, (1, 32, 1400, 1400)
PEAK = """
import resource, sys, qopt
report = qopt.check(qopt.load(sys.argv[1]), against=sys.argv[2] or None)
assert report.verdict in ("exact", "rounding"), report
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def images(count: int) -> Iterator[dict[str, np.ndarray]]:
    photographs = np.load(models.photographs("held-out"))["x"]
    for index in range(count):
        yield {"x": np.roll(photographs[None, index % len(photographs)], index, -1)}


def peer_seconds() -> float:
    """The CPU time of this process's children so far. Only Linux tells it while they run."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    tasks = (task for child in children for task in Path(f"/proc/{child}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def one_more_sample(path: Path, against: str | None, count: int) -> float:
    """Over one run of onnxruntime, which takes its turn between the samples."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, checks, runs = onnxruntime.InferenceSession(path, options), [], []

    def timed() -> Iterator[dict[str, np.ndarray]]:
        for inputs in images(FIRST_SAMPLES + count):
            session.run(None, inputs)
            start = time.process_time()
            session.run(None, inputs)
            runs.append(time.process_time() - start)
            start = time.process_time() + peer_seconds()
            yield inputs
            checks.append(time.process_time() + peer_seconds() - start)

    qopt.check(qopt.load(path), data=timed(), against=against, quiet=True)
    return np.mean(checks[FIRST_SAMPLES:]) / np.median(runs)


def convolution() -> onnx.ModelProto:
    """One QDQ layer between a float input and a float output of the same size."""
    channels = IMAGE[1]
    weights = np.random.default_rng(0).integers(-63, 64, (channels, channels, 3, 3), np.int8)
    scales = {"sx": 0.0213, "sw": 0.00171, "sy": 0.0517}
    constants = {k: np.float32(v) for k, v in scales.items()} | {"w": weights, "z": np.uint8(128)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "sx", "z"], ["xq"]),
        helper.make_node("DequantizeLinear", ["xq", "sx", "z"], ["xf"]),
        helper.make_node("DequantizeLinear", ["w", "sw"], ["wf"]),
        helper.make_node("Conv", ["xf", "wf"], ["yf"], pads=[1] * 4),
        helper.make_node("QuantizeLinear", ["yf", "sy", "z"], ["yq"]),
        helper.make_node("DequantizeLinear", ["yq", "sy", "z"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, IMAGE) for name in "xy")
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "layer", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def peak_bytes(path: Path, against: str | None) -> int:
    command = [sys.executable, "-c", scaling.LAUNCH, PEAK, path, against or ""]
    return 1024 * int(subprocess.check_output(command, env=os.environ | scaling.ENVIRONMENT))


def row(what: str, ratio: float, goal: object) -> None:
    print(f"| {what} | {ratio:.1f} | {goal} |", flush=True)


def memory_rows() -> None:
    dense = scaling.build(scaling.Network(1, WIDTH))
    dense.ir_version = 10
    layers = {"weights": (dense, WIDTH**2), "activations": (convolution(), np.prod(IMAGE))}
    with tempfile.TemporaryDirectory() as folder:
        for large, (model, elements) in layers.items():
            onnx.save(model, path := Path(folder, "layer.onnx"))
            for against, subject in SUBJECTS.items():
                what = f"Peak memory of {subject} with large {large}, over the largest float tensor"
                row(what, peak_bytes(path, against) / (4 * elements), f"at most {MEMORY_GOAL}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--form", default="qdq")
    parser.add_argument("--samples", type=int, default=24, help="timed ones")
    parser.add_argument("--only", choices=("time", "memory"))
    arguments = parser.parse_args()
    path = models.model(arguments.model, arguments.form)
    print("| Measure | Ratio | Goal |\n|---|---|---|")
    for against, subject in SUBJECTS.items() if arguments.only in (None, "time") else ():
        what = f"One more {arguments.model} sample in {subject}, over one onnxruntime run"
        ratio = one_more_sample(path, against, arguments.samples)
        row(what, ratio, f"at most {TIME_GOALS[against]}")
    if arguments.only in (None, "memory"):
        memory_rows()


if __name__ == "__main__":
    main()
