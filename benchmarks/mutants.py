"""Plant each kind of fault in the tests' small models, and count what each source finds."""

import argparse
import logging
import sys
from collections import Counter
from itertools import islice
from unittest import mock

from support import mutants as suite
from support.planting import KINDS
from support.stacks import SOURCES, blamed, passes

COLUMNS = ("right layer", "other layer", "no layer", "unjudged", "passed")


def outcome(mutant: suite.Mutant, source: str) -> str:
    """One of `COLUMNS`. A mutant that passes, or is blamed on another layer, is printed."""
    report = suite.check(mutant, source)
    layer = blamed(report)
    if layer == suite.own_layer(mutant)[0]:
        return "right layer"
    if layer or passes(report):
        print(*mutant, f"({source}): {report.verdict}, first at {layer}", flush=True)
        return "other layer" if layer else "passed"
    return "no layer" if report.verdict == "wrong" else "unjudged"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    models = [model for model in suite.MODELS if model != "static"]
    add("--models", nargs="+", choices=suite.MODELS, default=models)
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--sources", nargs="+", choices=(*SOURCES, "command"), default=SOURCES)
    add("--all", action="store_true", help="at every node; by default, at a seeded one")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # onnxruntime's quantizers report every node.
    rows: list[tuple[str, str, Counter[str], str]] = []
    has_failed = False
    for model in arguments.models:
        most = None if arguments.all else 1
        planted = [m for kind in arguments.kinds for m in islice(suite.mutants(model, kind), most)]
        for source in arguments.sources:
            counts = Counter(outcome(mutant, source) for mutant in planted)
            unchanged = suite.check(suite.Mutant(model), source)
            has_failed |= counts["passed"] > 0 or not suite.is_fair(unchanged, model, source)
            rows.append((model, source, counts, unchanged.verdict))
    print(" " * 24, *(f"{column:>12}" for column in (*COLUMNS, "unchanged")))
    for model, source, counts, verdict in rows:
        print(f"{model:13} {source:10}", *(f"{counts[c]:12}" for c in COLUMNS), f"{verdict:>12}")
    for source in arguments.sources:
        total = sum((counts for _, own, counts, _ in rows if own == source), Counter[str]())
        print(f"{source}: {total['right layer']} of {total.total()} blamed on the right layer")
    return int(has_failed)


if __name__ == "__main__":
    # The search for causes is most of a check's time, and no verdict's.
    with mock.patch("qopt.checks.diagnosis.causes.find_cause", return_value=None):
        sys.exit(main())
