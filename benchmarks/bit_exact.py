"""Count the logits of whole QOperator networks that differ between qopt and onnxruntime.

onnxruntime runs with exact sums against the target `onnxruntime`. If this processor makes its
default saturate, that runs too, against `onnxruntime-avx2`. The exit status is 1 on a difference.
"""

import argparse
import sys
from pathlib import Path

import models
import numpy as np
from runtime import onnxruntime

import qopt


def onnxruntime_logits(path: Path, images: np.ndarray, exact_sums: bool) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, {"x": images})[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet18", "mobilenetv2"]
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=default)
    images, status = np.load(models.photographs("held-out"))["x"], 0
    for name in parser.parse_args().models:
        path = models.model(name, "qoperator")
        exact, by_default = (onnxruntime_logits(path, images, sums) for sums in (True, False))
        expected = {"onnxruntime": exact}
        if (exact != by_default).any():
            expected["onnxruntime-avx2"] = by_default
        for target, logits in expected.items():
            lowered = qopt.lower(qopt.load(path), target=target)
            differing = np.count_nonzero(qopt.run(lowered, {"x": images})["logits"] != logits)
            print(f"{name}, {target}: {differing} of {logits.size} logits differ", flush=True)
            status |= differing > 0
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
