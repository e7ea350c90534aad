"""A large model's external data, written once and lent to each run of a peer."""

import os
import shutil
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO
from weakref import finalize

from ..dialects.mapping import file_version
from ..formats.files import DATA_SUFFIX, temporary_errors

DATA_NAME = f"model.onnx{DATA_SUFFIX}"


class DataFile:
    def __init__(self, write: Callable[[BinaryIO], None], size: int) -> None:
        self.write, self.size = write, size
        with temporary_errors():
            self._home = Path(mkdtemp(prefix="qopt-"), DATA_NAME)
        self._version: tuple[int, ...] | None = None
        finalize(self, shutil.rmtree, self._home.parent, ignore_errors=True)

    @contextmanager
    def lent_to(self, folder: Path) -> Generator[None]:
        """It is moved there and back, since the onnx library refuses links of either kind."""
        # A peer may have changed or deleted it.
        if not self._home.exists() or file_version(os.lstat(self._home)) != self._version:
            self._home.unlink(missing_ok=True)
            with self._home.open("wb") as stream:
                self.write(stream)
            self._version = file_version(os.lstat(self._home))
        lent = self._home.rename(folder / DATA_NAME)
        try:
            yield
        finally:
            with suppress(OSError):
                lent.rename(self._home)
