"""Time a whole lowering, in a fresh process, against torch-mlir's. Prints a Markdown table."""

import argparse
import os
import statistics
import subprocess
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

import models
from timing import in_turns

SCRIPTS = Path(sysconfig.get_path("scripts"))

# With no garbage collection and no clean-up, this is the least that any command can take.
IMPORTS = "import gc, os; gc.disable(); import numpy, onnx, xdsl.dialects.func; os._exit(0)"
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
    path = models.model("resnet18", "qdq")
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
        imports = partial(run, [SCRIPTS / "python", "-c", IMPORTS])
        theirs, lowering, floor = in_turns([peers, ours, imports], rounds, warm=False)
    command = [SCRIPTS / "python", "-c", PREPARE, models.model("resnet50", "qdq")]
    preparing = statistics.median(float(run(command).stdout) for _ in range(rounds))
    print("| Work | Time | Goal |\n|---|---|---|")
    print(f"| `iree-import-onnx`, then `torch-mlir-opt` to linalg | {theirs:.2f} s | |")
    print(f"| `qopt-opt -p lower-to-integer` | {lowering:.2f}x | 0.6x |")
    print(f"| Only importing NumPy, onnx and xDSL | {floor:.2f}x | |")
    print(
        f"| Preparing resnet50 for the native engine, and one run | {preparing / theirs:.2f}x | |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each side")
    start_up(parser.parse_args().rounds)
