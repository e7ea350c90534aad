"""Other stacks, run in a process of their own and spoken to through files."""

import errno
import json
import math
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.judging.allowances import USUAL, Allowances
from ..analysis.judging.verdicts import Failed
from ..analysis.litert_allowances import FIXED_POINT, XNNPACK
from ..dialects.outside import OUTSIDE_PEERS, PLUGIN_PREFIX, file_of, universes
from ..dialects.tensors import dtype_of, shape_of
from ..errors import Error
from ..formats.data.tensors import exactly_as, numpy_dtype, read_npz
from ..formats.files import temporary_folder
from ..guard import note_read
from ..numerics.arrays import MAX_TENSOR_BYTES, Array, DType, compatible
from ..passes.plugins import plugin_flags
from ..text import printable
from . import TIME_LIMIT
from .child import Child, Crashed
from .data_file import DataFile
from .models import PeerModel
from .worker import FILES, PLAIN_FILE, load_plain, save_arrays

PEER_NAME = re.compile(r"[A-Za-z][\w-]*")
LOADING = "QOPT_LOADING_PEER"
"""Set in a worker while it loads a peer's file, which must not start a worker in turn."""
_Arrays = Mapping[str, Array]
_MOST_TIME_OUTS = 3
_MOST_KEPT_MODELS, _MOST_KEPT_BYTES = 2048, 2**28
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_ROOM = 2**20


class CannotAsk(Error):
    """qopt cannot put this model to the peer, which is no fault of the peer's."""


class Malformed(Failed):
    """The peer ran, but an output is missing or has another shape or type."""


class BuiltIn(NamedTuple):
    packages: dict[str, str]
    """The modules that it needs, and the packages that hold them."""
    takes_narrow_types: bool = False
    takes_external_data: bool = False
    switch: str | None = None
    """The line of Python that switches a list of its optimizers off, if it has one."""
    litert: Allowances | None = None
    """Its kernels, if it reads .tflite files."""
    resizes_inputs: bool = True
    starts_slowly: bool = False


_LITERT = {"ai_edge_litert": "ai-edge-litert"}


BUILT_IN = {
    "onnxruntime": BuiltIn(
        {"onnxruntime": "onnxruntime"},
        takes_narrow_types=True,
        takes_external_data=True,
        switch="onnxruntime.InferenceSession(model, disabled_optimizers={})",
    ),
    "iree": BuiltIn(
        {"iree.compiler": "iree-base-compiler", "iree.runtime": "iree-base-runtime"},
        starts_slowly=True,
    ),
    "openvino": BuiltIn({"openvino": "openvino"}, takes_external_data=True),
    "litert": BuiltIn(_LITERT, litert=XNNPACK),
    "litert-reference": BuiltIn(_LITERT, litert=FIXED_POINT),
    "tflite-micro": BuiltIn(
        {"tflite_micro": "tflite-micro", **_LITERT}, litert=FIXED_POINT, resizes_inputs=False
    ),
}
"""Each has a script `run_NAME.py` beside this file. Those for .tflite files share LiteRT's."""


