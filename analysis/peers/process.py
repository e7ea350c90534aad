"""Other stacks, run in a process of their own and spoken to through files."""

import os
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Self, cast

from xdsl.dialects.builtin import ModuleOp

from ...dialects.locations import printable
from ...dialects.program import entry, input_ports, output_ports
from ...errors import Error
from ...formats.tensor_files import numpy_dtype, read_npz
from ...numerics.arrays import Array, compatible
from ..judging.verdicts import Failed
from .worker import FILES, save_arrays

PACKAGES = {
    "onnxruntime": {"onnxruntime": "onnxruntime"},
    "iree": {"iree.compiler": "iree-base-compiler", "iree.runtime": "iree-base-runtime"},
}
"""For each built-in peer, the modules that it needs and the packages that hold them."""
TIME_LIMIT = 300.0


class Peer:
    """Close it when done, or use it in a `with`. It starts again if it is run once more."""

    def __init__(self, name: str, flags: Sequence[str], time_limit: float) -> None:
        self.name, self.time_limit = name, time_limit
        self.flags = [*flags, *("--time-limit", f"{time_limit:g}") * (time_limit != TIME_LIMIT)]
        """The arguments of `qopt check` that select it."""

    def run(self, module: ModuleOp, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Raises `Failed` for the peer's faults, and `Error` if qopt cannot ask it."""
        from ...formats.onnx_writer import export_model

        function = entry(module)
        for port in (*input_ports(function), *output_ports(function)):
            if numpy_dtype(port.dtype) != port.dtype:
                raise Error(f"an .npz file cannot carry {port.dtype} to or from a peer")
        with TemporaryDirectory(prefix="qopt-") as folder:
            model, given, results = (Path(folder, name) for name in FILES)
            model.write_bytes(export_model(module).SerializeToString())
            save_arrays(given, inputs)
            self._execute(Path(folder))
            try:
                outputs = read_npz(str(results))
            except Error as error:
                raise Failed(str(error).replace(folder + os.sep, "")) from None
        for port in output_ports(function):
            if (got := outputs.get(port.name)) is None:
                raise Failed(f"it gave no output '{printable(port.name)}'")
            if got.dtype != port.dtype or not compatible(got.shape, port.shape):
                raise Failed(f"it gave {got.dtype} of {list(got.shape)} for {port.value.type}")
        return outputs

    def _execute(self, folder: Path) -> None:
        raise NotImplementedError

    def _timed_out(self) -> Failed:
        return Failed(f"it gave no result in {self.time_limit:g} s")

    def close(self) -> None:
        """End any process that is still running."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Process:
    """A child whose own children end with it, and whose last words are kept."""

    def __init__(self, command: Sequence[str], talks: bool = False) -> None:
        self._log = TemporaryFile()  # noqa: SIM115
        try:
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE if talks else self._log,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise Failed(f"it cannot be started: {error.strerror}") from None

    def failure(self) -> Failed:
        status = self.child.wait()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return Failed(": ".join([f"it {how}", *map(printable, last)]))

    def end(self) -> None:
        with suppress(OSError):
            os.killpg(self.child.pid, signal.SIGKILL) if os.name == "posix" else self.child.kill()
        with suppress(OSError), self._log, self.child:  # Closes the pipes, and waits.
            pass


class _Command(Peer):
    def __init__(self, command: str, time_limit: float) -> None:
        super().__init__(command, ["--against-command", command], time_limit)
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise Error(f"the command '{printable(command)}': {error}") from None
        if not self._words or not shutil.which(self._words[0]):
            raise Error(f"the command '{printable(command)}' names no program that can be run")

    def _execute(self, folder: Path) -> None:
        process = _Process([*self._words, *(str(folder / name) for name in FILES)])
        try:
            if process.child.wait(self.time_limit):
                raise process.failure()
        except subprocess.TimeoutExpired:
            raise self._timed_out() from None
        finally:
            process.end()


class _Worker(Peer):
    """One process serves every layer, since importing a runtime takes longer than a layer does."""

    def __init__(self, name: str, time_limit: float) -> None:
        super().__init__(name, ["--against", name], time_limit)
        self._process: _Process | None = None
        for module, package in PACKAGES[name].items():
            if not (find_spec(module.partition(".")[0]) and find_spec(module)):
                raise Error(f"checking against {name} needs `pip install {package}`")

    def _execute(self, folder: Path) -> None:
        # With -P, this folder's modules do not hide the standard library's.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        process = self._process = self._process or _Process([*command, self.name], talks=True)
        requests, replies = cast(tuple[IO[bytes], ...], (process.child.stdin, process.child.stdout))
        answers = queue.SimpleQueue[bytes]()
        with suppress(OSError):  # A worker that has died gives an empty answer.
            requests.write(os.fsencode(folder) + b"\n")
            requests.flush()
        threading.Thread(target=lambda: answers.put(replies.readline()), daemon=True).start()
        try:
            answer = answers.get(timeout=self.time_limit)
        except queue.Empty:
            self.close()
            raise self._timed_out() from None
        if not answer:
            failure = process.failure()
            self.close()
            raise failure
        if message := answer.decode(errors="replace").strip():
            raise Failed(printable(message.replace(f"{folder}{os.sep}", ""), 300))

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process = None


def find_peer(
    name: str | None = None, command: str | None = None, time_limit: float = TIME_LIMIT
) -> Peer:
    """A built-in peer by its name, or else the one that a command runs."""
    if not 0 < time_limit <= 1e6:
        raise Error(f"the time limit must be above 0 and at most a million seconds: {time_limit}")
    if command is not None:
        return _Command(command, time_limit)
    if name is None or name not in PACKAGES:
        raise Error(f"unknown peer '{name}'; there are {' and '.join(PACKAGES)}")
    return _Worker(name, time_limit)
