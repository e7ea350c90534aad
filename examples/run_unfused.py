"""A peer for `qopt check MODEL --against-command 'python examples/run_unfused.py'`.

It runs onnxruntime with every optimization off, so QDQ layers are computed in float32. To judge
another stack, replace `run`. docs/peers.md gives the contract.
"""

import os
import sys

import numpy as np


def run(model: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


if __name__ == "__main__":
    model, inputs, outputs = sys.argv[1:]
    np.savez(outputs, **run(model, dict(np.load(inputs))))
