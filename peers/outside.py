"""Finds a peer that was given to `qopt.extend.peer` again, in the process that is to run it."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from ..dialects.outside import OUTSIDE_PEERS, blame_plugin
from ..errors import Error
from ..passes.plugins import run_plugin
from .process import LOADING
from .worker import Arrays

_Run = Callable[[Arrays], Arrays]


def load_peer(name: str, file: str, module: str | None) -> Callable[[Path], _Run]:
    """Gives the peer's function that prepares a model. Its failures name its file."""
    os.environ[LOADING] = "1"
    if module:
        with blame_plugin(file, "cannot import it"):
            import_module(module)
    else:
        run_plugin(file)
    del os.environ[LOADING]
    if name not in OUTSIDE_PEERS:
        raise Error("loading its file does not define it; move it to the file's top level")

    def prepare(path: Path) -> _Run:
        with blame_plugin(file, "it failed"):
            prepared = OUTSIDE_PEERS[name](path)

        def run(inputs: Arrays) -> Arrays:
            with blame_plugin(file, "it failed"):
                return dict(prepared(dict(inputs)).items())

        return run

    return prepare
