"""Reading a model's file, and writing a file so that a failure leaves the old one whole."""

import errno
import os
import secrets
import shutil
from collections.abc import Generator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO

from ..errors import Error
from ..text import printable


def read_bytes(path: Path, name: str) -> bytes:
    try:
        if path.is_char_device() or path.is_block_device():
            raise Error(f"{name}: this is a device, not a model")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"{name}: {getattr(error, 'strerror', error)}") from None


@contextmanager
def write_bytes(path: str | os.PathLike[str]) -> Generator[BinaryIO]:
    """A stream whose content replaces `path` only if the block ends without an exception."""
    try:
        if os.fspath(path).endswith(os.sep):  # `Path` would drop it, and a file would be made.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        with open(path, "ab") if _is_stream(Path(path)) else _replacing(Path(path)) as stream:
            yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        name = printable(os.fspath(path), 1000)
        raise Error(f"{name}: cannot write: {error.strerror or error}") from None


@contextmanager
def write_text(path: str | os.PathLike[str]) -> Generator[TextIO]:
    """Like `write_bytes`, for UTF-8 with Unix line ends."""
    with write_bytes(path) as stream, TextIOWrapper(stream, "utf-8", newline="\n") as text:
        yield text


def _is_stream(path: Path) -> bool:
    """Devices and pipes cannot be replaced, nor can the file behind a redirected /dev/stdout."""
    is_descriptor = path.as_posix().startswith(("/dev/std", "/dev/fd/"))
    return is_descriptor or (path.exists() and not path.is_file())


@contextmanager
def _replacing(path: Path) -> Generator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".qopt-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield stream
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
