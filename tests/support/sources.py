"""qopt's own source files, and which of them imports which."""

import ast
from functools import cache
from importlib.util import resolve_name

from .paths import ROOT

_NOT_SHIPPED = {"benchmarks", "docs", "examples", "tests"}


def _name(path):
    return ".".join(["qopt", *path.relative_to(ROOT).with_suffix("").parts])


_TOPS = [x.parent for x in ROOT.glob("*/__init__.py") if x.parent.name not in _NOT_SHIPPED]
_FILES = [x for x in ROOT.glob("*.py") if x.name != "lit.cfg.py"]
_FILES += [path for folder in _TOPS for path in folder.rglob("*.py")]
MODULES = {_name(path).removesuffix(".__init__"): path for path in sorted(_FILES)}


def package_of(module):
    return _name(MODULES[module]).rpartition(".")[0]


PACKAGES = {package_of(module) for module in MODULES}


def modules_in(*names):
    """The modules of these names, or in packages of these names, given without `qopt.`."""
    found = {name: [x for x in MODULES if f"{x}.".startswith(f"qopt.{name}.")] for name in names}
    assert all(found.values()), f"no such module: {[x for x in names if not found[x]]}"
    return [module for modules in found.values() for module in modules]


@cache
def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))))


@cache
def imports(module):
    """The modules of qopt that one names in an import, also inside functions."""
    found = set()
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package_of(module))
            names = [f"{base}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else base for name in names}
    return found & MODULES.keys() - {module}
