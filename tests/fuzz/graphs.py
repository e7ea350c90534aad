"""Put seeded random quantized graphs through the lowering, both engines and the checker.

python tests/fuzz/graphs.py FIRST_SEED COUNT
"""

import faulthandler
import gc
import sys
from collections import Counter

import numpy as np

import qopt
from qopt.checks.check.passes import check_passes
from qopt.checks.conform.cases.graphs import random_graph
from qopt.passes.pipelines import lowering_passes

SECONDS_PER_GRAPH = 120


def try_graph(model, inputs) -> str:
    """The verdict. Raises if the engines differ."""
    report, lowered = check_passes(qopt.load(model), lowering_passes(), inputs)
    native, plain = (qopt.Interpreter(lowered, e).run(inputs) for e in ("native", "numpy"))
    for name, values in plain.items():
        np.testing.assert_array_equal(native[name], values, strict=True)
    return report.verdict


def main(first: int, count: int) -> int:

    gc.set_threshold(100_000)
    outcomes = Counter()
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(SECONDS_PER_GRAPH, exit=True)
        try:
            outcome = detail = try_graph(*random_graph(seed))
        except qopt.Error as error:
            outcome, detail = "refused", error
        except Exception as error:
            outcome, detail = "failed", f"{type(error).__name__}: {str(error)[:300]}"
        outcomes[outcome] += 1
        if outcome not in ("exact", "rounding"):
            print(f"seed {seed}: {detail}", flush=True)
    print(dict(outcomes))
    return int(outcomes["wrong"] + outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
