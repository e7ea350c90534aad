"""A peer that is the user's command: `CMD MODEL INPUTS.npz OUTPUTS.npz`."""

import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..errors import Error
from ..guard import note_read
from ..text import printable
from .backend import Backend
from .child import Child
from .models import PeerModel
from .peer import Malformed, Peer, most_bytes
from .worker import INPUTS, OUTPUTS

_ONNX = Backend(starts_slowly=True)
_TFLITE = Backend(format="tflite", allowances="litert_allowances:XNNPACK", starts_slowly=True)
_SCRIPT = """\
import os
import subprocess

def prepare(path):
    def run(inputs):
        np.savez(f"{{path}}.in.npz", **inputs)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        subprocess.run([*{words!r}, path, f"{{path}}.in.npz", f"{{path}}.out.npz"], check=True)
        return np.load(f"{{path}}.out.npz")

    return run
"""


class Command(Peer):
    backend = _ONNX

    def __init__(self, command: str, time_limit: float) -> None:
        super().__init__(command, ["--against-command", command], time_limit)
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise Error(f"the command '{printable(command)}': {error}") from None
        if not self._words or not shutil.which(self._words[0]):
            raise Error(f"the command '{printable(command)}' names no program that can be run")
        for word in self._words:
            note_read(word)

    def expect(self, module: ModuleOp) -> None:
        from ..formats.tflite.origin import original

        self.backend = _TFLITE if original(module) else _ONNX

    def script(self) -> str:
        return _SCRIPT.format(words=self._words)

    def _execute(self, folder: Path, model: PeerModel, disabled: Sequence[str]) -> None:
        with model.placed_in(folder):
            self._call([folder / name for name in (model.file, INPUTS, OUTPUTS)], model)

    def _call(self, paths: list[Path], model: PeerModel) -> None:
        # A command may write arrays that were not asked for.
        most = most_bytes(model.outputs.values()) + 2**28
        child = Child([*self._words, *map(str, paths)])
        deadline = time.monotonic() + self.time_limit
        try:
            while child.process.poll() is None:
                if time.monotonic() >= deadline:
                    raise self._timed_out()
                with suppress(OSError):
                    if paths[2].stat().st_size > most:
                        raise Malformed(f"it wrote over {most:,} bytes, far more than its outputs")
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(0.05)
            if child.process.returncode:
                raise child.failure()
        finally:
            child.end()
