"""Runs `qopt conform` in full, and holds it to what it must find, and must not."""

import argparse
import shlex
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import qopt

MOST_SECONDS = 300
"""For onnxruntime."""
_INTEGER = [sys.executable, str(Path(__file__).parents[1] / "examples/run_qopt.py"), "integer"]
WANTED = {
    "onnxruntime": {
        "DoubleQDQPairsRemover",
        "WeightBiasQuantization",
        "QDQSelectorActionTransformer",
    },
    "iree": {"bias-unscaled"},
    "integer": set(),
}


def misses(name: str) -> list[str]:
    peer = {"against_command": shlex.join(_INTEGER)} if name == "integer" else {"against": name}
    start = time.monotonic()
    with TemporaryDirectory() as out:
        report = qopt.conform(**peer, out=out, quiet=True)
    seconds, findings = time.monotonic() - start, report.to_json()["findings"]
    print(f"{name}, in {seconds:.0f} s:\n{report}\n", flush=True)
    found = {x[key] for x in findings if x["reproducer"] for key in ("cause", "peer_pass")}
    missed = [f"{fault} was not reproduced" for fault in WANTED[name] - found]
    if name == "integer" and not report.passed:
        missed.append("qopt's own arithmetic does not pass")
    if name == "onnxruntime" and seconds > MOST_SECONDS:
        missed.append(f"onnxruntime took over {MOST_SECONDS} s")
    return missed


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", choices=WANTED, action="append", help="default: all")
    missed = [miss for name in parser.parse_args().peer or WANTED for miss in misses(name)]
    return "\n".join(missed) or None


if __name__ == "__main__":
    sys.exit(main())
