"""Plant every kind of fault at every node of the tests' small models, and count what is found."""

import argparse
import logging
import random
import sys
from collections import Counter

from support import mutants as suite
from support.planting import KINDS
from support.small_models import MODELS

COLUMNS = ("found", "misplaced", "missed", "within bound", "cancelled", "false alarm")


def outcome(mutant: suite.Mutant, route: str) -> str:
    """One of `COLUMNS`. What is not right is printed."""
    if not suite.is_beyond_bound(mutant):
        return "within bound"
    report = suite.check(mutant, route)
    blamed = suite.blamed(report)
    if blamed == suite.own_layer(mutant)[0]:
        return "found"
    if not blamed and suite.is_cancelled(mutant):
        return "cancelled"
    print(*mutant, f"({route}): {report['verdict']}, first at {blamed}", flush=True)
    return "misplaced" if blamed else "missed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--routes", nargs="+", choices=suite.ROUTES, default=suite.ROUTES)
    parser.add_argument("--most", type=int, help="nodes for each model and kind; by default, all")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # onnxruntime's quantizers report every node.
    rows: dict[str, Counter[str]] = {}
    for model in arguments.models:
        planted = []
        for kind in arguments.kinds:
            found = suite.mutants(model, kind)
            planted += random.Random(kind).sample(found, len(found))[: arguments.most]
        for route in arguments.routes:
            counts = rows[f"{model}, {route}"] = Counter(outcome(m, route) for m in planted)
            counts["false alarm"] = int(suite.raises_alarm(suite.check(suite.Mutant(model), route)))
    print(" " * 20, *(f"{column:>12}" for column in COLUMNS))
    for name, counts in rows.items():
        print(f"{name:20}", *(f"{counts[column]:12}" for column in COLUMNS))
    total = sum(rows.values(), Counter[str]())
    return int(any(total[column] for column in ("misplaced", "missed", "false alarm")))


if __name__ == "__main__":
    sys.exit(main())
