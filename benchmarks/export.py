"""Run the linalg export of real networks in IREE, and time it beside IREE's own import.

Prints a Markdown table. The exit status is 1 if a logit differs from the interpreter's.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
from iree import runtime
from speed import SCRIPTS, in_turns

import qopt

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]


def call(command: str, *arguments: object) -> None:
    subprocess.run([SCRIPTS / command, *map(str, arguments)], check=True)


def compiled(source: Path) -> Callable[[np.ndarray], np.ndarray]:
    call("iree-compile", source, *FLAGS, "-o", binary := source.with_suffix(".vmfb"))
    module = runtime.load_vm_flatbuffer(binary.read_bytes(), driver="local-sync")
    return lambda x: np.array(module.main(x).to_host())


def own_import(path: Path, output: Path) -> None:
    """With the same fixed batch as the export."""
    model = onnx.load(path)
    model.graph.name = "main"
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, fixed := output.with_suffix(".onnx"))
    call("iree-import-onnx", fixed, "-o", output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet18", "mobilenetv2"]
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=default)
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each side")
    arguments = parser.parse_args()
    images, status = np.load(models.photographs("held-out"))["x"], 0
    print("| Model | Logits that differ | IREE, its own import | IREE, the export |")
    print("|---" * 4 + "|")
    for name in arguments.models:
        path = models.model(name, "qdq")
        with tempfile.TemporaryDirectory() as folder:
            exported, imported = Path(folder, "exported.mlir"), Path(folder, "imported.mlir")
            flags = ["-p", "lower-to-integer", "-t", "linalg", "--dim", "x:0=1", "-o", exported]
            call("qopt-opt", path, *flags)
            own_import(path, imported)
            runners = [compiled(imported), compiled(exported)]
        expected = qopt.run(qopt.lower(qopt.load(path)), {"x": images})["logits"]
        logits = np.concatenate([runners[1](image[None]) for image in images])
        differing = np.count_nonzero(logits.view(np.uint32) != expected.view(np.uint32))
        theirs, ratio = in_turns([partial(run, images[:1]) for run in runners], arguments.rounds)
        cells = [name, f"{differing} of {logits.size:,}", f"{theirs * 1e3:.1f} ms"]
        print("|", " | ".join(cells), f"| {ratio:.2f}x |", flush=True)
        status |= differing > 0
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
