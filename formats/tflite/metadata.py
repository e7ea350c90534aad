"""What a .tflite file says about its model, such as the labels in the zip archive at its end."""

import base64
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator

from ...dialects.metadata import Metadata
from ...errors import Error
from .file import read_notes

_OF_THE_FILE = ("min_runtime_version", "CONVERSION_METADATA", "OfflineMemoryAllocation")
"""These hold for the file's own tensors and kernels, and so for no converted model."""
_MOST_BYTES = 2**26
_ARCHIVE_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError, OverflowError),
)


def read_metadata(data: bytes) -> Metadata:
    description, entries = read_notes(data)
    kept = {name: content for name, content in entries.items() if name not in _OF_THE_FILE}
    try:
        kept.update(_attached_files(data))
    except _ARCHIVE_FAULTS as error:
        raise Error(f"the files attached to it are damaged: {error}") from None
    props = dict(_as_text(*entry) for entry in kept.items())
    is_stock = description.endswith(" Converted.")
    return Metadata(props, "" if is_stock else description)


def _as_text(name: str, content: bytes) -> tuple[str, str]:
    try:
        return name, content.decode()
    except UnicodeDecodeError:
        return f"{name}.base64", base64.b64encode(content).decode()


def _attached_files(data: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile:  # Most files have none.
        return
    if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
        raise Error(f"its attached files hold more than {_MOST_BYTES >> 20} MiB")
    for member in archive.infolist():
        with archive.open(member) as file:
            yield member.filename, file.read(member.file_size)
