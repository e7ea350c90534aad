"""Times `qopt prove` on ResNet-50, and runs ResNet-18's witness of an overflow in onnxruntime."""

import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import models
import numpy as np

import qopt

onnxruntime: Any = import_module("onnxruntime")
MOST_SECONDS = 30


def is_quick(path: Path, target: str) -> bool:
    start = time.process_time()
    layers = qopt.prove(qopt.load(path), target).to_json()["layers"]
    seconds, counts = time.process_time() - start, Counter(layer["verdict"] for layer in layers)
    print(f"{path.name} under {target}: {seconds:.0f} s of CPU time, {dict(counts)}", flush=True)
    return seconds < MOST_SECONDS and not counts["unjudged"]


def shows_overflow(path: Path) -> bool:
    """onnxruntime's integer kernel against its own float ops, so that qopt is not the judge."""
    proof = qopt.prove(qopt.load(path), "onnxruntime")
    wrong = [layer for layer in proof.to_json()["layers"] if layer["verdict"] == "wrong"]
    if [layer["name"] for layer in wrong] != ["layer1.0.conv1"]:
        return False
    with TemporaryDirectory() as work:
        (folder,) = (x for x in proof.write_witnesses(work) if x.name.endswith("layer1.0.conv1"))
        inputs, results = dict(np.load(folder / "inputs.npz")), list[Any]()
        for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"):
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
            options.add_session_config_entry("session.x64quantprecision", "1")
            session = onnxruntime.InferenceSession(folder / "model.onnx", options)
            results.append(np.asarray(session.run(None, inputs)[0], int))
    steps = np.abs(results[0] - results[1]).max()
    print(f"layer1.0.conv1: {wrong[0]['max_steps']} steps proved, {steps} in onnxruntime")
    return steps == wrong[0]["max_steps"]


def main() -> int:
    small, large = (models.model(name, "qdq") for name in ("resnet18", "resnet50"))
    passed = [is_quick(large, name) for name in ("integer", "onnxruntime")]
    return int(not all([*passed, shows_overflow(small)]))


if __name__ == "__main__":
    sys.exit(main())
