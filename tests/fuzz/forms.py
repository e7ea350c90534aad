"""Compare targets with their real back ends, on seeded cases from every row of their tables.

python tests/fuzz/forms.py FIRST_SEED COUNT [BACK_END[:OP]...]
"""

import sys
from collections import Counter

from support.backends import BACK_ENDS
from support.backends.differential import DRAWN, compare, host_target, table_of


def main(first: int, count: int, chosen: list[str]) -> int:

    faults = 0
    for name, _, op in (choice.partition(":") for choice in chosen or DRAWN):
        target = host_target(name)
        for row in (row for row in table_of(target) if op in ("", row.name)):
            seeds = range(first, first + count)
            outcomes = compare(BACK_ENDS[name], target, row, seeds)
            for seed, outcome in zip(seeds, outcomes, strict=True):
                if outcome.is_fault:
                    faults += 1
                    print(f"  seed {seed}: {outcome}")
            print(
                name, row.name, dict(Counter(outcome.verdict for outcome in outcomes)), flush=True
            )
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
