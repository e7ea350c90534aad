"""Weights that stay in their file, as read-only views of a mapping.

Such a view hashes, compares and prints as `bytes` do, so an attribute can hold it in their place.
"""

import ctypes
import mmap
import os
import signal
from collections.abc import Iterable
from functools import cache
from typing import Any, BinaryIO, Self
from weakref import WeakValueDictionary, finalize

import numpy as np

from ..errors import Error
from ..guard import file_version
from ..numerics.arrays import Array
from ..stopping import Abort, fatal, kill_children

# Each keeps two descriptors open, and some exporters write a file for every tensor.
_MOST_FILES = 256


class MappedFile(mmap.mmap):
    _name: str
    _descriptor: int
    _version: tuple[int, ...]

    @classmethod
    def of(cls, file: BinaryIO, name: str) -> Self:
        mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped._name, mapped._descriptor = name, os.dup(file.fileno())
        mapped._version = file_version(os.fstat(file.fileno()))
        finalize(mapped, os.close, mapped._descriptor)
        return mapped

    def check_unchanged(self) -> None:
        if file_version(os.fstat(self._descriptor)) != self._version:
            raise fatal(f"{self._name} has changed since the model was read; load the model again")

    def __hash__(self) -> int:
        """A view asks for this before it hashes its own pages, which may be gone."""
        self.check_unchanged()
        return id(self)


_MAPPED = WeakValueDictionary[tuple[int, ...], MappedFile]()


@cache
def _explain_bus_errors() -> object:
    """Reading the pages of a file that was just cut short ends the process. Have it say why.

    A handler in Python's own sense would never run: the instruction that failed is tried again.
    The result keeps this one alive.
    """
    install = ctypes.CDLL(None).signal
    install.argtypes, install.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def explain(number: int) -> None:
        try:
            for file in list(_MAPPED.values()):
                file.check_unchanged()
        except (Abort, Error) as error:
            os.write(2, f"qopt: error: {error}\n".encode(errors="backslashreplace"))
            kill_children()
            os._exit(2)
        install(number, previous)
        signal.raise_signal(number)

    previous = install(signal.SIGBUS, explain)
    return explain


def map_file(file: BinaryIO, name: str) -> memoryview | None:
    """All of the file, if it can be mapped. The mapping lasts as long as any view of it."""
    version = file_version(os.fstat(file.fileno()))
    if (mapped := _MAPPED.get(version)) is None:
        if len(_MAPPED) >= _MOST_FILES:
            return None
        try:
            mapped = _MAPPED[version] = MappedFile.of(file, name)
        except OSError:  # Not every file system can.
            return None
        if hasattr(signal, "SIGBUS"):  # Windows lets nobody cut a mapped file short.
            _explain_bus_errors()
    return memoryview(mapped)


def memory_of(values: Array) -> object:
    """What holds the elements, unless NumPy does."""
    owner: Any = values
    while isinstance(owner, np.ndarray):
        owner = getattr(owner, "base", None)  # pyright: ignore[reportUnknownArgumentType]
    return owner


def mapped_file(memory: object) -> MappedFile | None:
    owner = memory.obj if isinstance(memory, memoryview) else None
    return owner if isinstance(owner, MappedFile) else None


def check_memory(memory: object) -> None:
    """Refuse a view of a file that has been written to: it would give other numbers, or crash."""
    if file := mapped_file(memory):
        file.check_unchanged()


def check_unchanged(arrays: Iterable[Array]) -> None:
    for values in arrays:
        check_memory(memory_of(values))
