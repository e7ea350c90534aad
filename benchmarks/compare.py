"""Times `qopt compare` on onnxruntime's dynamic distilgpt2, and holds it to its targets.

The folder holds distilgpt2-float.onnx, distilgpt2-ort-dynamic.onnx and distilgpt2-held-out.npz.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

MOST_SECONDS, MOST_GROWTH = 120, 1.1
_MAIN = "import sys; from qopt.cli.main import main; sys.exit(main())"


def measure(folder: Path, count: int) -> tuple[str, float, float]:
    """The worst layer, the CPU seconds and the peak memory in MB."""
    with TemporaryDirectory() as work:
        data, report = Path(work, "data.npz"), Path(work, "report.json")
        with np.load(folder / "distilgpt2-held-out.npz") as arrays:
            np.savez(data, **{name: arrays[name][:count] for name in arrays})
        models = [folder / f"distilgpt2-{form}.onnx" for form in ("float", "ort-dynamic")]
        command = [sys.executable, "-c", _MAIN, "compare", *models, "--data", data, "--quiet"]
        child = subprocess.Popen(
            [*command, "--json", report], env={**os.environ, "OMP_NUM_THREADS": "1"}
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("qopt compare failed")
        worst = json.loads(report.read_text())["layers"][0]["name"]
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{count} samples: {seconds:.0f} s, {megabytes:.0f} MB, worst layer {worst}", flush=True)
    return worst, seconds, megabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/models"))
    folder = parser.parse_args().folder
    (worst, seconds, many), (_, _, few) = measure(folder, 12), measure(folder, 3)
    return int("lm_head" not in worst or seconds > MOST_SECONDS or many > MOST_GROWTH * few)


if __name__ == "__main__":
    sys.exit(main())
