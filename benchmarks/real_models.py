"""Run `qopt check MODEL --against onnxruntime` on real models, and print what each run judged."""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import language_models
import models

MODELS = {
    "resnet50-qdq": partial(models.model, "resnet50", "qdq"),
    "mobilenetv2-qdq": partial(models.model, "mobilenetv2", "qdq"),
    "minilm-dynamic": partial(language_models.model, "minilm-dynamic"),
    "minilm-4bit": partial(language_models.model, "minilm-4bit"),
    "distilbert-qdq": partial(language_models.model, "distilbert-qdq"),
}


def is_fully_judged(name: str) -> bool:
    """Check one model, and print a line about it."""
    model = MODELS[name]()
    with TemporaryDirectory() as folder:
        path, start = Path(folder, "report.json"), time.perf_counter()
        command = ["qopt", "check", model, "--against", "onnxruntime", "--json", path]
        run = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if not path.exists():
            print(f"{name:16} no report: {run.stderr.strip()}", flush=True)
            return False
        report = json.loads(path.read_text())
    coverage, first = report["coverage"], report["first_wrong"]
    counts = ", ".join(f"{count} {what}" for what, count in coverage.items())
    where = f", first at '{first['name']}'" if first else ""
    print(f"{name:16} {seconds:6.1f} s  {counts}: {report['verdict']}{where}", flush=True)
    return coverage["judged"] == coverage["layers"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    judged = [is_fully_judged(name) for name in parser.parse_args().models]
    return 0 if all(judged) else 1


if __name__ == "__main__":
    sys.exit(main())
