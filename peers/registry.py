"""Finding a peer by its name."""

import os
import re
from importlib.util import find_spec

from ..dialects.outside import OUTSIDE_PEERS, universes
from ..errors import Error
from . import BUILT_IN, TIME_LIMIT
from .backend import built_in
from .client import WorkerClient
from .command import Command
from .outside import Outside
from .peer import Peer

PEER_NAME = re.compile(r"[A-Za-z][\w-]*")


def is_peer(name: object) -> bool:
    """Loading packages' entry points defines their peers. A path never is a peer's name."""
    if not isinstance(name, str) or not PEER_NAME.fullmatch(name):
        return False
    if name not in BUILT_IN and name not in OUTSIDE_PEERS:
        broken = universes()[1]
        if broken and name not in OUTSIDE_PEERS and not os.path.exists(name):
            raise Error(f"unknown peer '{name}'; {broken[0]}")
    return name in BUILT_IN or name in OUTSIDE_PEERS


def peer_names() -> str:
    return ", ".join([*BUILT_IN, *OUTSIDE_PEERS])


def find_peer(
    name: str | None = None, command: str | None = None, time_limit: float = TIME_LIMIT
) -> Peer:
    """A peer by its name, or else the one that a command runs."""
    if not 0 < time_limit <= 1e6:
        raise Error(f"the time limit must be above 0 and at most a million seconds: {time_limit}")
    if command is not None:
        return Command(command, time_limit)
    if name is None or not is_peer(name):
        raise Error(f"unknown peer '{name}'; there are {peer_names()}")
    if name not in BUILT_IN:
        return Outside(name, time_limit)
    backend = built_in(name)
    missing = [
        package
        for module, package in backend.packages.items()
        if not (find_spec(module.partition(".")[0]) and find_spec(module))
    ]
    if missing:
        raise Error(f"checking against {name} needs `pip install {' '.join(missing)}`")
    return WorkerClient(name, time_limit, backend)
