"""Compare three targets with LiteRT, tflite-micro and XNNPACK, on seeded files of one op.

python tests/fuzz/tflite.py FROM TO [OP...]

A file is `refused` by the runtime, `unread` by qopt, `marked`, the `same`, or it `differs`.
"""

import gc
import sys
from collections import Counter

from support.litert_files import draw
from support.litert_runs import TARGETS, compare, run_runtime

BATCH = 250


def main(first, end, kinds):

    gc.set_threshold(100_000)
    outcomes, same = {target: Counter() for target in TARGETS}, Counter()
    for start in range(first, end, BATCH):
        seeds = range(start, min(start + BATCH, end))
        files = [draw(seed, kinds[seed % len(kinds)] if kinds else None) for seed in seeds]
        answers = [run_runtime(files, target) for target in TARGETS]
        for seed, drawn, *theirs in zip(seeds, files, *answers, strict=True):
            for target, outputs in zip(TARGETS, theirs, strict=True):
                try:
                    outcome, detail = compare(drawn, outputs, target)
                except Exception as error:
                    outcome, detail = "failed", f"{type(error).__name__}: {error}"
                outcomes[target][outcome] += 1
                same[drawn.kind, target] += outcome == "same"
                if outcome in ("differs", "failed"):
                    print(f"seed {seed}, {drawn.kind}, {target}: {detail}", flush=True)
    print("the same under", *TARGETS)
    for kind in sorted({kind for kind, _ in same}):
        print(f"{kind:30}", *(f"{same[kind, target]:4}" for target in TARGETS))
    for target, counts in outcomes.items():
        print(target, dict(sorted(counts.items())))
    return int(any(counts["differs"] or counts["failed"] for counts in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
