"""Measure how load, lower and check grow with the nodes and the weights, and print a table.

Exits with 1 if anything grows faster than linearly, or if lowering needs too much memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

STEPS = ("load", "lower", "check")
NOISE = 1.5
"""How far a shared machine's CPU time may exceed proportion before it counts as superlinear."""
FIXED_MEGABYTES, COPIES_OF_WEIGHTS = 300, 3
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Left alone, glibc recycles pages only once it has freed a block below 32 MB, which would
    # spare the small models page faults that the large ones pay. These treat both alike.
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
    "MALLOC_TRIM_THRESHOLD_": str(2**25),
}

# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCH = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', *sys.argv[1:]]))"
MEASURE = """
import resource, sys, time
import onnx, qopt
load, step = qopt.load, sys.argv[2]
start = time.process_time()
module = load(sys.argv[1])
if step == "against":
    other = load(sys.argv[1] + ".faulty.onnx")
    start = time.process_time()
    result = qopt.check(module, against=other)
elif step != "load":
    start = time.process_time()
    result = getattr(qopt, step)(module)
print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
if step == "lower":
    assert not any(op.name == "onnx.MatMul" for op in result.walk())
if step == "check":
    assert result.verdict != "wrong"
if step == "against":
    assert [layer["verdict"] for layer in result.to_json()["layers"]].count("wrong") == 1
"""


class Network(NamedTuple):
    layers: int
    width: int
    weights: type = np.int8

    @property
    def megabytes(self) -> float:
        return self.layers * self.width**2 * np.dtype(self.weights).itemsize / 1e6


# Each pair grows tenfold.
SERIES = {
    "nodes": (Network(200, 16), Network(2000, 16)),
    "file": (Network(200, 16), Network(2000, 16)),  # Checked against a faulty copy.
    "int8": (Network(4, 2500), Network(40, 2500)),
    "float": (Network(4, 1250, np.float32), Network(40, 1250, np.float32)),
    "one-layer": (Network(1, 5000), Network(1, 15811)),
}


def build(network: Network) -> onnx.ModelProto:
    """A chain of QDQ dense layers. Float weights pass through a QuantizeLinear."""
    random, width = np.random.default_rng(0), network.width
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in "xy")
    graph = helper.make_graph([], "chain", [x], [y])

    def constant(name: str, values: np.ndarray | np.generic) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def node(op_type: str, *inputs: str) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [name := f"n{len(graph.node)}"]))
        return name

    zero, value = constant("zero", np.int8(0)), "x"
    for layer in range(network.layers):
        scale = constant(f"sx{layer}", np.float32(random.uniform(0.02, 0.03)))
        value = node("DequantizeLinear", node("QuantizeLinear", value, scale, zero), scale, zero)
        step = np.float32(0.04 / width**0.5)
        # Of 7 bits, so that onnxruntime is right on processors without VNNI too.
        codes = random.integers(-63, 64, (width, width), np.int8)
        scale = constant(f"sw{layer}", step)
        w = constant(f"w{layer}", codes if network.weights is np.int8 else codes * step)
        if network.weights is not np.int8:
            w = node("QuantizeLinear", w, scale, zero)
        value = node("Relu", node("MatMul", value, node("DequantizeLinear", w, scale, zero)))
    graph.node[-1].output[0] = "y"
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def plant_fault(model: onnx.ModelProto) -> None:
    """Make the first layer's weight scale four times too large."""
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "sw0")
    scale.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(scale) * 4), "sw0"))


def cost(path: Path, step: str) -> tuple[float, float]:
    """The step's CPU seconds, and the peak megabytes of a process that loads and then takes it."""
    command = [sys.executable, "-c", LAUNCH, MEASURE, path, step]
    runs: list[tuple[float, int]] = []
    while len(runs) < 3 and sum(seconds for seconds, _ in runs) < 3:  # Short runs are noisy.
        seconds, peak = subprocess.check_output(command, env=os.environ | ENVIRONMENT).split()
        runs.append((float(seconds), int(peak)))
    seconds, peak = min(runs)
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(series: str, path: Path) -> list[str]:
    """Print the series' rows, and give the bounds that it breaks."""
    broken: list[str] = []
    costs: list[dict[str, tuple[float, float]]] = []
    for network in SERIES[series]:
        onnx.save(model := build(network), path)
        steps = {step: step for step in STEPS}
        if series == "file":
            plant_fault(model)
            onnx.save(model, f"{path}.faulty.onnx")
            steps["check"] = "against"
        costs.append({column: cost(path, step) for column, step in steps.items()})
        cells = [f"{seconds:.2f} s, {peak:.0f} MB" for seconds, peak in costs[-1].values()]
        row = [f"`{series}`", f"{len(model.graph.node):,}", f"{network.megabytes:.1f} MB", *cells]
        print("|", " | ".join(row), "|", flush=True)
        if costs[-1]["lower"][1] > COPIES_OF_WEIGHTS * network.megabytes + FIXED_MEGABYTES:
            broken.append(f"{series}: loading and lowering need too much memory")
    for step in STEPS:
        if max(np.divide(costs[1][step], costs[0][step])) > 10 * NOISE:
            broken.append(f"{series}: {step} grows faster than linearly")
    return broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", nargs="+", choices=SERIES, default=list(SERIES))
    arguments = parser.parse_args()
    print("| Series | Nodes | Weights | Load | Lower | Check |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        broken = [line for series in arguments.series for line in measure(series, path)]
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    main()
