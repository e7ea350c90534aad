"""Sweeps over seeds and combinations are short, except in CI or with QOPT_THOROUGH set."""

import os

IN_CI = os.environ.get("CI") == "true"
THOROUGH = IN_CI or bool(os.environ.get("QOPT_THOROUGH"))


def effort(quick, thorough):
    return thorough if THOROUGH else quick


def some(items, every):
    """All of them if thorough, else an even sample."""
    return list(items)[:: effort(every, 1)]
