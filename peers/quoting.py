"""A peer's own code, cut out of its file so that it runs without qopt."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType


def quote(function: Callable[..., object]) -> str:
    """The source of a top-level function, after that of all that it uses."""
    return "\n\n\n".join(_sources(sys.modules[function.__module__], function.__name__, set()))


def _sources(module: ModuleType, name: str, seen: set[tuple[ModuleType, str]]) -> Iterator[str]:
    if (module, name) in seen or name not in vars(module):
        return
    seen.add((module, name))
    source = inspect.getsource(module)
    for statement in ast.parse(source).body:
        match statement:
            case ast.Import(names) if name in [alias.asname or alias.name for alias in names]:
                yield ast.unparse(statement)
            case ast.ImportFrom(origin, names, level) if name in [alias.name for alias in names]:
                if level:
                    own = import_module("." * level + (origin or ""), module.__package__)
                    yield from _sources(own, name, seen)
                else:
                    yield f"from {origin} import {name}"
            case ast.FunctionDef(defined) | ast.Assign([ast.Name(defined)]) if defined == name:
                parts = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
                for part in parts:
                    yield from _sources(module, part.id, seen)
                first = min(node.lineno for node in (statement, *parts))  # Decorators come first.
                yield "\n".join(source.splitlines()[first - 1 : statement.end_lineno])
            case _:
                pass
