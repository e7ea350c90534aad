"""Compare the Arm targets, and qopt's own engines, with what an emulated Arm processor gives.

The first run fetches qemu, Debian's arm64 Python and this environment's packages for aarch64 into
build/arm, and installs nothing system-wide. It needs apt-get, dpkg, pip and micromamba. The exit
status is 1 on a difference.
"""

import argparse
import os
import pickle
import platform
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import qopt
from qopt.analysis.inputs import sample_inputs
from support.backends import BACK_ENDS
from support.backends.cases import run_lowered
from support.backends.layers import LAYERS, cases_of
from support.paths import ROOT

PACKAGES = ("numpy", "onnx", "onnxruntime", "ai-edge-litert", "llvmlite", "xdsl", "threadpoolctl")
COMPARED = (
    ("onnxruntime", np.uint8, "onnxruntime-arm"),
    ("onnxruntime", np.int8, "onnxruntime-arm"),
    ("xnnpack", np.int8, "xnnpack-arm"),
    ("tflite", np.int8, "tflite"),
)
ENGINE_TARGETS = ("integer", "onnxruntime-arm", "onnxruntime-avx2", "tflite")
PYTHON = "python3.11"


class Network:
    """A whole model, in the form of a single-op case."""

    op = "network"

    def __init__(self) -> None:
        self.arguments = sample_inputs(self.module())

    def module(self) -> Any:
        return qopt.load(ROOT / "examples/residual-cnn.mlir")


def set_up(folder: Path) -> None:
    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)

    if (ready := folder / "ready").exists():
        return
    for part in ("apt/lists/partial", "apt/cache/archives/partial"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "apt/status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures::": "arm64",
        "Dir::State::Lists": folder / "apt/lists",
        "Dir::State::status": folder / "apt/status",
        "Dir::Cache": folder / "apt/cache",
    }
    apt = ["apt-get", *(f"-o{name}={value}" for name, value in options.items())]
    run(*apt, "update")
    run(*apt, "install", "-y", "--download-only", "--no-install-recommends", PYTHON, "libstdc++6")
    for package in (folder / "apt/cache/archives").glob("*.deb"):
        run("dpkg", "-x", package, "root")
    run("micromamba", "create", "-y", "-p", "./qemu", "-c", "conda-forge", "qemu-execve-aarch64")
    run(
        *(sys.executable, "-m", "pip", "install", "--target=site", "--only-binary=:all:"),
        f"--python-version={PYTHON.removeprefix('python')}",
        *(f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")),
        *(f"{name}=={version(name)}" for name in PACKAGES),
    )
    ready.touch()


def emulated(folder: Path, cpu: str, jobs: dict[Any, Any]) -> dict[Any, Any]:
    """`work(jobs)` on the emulated processor."""
    with TemporaryDirectory() as scratch:
        Path(scratch, "qopt").symlink_to(ROOT)
        (file := Path(scratch, "jobs.pickle")).write_bytes(pickle.dumps(jobs))
        qemu = [folder / "qemu/bin/qemu-execve-aarch64", "-cpu", cpu, "-L", folder / "root"]
        subprocess.run(
            [*qemu, folder / "root/usr/bin" / PYTHON, __file__, "--inside", file],
            env=os.environ | {"PYTHONPATH": f"{folder / 'site'}:{scratch}"},
            check=True,
        )
        return pickle.loads(file.read_bytes())


def work(jobs: dict[Any, Any]) -> dict[Any, Any]:
    """Each job is `(runner, label): cases`. An engine's label is the target to lower to."""
    results: dict[Any, Any] = {}
    for (runner, label), cases in jobs.items():
        if runner in BACK_ENDS:
            results[runner, label] = BACK_ENDS[runner].run_all(cases)
            continue
        lowered = (qopt.lower(case.module(), label) for case in cases)
        results[runner, label] = [
            next(iter(qopt.Interpreter(module, runner, threads=2).run(case.arguments).values()))
            for module, case in zip(lowered, cases, strict=True)
        ]
    return results


def cases_for(name: str, dtype: type, **seeds: Any) -> list[Any]:
    back_end = BACK_ENDS[name]._replace(dtype=dtype)
    return [case for layer in LAYERS[name].values() for case in cases_of(back_end, layer, **seeds)]


def compare(title: str, cases: list[Any], ours: list[Any], theirs: list[Any]) -> int:
    differing, outputs = Counter[str](), Counter[str]()
    for case, mine, other in zip(cases, ours, theirs, strict=True):
        differing[case.op] += np.count_nonzero(mine != other)
        outputs[case.op] += other.size
    ops = ", ".join(f"{op} {n:,} of {outputs[op]:,}" for op, n in differing.items() if n)
    print(f"{title}: {differing.total():,} of {outputs.total():,} differ" + f" ({ops})" * bool(ops))
    return differing.total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", default="neoverse-n1", help="the processor that qemu emulates")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/arm")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if file := arguments.inside:
        assert platform.machine() == "aarch64"
        file.write_bytes(pickle.dumps(work(pickle.loads(file.read_bytes()))))
        return 0

    set_up(folder := arguments.folder.resolve())
    runtimes = {(name, dtype): cases_for(name, dtype) for name, dtype, _ in COMPARED}
    real, differing = emulated(folder, arguments.cpu, runtimes), 0
    for name, dtype, target in COMPARED:
        cases = runtimes[name, dtype]
        for tried in dict.fromkeys([target, name]):  # The x86 target shows what Arm changes.
            ours = [run_lowered(case, tried)[0] for case in cases]
            title = f"{name} on Arm, {dtype.__name__}, against the target {tried}"
            differing += compare(title, cases, ours, real[name, dtype]) * (tried == target)

    engines: dict[Any, Any] = {}
    for target in ENGINE_TARGETS:
        cases = cases_for("onnxruntime", np.int8 if target == "tflite" else np.uint8, seeds=[1])
        engines |= {(engine, target): [*cases, Network()] for engine in ("numpy", "native")}
    here, there = work(engines), emulated(folder, arguments.cpu, engines)
    for (engine, target), cases in engines.items():
        title = f"the {engine} engine under {target}, Arm against {platform.machine()}"
        differing += compare(title, cases, here[engine, target], there[engine, target])
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
