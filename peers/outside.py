"""A peer that was given to `qopt.extend.peer`. The worker finds it by loading its file again."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from ..analysis.judging.verdicts import Failed
from ..dialects.outside import OUTSIDE_PEERS, PLUGIN_PREFIX, blame_plugin, file_of
from ..errors import Error
from ..passes.plugins import plugin_flags, run_plugin
from .backend import Arrays, Backend, Run
from .client import WorkerClient

_LOADING = "QOPT_LOADING_PEER"
"""Set in a worker while it loads a peer's file, which must not start a worker in turn."""
_SCRIPT = """\
import importlib
import os
import runpy

def prepare(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return {namespace}[{function!r}](path)
"""


class Outside(WorkerClient):
    _IS_TRUSTED = False

    def __init__(self, name: str, time_limit: float) -> None:
        if _LOADING in os.environ:
            raise Error(
                "its file starts a check when loaded; put that under `if __name__ == '__main__'`"
            )
        prepare = OUTSIDE_PEERS[name]
        super().__init__(name, time_limit, Backend(takes_external_data=True))
        self.flags += plugin_flags(prepare)
        self._file = os.path.abspath(file_of(prepare))
        if not os.path.isfile(self._file):
            raise Error(f"the peer '{name}' runs in another process, so define it in a file")
        module = prepare.__module__
        is_script = module == "__main__" or module.startswith(PLUGIN_PREFIX)
        self._module = None if is_script else module
        try:
            self._start(Path.cwd())
        except Failed as failure:
            raise Error(f"the peer '{name}' cannot start: {failure}") from None

    def _start(self, folder: Path, **where: Any) -> None:
        path = [os.path.abspath(folder) for folder in sys.path]
        super()._start(Path.cwd(), file=self._file, module=self._module, path=path)

    def script(self) -> str:
        imported = f"vars(importlib.import_module({self._module!r}))"
        namespace = imported if self._module else f"runpy.run_path({self._file!r})"
        return _SCRIPT.format(namespace=namespace, function=OUTSIDE_PEERS[self.name].__name__)


def load_peer(name: str, file: str, module: str | None) -> Backend:
    """Called in the worker. The peer's failures name its file."""
    os.environ[_LOADING] = "1"
    if module:
        with blame_plugin(file, "cannot import it"):
            import_module(module)
    else:
        run_plugin(file)
    del os.environ[_LOADING]
    if name not in OUTSIDE_PEERS:
        raise Error("loading its file does not define it; move it to the file's top level")

    def prepare(path: Path) -> Run:
        with blame_plugin(file, "it failed"):
            prepared = OUTSIDE_PEERS[name](path)

        def run(inputs: Arrays) -> Arrays:
            with blame_plugin(file, "it failed"):
                return dict(prepared(dict(inputs)).items())

        return run

    return Backend(prepare)
