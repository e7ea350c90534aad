"""Times `qopt compare` on onnxruntime's dynamic distilgpt2, and holds it to its goals."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from models import FOLDER

MOST_SECONDS, MOST_GROWTH = 120, 1.1
_MAIN = "import sys; from qopt.cli.main import main; sys.exit(main())"
_BUILD = """
from quantize_transformers import data, dynamic_model
data("distilgpt2", "held-out"), dynamic_model("distilgpt2")
"""


def measure(count: int) -> tuple[str, float, float]:
    """The worst layer, the CPU seconds and the peak memory in MB."""
    with TemporaryDirectory() as work:
        data, report = Path(work, "data.npz"), Path(work, "report.json")
        with np.load(FOLDER / "distilgpt2-held-out.npz") as arrays:
            np.savez(data, **{name: arrays[name][:count] for name in arrays})
        models = [FOLDER / f"distilgpt2-{form}.onnx" for form in ("float", "ort-dynamic")]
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
    # A child's peak memory starts at its parent's, so another process builds the models.
    subprocess.run([sys.executable, "-c", _BUILD], cwd=Path(__file__).parent, check=True)
    (worst, seconds, many), (_, _, few) = measure(12), measure(3)
    return int("lm_head" not in worst or seconds > MOST_SECONDS or many > MOST_GROWTH * few)


if __name__ == "__main__":
    sys.exit(main())
