"""A peer that was given to `qopt.extend.peer`, as worker.py runs it."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

_loaded: dict[str, Any] = {}


def load(path: Path, request: dict[str, Any]) -> None:
    # qopt itself may be found only on the caller's path.
    sys.path[:] = request["path"]
    load_peer = import_module("qopt.peers.outside").load_peer
    _loaded["prepare"] = load_peer(request["name"], request["file"], request["module"])


def prepare(path: Path, request: dict[str, Any]) -> Any:
    return _loaded["prepare"](path)
