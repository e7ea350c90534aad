"""Passes from outside qopt: in a Python file, or in a package's `xdsl.universe` entry point."""

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from xdsl.passes import ModulePass

from ..errors import Error
from ..text import printable

Passes = dict[str, type[ModulePass]]


@contextmanager
def blame_plugin(path: str, what: str) -> Generator[None]:
    """Turn a failure of someone else's code into a message with its last line in `path`."""
    try:
        yield
    except (MemoryError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines, cause = [x.lineno for x in frames if x.filename == path], error
        # xDSL's rewriter wraps a pattern's exception in one that holds the whole module.
        while cause.__cause__ and not isinstance(cause, Error):
            cause = cause.__cause__
            frames = traceback.extract_tb(cause.__traceback__)
            lines += [x.lineno for x in frames if x.filename == path]
        text = str(cause).strip().partition("\n")[0]
        if isinstance(cause, SyntaxError) and cause.filename == path:
            lines, text = [cause.lineno], cause.msg
        if not isinstance(cause, Error):
            text = f"{type(cause).__name__}: {text}".removesuffix(": ")
        place = printable(path, 1000) + (f":{lines[-1]}" if lines and lines[-1] else "")
        raise Error(f"{place}: {what}: {printable(text, 400)}") from None


def load_plugin(path: str | os.PathLike[str]) -> Passes:
    """Run a Python file, once for each content, and give the passes that it defines by name."""
    path = os.fspath(path)
    shown = printable(path, 1000)
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"{shown}: cannot read the plugin: {error.strerror}") from None
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path)) + source).hexdigest()
    name = f"_qopt_plugin_{digest[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # Dataclasses look their module up.
        module.__file__ = path
        try:
            with blame_plugin(path, "cannot load the plugin"):
                exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    found: Passes = {}
    for kind in vars(sys.modules[name]).values():
        is_pass = isinstance(kind, type) and issubclass(kind, ModulePass)
        if is_pass and kind.__module__ == name and "name" in vars(kind):
            if inspect.isabstract(kind):
                raise Error(f"{shown}: the pass {kind.__name__} has no method 'apply'")
            if found.setdefault(str(kind.name), kind) is not kind:
                raise Error(f"{shown}: two passes are called '{printable(str(kind.name))}'")
    if not found:
        raise Error(f"{shown}: the plugin defines no ModulePass with a name")
    return found


def load_plugins(paths: Iterable[str], is_taken: Callable[[str], bool]) -> Passes:
    """The passes of several files. No name may stand for two passes."""
    found: Passes = {}
    for path in paths:
        for name, kind in load_plugin(path).items():
            if is_taken(name) or found.setdefault(name, kind) is not kind:
                shown = printable(path, 1000)
                raise Error(f"{shown}: there is already a pass called '{printable(name)}'")
    return found


def installed_pass(name: str) -> type[ModulePass] | None:
    """xDSL's own passes are left out: they know neither qopt's ops nor which may be merged."""
    offers: dict[str, Callable[[], object]] = {}
    broken: list[Error] = []
    for point in entry_points(group="xdsl.universe"):
        if point.module == "xdsl.universe":
            continue
        try:
            with blame_plugin(point.value, "cannot load the entry point"):
                if name in (passes := point.load().all_passes):
                    offers[point.value] = passes[name]
        except Error as error:
            broken.append(error)
    if len(offers) > 1:
        raise Error(f"{' and '.join(sorted(offers))} each offer a pass called '{name}'")
    for origin, load in offers.items():
        with blame_plugin(origin, f"cannot load the pass '{name}'"):
            kind = load()
            if not (isinstance(kind, type) and issubclass(kind, ModulePass)):
                raise Error("it is no ModulePass")
            return kind
    if broken:
        raise Error(f"unknown pass '{name}'; {broken[0]}")
    return None


def is_outsider(kind: type[ModulePass]) -> bool:
    return not kind.__module__.startswith("qopt.")
