"""Give seeded mutants of valid files to every reader, and use whatever loads.

python tests/fuzz/readers.py FIRST_SEED COUNT [--quick]

Each must end in a result or a `qopt.Error`, within the caps. The others are kept in a temporary
folder. `--quick` leaves out the sources that are slow to collect or that need torch-mlir.
"""

import argparse
import contextlib
import faulthandler
import gc
import math
import multiprocessing
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import qopt
from qopt.analysis.inputs import sample_inputs
from qopt.checks.conform.cases.graphs import random_graph
from qopt.checks.lint import lint
from qopt.dialects.program import body_ops, entry
from qopt.dialects.tensors import shape_of
from qopt.formats import read
from qopt.formats.data import datasets
from qopt.formats.data import tensors as tensor_files
from qopt.numerics.targets import TARGETS, find_target
from support.corpus import SAMPLES, Corpus

CPU_SECONDS, MEMORY = 10, 4 * 2**30
MOST_ELEMENTS = 10**6
"""A model that declares a larger tensor may rightly need more than the caps, so it is not run."""
FINE = ("refused", "loaded", "ran")
TAKES_SAMPLES = b"func.func @main(%x: tensor<?x2x3xf32>) { func.return }"


def use_tensors(path: Path) -> str:
    """As one input, and as a data set."""
    with contextlib.suppress(qopt.Error):
        list(datasets.samples(path, entry(read(TAKES_SAMPLES, "samples.mlir"))))
    if path.suffix == ".bin":
        tensor_files.read_raw(str(path), (None, *SAMPLES.shape[1:]), SAMPLES.dtype)
    else:
        getattr(tensor_files, f"read_{path.suffix[1:]}")(str(path))
    return "loaded"


def succeeds(step) -> bool:
    try:
        step()
    except qopt.Error as error:
        if "not enough memory" in str(error):  # Only the cap stopped it.
            raise MemoryError(error) from error
        return False
    return True


def run_lowered(module, target) -> None:
    """Where a program is all integers, the engines must agree, however odd it is."""
    lowered, inputs = qopt.lower(module, target), sample_inputs(module)
    native = qopt.run(lowered, inputs)
    if all(op.dialect_name() == "qint" or not op.operands for op in body_ops(entry(lowered))):
        for name, values in qopt.Interpreter(lowered, "numpy").run(inputs).items():
            np.testing.assert_array_equal(native[name], values, strict=True)


def use_model(module, target, rng: random.Random, folder: Path) -> str:
    """One step's refusal does not spare the others."""
    function = entry(module)
    values = [*function.args, *(result for op in body_ops(function) for result in op.results)]
    if any(math.prod(size or 8 for size in shape_of(v)) > MOST_ELEMENTS for v in values):
        return "loaded"
    for step in (
        lambda: qopt.run(module, sample_inputs(module)),
        lambda: qopt.check(module, target=target, quiet=True).to_json(),
        lambda: lint(module, target),
        lambda: qopt.save(module, folder / "written.onnx"),
        lambda: qopt.lower(read(str(module).encode(), "written.mlir")),
    ):
        if rng.random() < 0.25:
            succeeds(step)
    return "ran" if succeeds(lambda: run_lowered(module, target)) else "loaded"


def use(reader: str, path: Path, seed: int) -> str:
    rng = random.Random(seed)
    try:
        if reader == "tensors":
            return use_tensors(path)
        if reader == "target":
            target = find_target(path)
            return use_model(qopt.load(random_graph(seed)[0]), target, rng, path.parent)
        target = rng.choice(["integer"] * 8 + list(TARGETS))
        return use_model(qopt.load(path), target, rng, path.parent)
    except qopt.Error:
        return "refused"


def work(corpus: Corpus, seeds: range, folder: Path, pipe) -> None:
    """Sends each seed's reader, and then its outcome."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        reader, suffix, data = corpus.mutant(seed)
        (path := folder / f"{seed}{suffix}").write_bytes(data)
        pipe.send(reader)
        try:
            outcome = use(reader, path, seed)
            path.unlink()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            outcome = f"{places}: {type(error).__name__}: {str(error)[:200]!r}"
        pipe.send(outcome)


def outcomes(corpus: Corpus, seeds: range, folder: Path):
    """Each seed with its reader and outcome. A worker that dies is replaced."""
    context, worker = multiprocessing.get_context("fork"), None
    for index, seed in enumerate(seeds):
        if worker is None:
            pipe, end = context.Pipe(duplex=False)
            worker = context.Process(target=work, args=(corpus, seeds[index:], folder, end))
            worker.start()
            end.close()
        reader = "the mutator"
        try:
            reader = pipe.recv()
            outcome = pipe.recv()
        except EOFError:
            worker.join()
            late = worker.exitcode == -signal.SIGPROF
            worker, outcome = None, "out of time" if late else f"died with {worker.exitcode}"
        yield seed, reader, outcome


def main(corpus: Corpus, first: int, count: int) -> int:
    folder, counts = Path(tempfile.mkdtemp(prefix="qopt-mutants-")), Counter()
    for seed, reader, outcome in outcomes(corpus, range(first, first + count), folder):
        counts[reader, outcome if outcome in FINE else "failed"] += 1
        if outcome not in FINE:
            print(f"seed {seed}, {reader}: {outcome}", flush=True)
    for reader in sorted({reader for reader, _ in counts}):
        print(f"{reader}:", ", ".join(f"{counts[reader, x]} {x}" for x in (*FINE, "failed")))
    if failed := any(outcome == "failed" for _, outcome in counts):
        print(f"The failing files are in {folder}")
    else:
        shutil.rmtree(folder)
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    sys.exit(main(Corpus(wide=not arguments.quick), arguments.first, arguments.count))
