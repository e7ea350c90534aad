"""Weights that stay in their file, as read-only views of a mapping.

Such a view hashes, compares and prints as `bytes` do, so an attribute can hold it in their place.
"""

import mmap
import os
from collections.abc import Iterable
from typing import Any, BinaryIO, Self
from weakref import WeakValueDictionary, finalize

import numpy as np

from ..errors import Error
from ..numerics.arrays import Array

# Each keeps two descriptors open, and some exporters write a file for every tensor.
_MOST_FILES = 256


def file_version(status: os.stat_result) -> tuple[int, ...]:
    """Writing to a file changes this. Renaming or deleting it does not."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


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
            raise Error(f"{self._name} has changed since the model was read; load the model again")

    def __hash__(self) -> int:
        """A view asks for this before it hashes its own pages, which may be gone."""
        self.check_unchanged()
        return id(self)


_MAPPED = WeakValueDictionary[tuple[int, ...], MappedFile]()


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