class Peer:
    """Close it when done, or use it in a `with`. It starts again if it is run once more."""

    switch: str | None = None
    litert: Allowances | None = None
    """If set, it gets .tflite files, and is allowed the arithmetic of these kernels."""
    keeps_tensors = False
    """Whether it can show any tensor of an unchanged file."""
    starts_slowly = False
    """Whether each new model, however small, starts a process."""
    packages: Sequence[str] = ()

    @property
    def allowances(self) -> Allowances:
        return self.litert or USUAL

    def __init__(self, name: str, flags: Sequence[str], time_limit: float) -> None:
        self.name, self.time_limit, self._time_outs = name, time_limit, 0
        self.flags = list(flags)
        """The arguments of `qopt check` that select it."""
        if time_limit != TIME_LIMIT:
            self.flags += ["--time-limit", f"{time_limit:g}"]

    @property
    def is_given_up(self) -> bool:
        return self._time_outs >= _MOST_TIME_OUTS

    def forget_time_outs(self) -> None:
        self._time_outs = 0

    def expect(self, module: ModuleOp) -> None:
        """Called with the model that is about to be checked."""

    def carries(self, dtype: DType) -> bool:
        """An .npz file knows neither bfloat16 nor 4-bit integers."""
        return numpy_dtype(dtype) == dtype

    def run(
        self, model: PeerModel, inputs: Mapping[str, Array], disabled: Sequence[str] = ()
    ) -> dict[str, Array]:
        """Raises `Failed` for the peer's faults, and `CannotAsk`."""
        if self.is_given_up:
            raise CannotAsk(f"skipped, since the peer ran out of time {_MOST_TIME_OUTS} times")
        for dtype in map(dtype_of, (*model.inputs.values(), *model.outputs.values())):
            if not self.carries(dtype):
                raise CannotAsk(f"an .npz file cannot carry {dtype} to or from this peer")
        with _exchange_folder() as folder:
            _, given, results = (folder / name for name in FILES)
            feeds = model.feeds(inputs)
            self._check_sizes(model, feeds)
            save_arrays(
                given, {k: v.astype(numpy_dtype(v.dtype), copy=False) for k, v in feeds.items()}
            )
            outputs = self._execute(folder, model, disabled)
            try:
                outputs = outputs or _read_results(results, model)
                return {
                    k: _as_declared(model.key(k, v), outputs, v, model.order(v))
                    for k, v in model.outputs.items()
                }
            except Error as error:
                raise Malformed(str(error).replace(f"{folder}{os.sep}", "")) from None

    def optimizers(self, model: PeerModel) -> dict[str, list[str]]:
        """Those that change the model, in the order in which they run, each with its rules."""
        return {}

    def _execute(self, folder: Path, model: PeerModel, disabled: Sequence[str]) -> _Arrays | None:
        """Gives the results, or leaves them in the folder."""
        raise NotImplementedError

    def _check_sizes(self, model: PeerModel, feeds: Mapping[str, Array]) -> None:
        """Raises `CannotAsk` for inputs of a size that the peer is not meant to take."""

    def _timed_out(self) -> Failed:
        self._time_outs += 1
        return Crashed(f"it gave no result in {self.time_limit:g} s")

    def close(self) -> None:
        """End any process that is still running."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _exchange_folder() -> Generator[Path]:
    """A peer that fails for lack of room here is not at fault."""
    with temporary_folder() as folder:
        try:
            yield folder
        except Failed as failure:
            causes = [*map(os.strerror, _NO_ROOM), "File size limit exceeded"]  # That is SIGXFSZ.
            if cause := next((cause for cause in causes if cause in str(failure)), None):
                raise OSError(cause) from None
            if shutil.disk_usage(folder).free < _LEAST_ROOM:
                raise OSError(os.strerror(errno.ENOSPC)) from None
            raise


def _read_results(path: Path, model: PeerModel) -> _Arrays:
    if path.exists() and not path.is_file():
        raise Error(f"{path.name} is not a file")
    return read_npz(
        str(path), {model.key(k, v): _most_bytes([v]) for k, v in model.outputs.items()}
    )


def _most_bytes(values: Iterable[SSAValue]) -> int:
    """Generous, so that a wrong type or shape is still named as that."""
    shapes: list[Any] = [shape_of(value) for value in values]
    return sum(MAX_TENSOR_BYTES if None in s else 16 * math.prod(s) + 2**20 for s in shapes)


def _as_declared(
    name: str, outputs: Mapping[str, Array], value: SSAValue, order: tuple[int, ...]
) -> Array:
    if (got := outputs.get(name)) is None:
        raise Error(f"it gave no output '{printable(name)}'")
    if order and len(order) == got.ndim:
        got = got.transpose(order).copy()
    if got.dtype != numpy_dtype(dtype_of(value)) or not compatible(got.shape, shape_of(value)):
        raise Error(f"it gave {got.dtype} of {list(got.shape)} for {value.type}")
    return exactly_as(got, dtype_of(value))


class _Command(Peer):
    starts_slowly = True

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

        self.litert = XNNPACK if original(module) else None

    def _execute(self, folder: Path, model: PeerModel, disabled: Sequence[str]) -> None:
        with model.placed_in(folder):
            self._call([folder / name for name in (model.file, *FILES[1:])], model)

    def _call(self, paths: list[Path], model: PeerModel) -> None:
        # A command may write arrays that were not asked for.
        most = _most_bytes(model.outputs.values()) + 2**28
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


class _Prepared(NamedTuple):
    number: int
    """By which the worker knows the model."""
    size: int


class _Worker(Peer):
    """One process serves every model, and keeps the latest ones prepared for the next sample."""

    def __init__(self, name: str, time_limit: float, kind: BuiltIn, script: str) -> None:
        super().__init__(name, ["--against", name], time_limit)
        self._kind, self.switch, self._script = kind, kind.switch, script
        self.litert, self.keeps_tensors = kind.litert, bool(kind.litert)
        self.packages, self.starts_slowly = list(kind.packages.values()), kind.starts_slowly
        self._child: Child | None = None
        self._kept: dict[tuple[bytes, DataFile | None, *tuple[str, ...]], _Prepared] = {}
        """Each model with its disabled optimizers, oldest first."""
        self._numbers = count()
        missing = [
            package
            for module, package in kind.packages.items()
            if not (find_spec(module.partition(".")[0]) and find_spec(module))
        ]
        if missing:
            raise Error(f"checking against {name} needs `pip install {' '.join(missing)}`")

    def carries(self, dtype: DType) -> bool:
        return self._kind.takes_narrow_types or super().carries(dtype)

    def _check_sizes(self, model: PeerModel, feeds: Mapping[str, Array]) -> None:
        if self._kind.resizes_inputs:
            return
        from ..formats.tflite.graph import input_shapes

        for index, shape in input_shapes(model.data).items():
            if (given := feeds[str(index)].shape) != shape:
                raise CannotAsk(f"it takes only the file's shape {list(shape)}, not {list(given)}")

    def optimizers(self, model: PeerModel) -> dict[str, list[str]]:
        with _exchange_folder() as folder, model.placed_in(folder):
            return self._ask(folder, model, action="optimizers")

    def _execute(self, folder: Path, model: PeerModel, disabled: Sequence[str]) -> _Arrays | None:
        if model.external and not self._kind.takes_external_data:
            raise CannotAsk("this peer reads no external data, which weights beyond 2 GiB need")
        key = (model.data, model.external, *model.watched, *disabled)
        known = self._kept.pop(key, None)
        number = known.number if known else next(self._numbers)
        size = sum(prepared.size for prepared in self._kept.values())
        while len(self._kept) > 1 and (
            size > _MOST_KEPT_BYTES or len(self._kept) >= _MOST_KEPT_MODELS
        ):
            size -= self._kept.pop(next(iter(self._kept))).size
        kept = [prepared.number for prepared in self._kept.values()]
        with nullcontext() if known else model.placed_in(folder):
            layout = self._ask(
                folder, model, action="run", number=number, kept=kept, disabled=disabled
            )
        self._kept[key] = _Prepared(number, model.size)
        return load_plain(folder / PLAIN_FILE, layout) if layout else None

    def _ask(self, folder: Path, model: PeerModel, **request: Any) -> Any:
        if model.places is not None:
            wanted = [model.key(name, value) for name, value in model.outputs.items()]
            request |= {"peer": self.name, "model": model.file, "wanted": wanted}
        return self._send(folder, watched=model.watched, is_cut_out=model.is_cut_out, **request)

    def _send(self, folder: Path, **request: Any) -> Any:
        # With -P, this folder's modules do not hide the standard library's.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), self._script]
        child = self._child = self._child or Child(command, talks=True)
        requests, replies = cast(tuple[IO[bytes], ...], (child.process.stdin, child.process.stdout))
        request["folder"] = str(folder)
        answers = queue.SimpleQueue[bytes]()

        def exchange() -> None:
            answer = b""  # That of a worker that has died.
            with suppress(OSError, ValueError):
                requests.write(json.dumps(request).encode() + b"\n")
                requests.flush()
                answer = replies.readline()
            answers.put(answer)

        threading.Thread(target=exchange, daemon=True).start()
        try:
            answer = answers.get(timeout=self.time_limit)
        except queue.Empty:
            self.close()
            raise self._timed_out() from None
        if not answer:
            failure = child.failure()
            self.close()
            raise Crashed(failure)
        message, result = json.loads(answer)
        if message:
            raise (Crashed if result else Failed)(
                printable(message.replace(f"{folder}{os.sep}", ""), 300)
            )
        return result

    def close(self) -> None:
        if self._child:
            self._child.end()
        self._child = None
        self._kept.clear()


class _Outside(_Worker):
    """A function given to `qopt.extend.peer`. The worker finds it by loading its file again."""

    def __init__(self, name: str, time_limit: float) -> None:
        super().__init__(name, time_limit, BuiltIn({}, takes_external_data=True), "outside")
        prepare = OUTSIDE_PEERS[name]
        self.flags += plugin_flags(prepare)
        self._file = os.path.abspath(file_of(prepare))
        if not os.path.isfile(self._file):
            raise Error(f"the peer '{name}' runs in another process, so define it in a file")
        module = prepare.__module__
        is_script = module == "__main__" or module.startswith(PLUGIN_PREFIX)
        self._module = None if is_script else module
        try:
            self._start()
        except Failed as failure:
            raise Error(f"the peer '{name}' cannot start: {failure}") from None

    def _start(self) -> None:
        path = [os.path.abspath(folder) for folder in sys.path]
        where = {"file": self._file, "module": self._module, "path": path}
        try:
            self._send(Path.cwd(), action="load", name=self.name, **where)
        except BaseException:
            self.close()
            raise

    def _ask(self, folder: Path, model: PeerModel, **request: Any) -> Any:
        if self._child is None:
            self._start()
        return super()._ask(folder, model, **request)

    def optimizers(self, model: PeerModel) -> dict[str, list[str]]:
        return {}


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
        return _Command(command, time_limit)
    if name is None or not is_peer(name):
        raise Error(f"unknown peer '{name}'; there are {peer_names()}")
    if name in BUILT_IN:
        return _Worker(
            name, time_limit, BUILT_IN[name], "litert" if BUILT_IN[name].litert else name
        )
    if LOADING in os.environ:
        raise Error(
            "its file starts a check when loaded; put that under `if __name__ == '__main__'`"
        )
    return _Outside(name, time_limit)
