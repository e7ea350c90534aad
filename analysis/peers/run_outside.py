"""A peer that was given to `qopt.extend.peer`, as worker.py runs it."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

Arrays = dict[str, Any]
_loaded: dict[str, Any] = {}


def load(path: Path, request: dict[str, Any]) -> None:
    sys.path[:] = request["path"]
    from qopt.analysis.peers.process import LOADING
    from qopt.dialects.outside import OUTSIDE_PEERS, blame_plugin
    from qopt.errors import Error
    from qopt.passes.plugins import run_plugin

    os.environ[LOADING] = "1"
    if request["module"]:
        with blame_plugin(request["file"], "cannot import it"):
            import_module(request["module"])
    else:
        run_plugin(request["file"])
    del os.environ[LOADING]
    if request["name"] not in OUTSIDE_PEERS:
        raise Error("loading its file does not define it; move it to the file's top level")
    _loaded["prepare"] = OUTSIDE_PEERS[request["name"]]
    _loaded["blame"] = lambda: blame_plugin(request["file"], "it failed")


def prepare(path: Path, request: dict[str, Any]) -> Callable[[Arrays], Arrays]:
    with _loaded["blame"]():
        prepared = _loaded["prepare"](path)

    def run(inputs: Arrays) -> Arrays:
        with _loaded["blame"]():
            return dict(prepared(inputs).items())

    return run
