"""The IR that another compiler printed after each of its passes: in a log, or in a folder."""

import hashlib
import json
import mmap
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...errors import Error
from ...text import decode, printable
from ..files import read_bytes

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
        with open(path, "rb") as file:  # A log holds the weights once for each pass.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Error(f"{name}: {error.strerror}") from None
    is_wide = not json.detect_encoding(data[:4]).startswith("utf-8")
    # A binary model's first bytes can look like UTF-16.
    if is_wide and "IR Dump" not in decode(data[: 2**20]):
        return None
    return list(_in_log(decode(data[:]).encode() if is_wide else data, name)) or None


def _in_log(data: "bytes | mmap.mmap", name: str) -> Iterator[Dump]:
    headers = list(_HEADER.finditer(data))
    entry, has_after = None, any(header[1] == b"After" for header in headers)
    previous = "the import"
    for index, header in enumerate(headers):
        end = headers[index + 1].start() if index + 1 < len(headers) else len(data)
        title = _COLOUR.sub("", decode(header[2]))
        found = _PASS.match(title)
        step = printable((found[3] or found[2] or found[1]) if found else title, 80)
        start = _COLOUR.sub("", decode(data[header.end() : min(end, header.end() + 2**14)]))
        function = _function_alone(start)
        entry = entry or function
        is_elsewhere = function and not function.startswith(entry or "")
        if (
            is_elsewhere
            or _SHAPE_FUNCTION in f"{title}{function}"
            or "Failed" in re.split("[ :]", title)
        ):
            continue
        read = partial(_decoded, data, header.end(), end)
        if header[1] == b"After":
            yield Dump(step, f"{name}, dump {index + 1}", read)
        elif not has_after or not index:
            yield Dump(previous, f"{name}, dump {index + 1}", read)
        previous = step


def _decoded(data: "bytes | mmap.mmap", start: int, end: int) -> str:
    return decode(data[start:end])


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
            found.append((order, Dump(printable(match[2]), place, partial(_contents, path, place))))
    return [dump for _, dump in sorted(found, key=lambda pair: pair[0])]


def _contents(path: Path, place: str) -> str:
    return decode(read_bytes(path, place))
