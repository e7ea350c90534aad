"""Sweeps over seeds and combinations are short, unless QOPT_THOROUGH is set."""

import os

THOROUGH = bool(os.environ.get("QOPT_THOROUGH"))


def effort(quick, thorough):
    return thorough if THOROUGH else quick


def some(items, every):
    """All of them if thorough, else an even sample."""
    return list(items)[:: effort(every, 1)]
