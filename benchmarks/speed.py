"""Time qopt and its peers in turns. Prints a Markdown table."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import minilm
import models
import numpy as np
import onnx.reference
import onnxruntime
from threadpoolctl import threadpool_limits
from timing import in_turns, seconds

import qopt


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each side")
    inference(parser.parse_args().rounds)
