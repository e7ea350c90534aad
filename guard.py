"""The files that a command reads and writes, so that no output takes the place of another file.

Readers call `note_read`, and `formats.files` calls `claim`. Whichever comes second refuses, so a
command that opens its outputs first is stopped before its long work.
"""

import os
import stat
from collections.abc import Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

from .errors import Error
from .stopping import fatal
from .text import printable

AnyPath: TypeAlias = str | os.PathLike[str]
_Identity: TypeAlias = tuple[int, int] | str


@dataclass
class _Command:
    reads: dict[_Identity, str] = field(default_factory=dict[_Identity, str])
    """Each with the name that it was read by."""
    writes: dict[_Identity, tuple[str, str]] = field(
        default_factory=dict[_Identity, tuple[str, str]]
    )
    """Each with its name and its role."""
    rewritable: _Identity | None = None


_COMMAND = ContextVar[_Command | None]("command", default=None)
_MODELS_OF: dict[str, dict[str, tuple[int, ...] | None]] = {}
"""The models that read each file of external data, and their versions, by real paths.

It outlasts a command, since Python code loads a model in one call and saves it in another.
"""


@contextmanager
def guarded() -> Generator[None]:
    """The block is one command, unless it is part of one already."""
    token = _COMMAND.set(_COMMAND.get() or _Command())
    try:
        yield
    finally:
        _COMMAND.reset(token)


def note_read(path: AnyPath, part_of: AnyPath | None = None) -> None:
    """`part_of` is the model whose external data this is. What is no plain file is ignored."""
    if not os.path.isfile(path):
        return
    if part_of is not None:
        _MODELS_OF.setdefault(os.path.realpath(path), {})[os.path.realpath(part_of)] = _version(
            part_of
        )
    if (command := _COMMAND.get()) and (identity := _identity(path)):
        if identity in command.writes and identity != command.rewritable:
            # A caller that went on after an `Error` would still replace the file.
            raise fatal(str(_is_read(command.writes[identity][0], os.fspath(path))))
        command.reads[identity] = os.fspath(path)


def allow_rewriting(path: AnyPath) -> None:
    """The command reads all of this file before it writes, and writes all of it back."""
    if command := _COMMAND.get():
        command.rewritable = _identity(path)


def claim(path: AnyPath, role: str, part_of: AnyPath | None = None) -> None:
    """Refuse a path whose replacement would lose something. Only one role may write to it.

    External data may be replaced together with the model that it is `part_of`.
    """
    name, real = os.fspath(path), os.path.realpath(path)
    if os.path.islink(path) and "blobs" in real.split(os.sep)[-3:-1]:
        raise _refusal(name, "it is a link into a download cache, such as Hugging Face's")
    models = [x for x, version in _MODELS_OF.get(real, {}).items() if _version(x) == version]
    for model in models if os.path.exists(real) else ():
        if part_of is None or model != os.path.realpath(part_of):
            raise _refusal(name, f"it holds the weights of {printable(model, 1000)}")
    if (command := _COMMAND.get()) and (identity := _identity(path)):
        read = command.reads.get(identity)
        # A new file may have the number of a deleted one.
        if read and _identity(read) == identity != command.rewritable and not models:
            raise _is_read(name, read)
        if (other := command.writes.setdefault(identity, (name, role))[1]) != role:
            raise Error(f"{printable(name, 1000)}: {other} and {role} need a file each")


def _identity(path: AnyPath) -> _Identity | None:
    """The same for all of a file's names and links. A device or a pipe has none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.path.normcase(os.path.realpath(path))
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def file_version(status: os.stat_result) -> tuple[int, ...]:
    """Writing to a file changes this. Renaming or deleting it does not."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _version(path: AnyPath) -> tuple[int, ...] | None:
    with suppress(OSError):
        return file_version(os.stat(path))


def _is_read(written: str, read: str) -> Error:
    alias = "" if read == written else f", as {printable(read, 1000)}"
    return _refusal(written, f"this command reads it{alias}")


def _refusal(name: str, reason: str) -> Error:
    return Error(f"{printable(name, 1000)}: cannot write: {reason}; choose another name")
