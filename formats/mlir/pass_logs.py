"""The IR that another compiler printed after each of its passes: in a log, or in a folder."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ...errors import Error
from ...guard import file_version, note_read
from ...stopping import Abort
from ...text import decode, printable

_HEADER = re.compile(rb"// -----// IR Dump (After|Before) ([^\n]*)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# MLIR has written `Class (name)` and `Class: name{options}`.
_PASS = re.compile(r"(\w[\w:<>]*?)(?: Failed)?(?::\s+([\w.-]+)| \(([\w.-]+)\)|\s|$)")
_OPENING = re.compile(r'(?m)^"?(?:module\b|[a-z_]+\.[a-z_.]+"?[ (]).*\{[ \t]*$')
_CLOSING = re.compile(r"(?m)^\}.*\n?")
_ALIAS = re.compile(r"(?m)^[#!][\w.$-]+ = .*\n")
_LOCATION = re.compile(r"(?m) loc\(#loc\d*\)$")
_RESOURCES = re.compile(r"(?ms)^\{-#.*?^#-\}")
# Inside an op, only a block's label starts a line. A diagnostic may quote a line and point into it.
_INTRUSION = re.compile(r"(?m)^[^\s^].*\n(?:.*\n[ \t]*\^[ \t~]*\n)?")
_FUNCTION = re.compile(r'(?:func|util)\.func (?:public )?@"?([\w.$-]+)|sym_name = "([\w.$-]+)"')
_TREE_FILE = re.compile(r"((?:\d+_)+)(.+)\.mlir")
_PHASE_FILE = re.compile(r".*\.(\d+)\.([\w-]+)\.mlir")
_SHAPE_FUNCTION = "__torch"


class CutShort(Error):
    pass


@dataclass(frozen=True)
class Dump:
    name: str
    """The pass, or the phase, that came before it."""
    place: str
    read: Callable[[], str]
    """All that was printed up to the next dump."""

    def text(self) -> str:
        """The IR alone."""
        printed = _COLOUR.sub("", self.read())
        opening = _OPENING.search(printed)
        closing = opening and _CLOSING.search(printed, opening.end())
        if not opening or not closing:
            raise CutShort(f"{self.place}: the dump after {self.name} is cut short")
        before, after = printed[: opening.start()], printed[closing.end() :]
        inside = _INTRUSION.sub("", printed[opening.end() : closing.start()])
        inside = _LOCATION.sub("", inside)  # Ops are then placed by their lines in the dump.
        resources = _RESOURCES.search(after)
        if "{-#" in after[:80] and not resources:
            raise CutShort(f"{self.place}: the weights after {self.name} are cut short")
        # What follows may be the compiler's final output, with aliases of its own.
        later = [line for line in _ALIAS.findall(after.partition("\nmodule")[0]) if "loc" in line]
        parts = [*_ALIAS.findall(before), opening[0], inside, closing[0].rstrip(), "\n", *later]
        return "".join([*parts, resources[0] if resources else ""])


def fingerprint(text: str) -> bytes:
    """The same for a function alone and for the module that holds just that function."""
    lines = (line.strip() for line in text.splitlines())
    kept = "\n".join(line for line in lines if line not in ("module {", "}"))
    return hashlib.sha256(kept.encode()).digest()


def resources_of(text: str) -> str:
    found = _RESOURCES.search(text)
    return found[0] if found else ""


class _Header(NamedTuple):
    is_after: bool
    title: str
    start: int
    end: int


def find_dumps(path: str) -> list[Dump] | None:
    """In their order. `None` for a file that is not a log of passes."""
    name = printable(path, 1000)
    try:
        if os.path.isdir(path):
            if not (dumps := _in_folder(Path(path))):
                raise Error(
                    f"{name}: the folder holds no dumps of --mlir-print-ir-tree-dir "
                    "or --dump-compilation-phases-to"
                )
            return dumps
        if not os.path.isfile(path) or not os.path.getsize(path):
            return None
        note_read(path)
        with open(path, "rb") as file:
            version, start = file_version(os.fstat(file.fileno())), file.read(2**20)
            file.seek(0)
            if json.detect_encoding(start[:4]).startswith("utf-8"):
                # A log holds the weights once for each pass, so it stays in its file.
                headers, read = list(_headers(file)), partial(_read_span, path, version)
                return list(_in_log(headers, file.tell(), read, name)) or None
            if "IR Dump" not in decode(start):  # A binary model can start like UTF-16.
                return None
            data = decode(file.read()).encode()
    except OSError as error:
        raise Error(f"{name}: {error.strerror}") from None
    headers = list(_headers(BytesIO(data)))
    return list(_in_log(headers, len(data), lambda a, b: decode(data[a:b]), name)) or None


def _headers(file: BinaryIO) -> Iterator[_Header]:
    offset = 0
    for line in file:
        if found := _HEADER.search(line):
            title = _COLOUR.sub("", decode(found[2]))
            yield _Header(found[1] == b"After", title, offset + found.start(), offset + found.end())
        offset += len(line)


def _read_span(path: str, version: tuple[int, ...], start: int, end: int) -> str:
    """The compiler may have been run again since the dumps were found."""
    cause = "it has changed during the check"
    try:
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(end - start)
            if file_version(os.fstat(file.fileno())) == version:
                return decode(data)
    except OSError as error:
        cause = error.strerror
    raise Abort(f"{printable(path, 1000)}: {cause}")


def _in_log(
    headers: list[_Header], size: int, read_span: Callable[[int, int], str], name: str
) -> Iterator[Dump]:
    entry, has_after = None, any(header.is_after for header in headers)
    previous = "the import"
    for index, header in enumerate(headers):
        end = headers[index + 1].start if index + 1 < len(headers) else size
        title = header.title
        found = _PASS.match(title)
        step = printable((found[3] or found[2] or found[1]) if found else title, 80)
        start = _COLOUR.sub("", read_span(header.end, min(end, header.end + 2**14)))
        function = _function_alone(start)
        entry = entry or function
        is_elsewhere = function and not function.startswith(entry or "")
        if (
            is_elsewhere
            or _SHAPE_FUNCTION in f"{title}{function}"
            or "Failed" in re.split("[ :]", title)
        ):
            continue
        read = partial(read_span, header.end, end)
        if header.is_after:
            yield Dump(step, f"{name}, dump {index + 1}", read)
        elif not has_after or not index:
            yield Dump(previous, f"{name}, dump {index + 1}", read)
        previous = step


def _function_alone(start: str) -> str | None:
    """Its name, if the dump is of one function."""
    first = re.search(r'(?m)^"?(module|builtin\.module|func\.func|util\.func).*', start)
    if not first or "func" not in first[1]:
        return None
    named = _FUNCTION.search(first[0])
    return named[1] or named[2] if named else _SHAPE_FUNCTION  # It is private.


def _in_folder(folder: Path) -> list[Dump]:
    found: list[tuple[list[int], Dump]] = []
    for path in sorted(folder.rglob("*.mlir")):
        if _SHAPE_FUNCTION in str(path.relative_to(folder)) or path.name.startswith("."):
            continue
        if match := _TREE_FILE.fullmatch(path.name) or _PHASE_FILE.fullmatch(path.name):
            order = [int(number) for number in match[1].strip("_").split("_")]
            place = printable(str(path), 1000)
            note_read(path)
            status = path.stat()
            read = partial(_read_span, str(path), file_version(status), 0, status.st_size)
            found.append((order, Dump(printable(match[2]), place, read)))
    return [dump for _, dump in sorted(found, key=lambda pair: pair[0])]
