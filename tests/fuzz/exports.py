"""Run the linalg export of seeded random graphs in IREE, under each target in turn.

python tests/fuzz/exports.py FIRST_SEED COUNT
"""

import sys
from collections import Counter

from iree.compiler import CompilerToolError

import qopt
from qopt.checks.conform.cases.graphs import random_graph
from qopt.numerics.targets import TARGETS
from support.exports import differing, lowered


def main(first: int, count: int) -> int:
    outcomes, targets = Counter(), ["integer"] * 4 + list(TARGETS)
    for seed in range(first, first + count):
        target = targets[seed % len(targets)]
        try:
            case = lowered(*random_graph(seed), target)
            outcome = "differs" if differing({seed: case}) else "same"
        except qopt.Error:
            outcome = "refused"
        except CompilerToolError:
            outcome = "IREE fails to compile it"
        outcomes[outcome] += 1
        if outcome not in ("same", "refused"):
            print(f"seed {seed}, {target}: {outcome}", flush=True)
    print(dict(outcomes))
    return int(outcomes["differs"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
