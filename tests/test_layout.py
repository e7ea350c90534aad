"""The direction of imports, what a wheel holds, and what is public."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import qopt

ROOT = Path(__file__).parent.parent
ORDER = ["cli", "analysis", "quantizer", "formats", "passes", "interpreter", "dialects", "numerics"]


ANALYSIS = [
    "proving",
    "conformance",
    "identification",
    "compare",
    "check",
    "report",
    "diagnosis",
    "directed",
    "peers",
    "judging",
    "layers",
]


def package_of(path):
    return ".".join(["qopt", *path.parent.relative_to(ROOT).parts])


@cache
def imports(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def imported_parts(path, package="qopt"):
    """The parts of `package` that a file imports, also inside functions."""
    for node in imports(path):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package_of(path))
            names = [f"{base}.{alias.name}" for alias in node.names]
        inside = (name for name in names if name.startswith(f"{package}."))
        yield from (name.removeprefix(f"{package}.").split(".")[0] for name in inside)


@pytest.mark.parametrize("folder", ORDER[1:])
def test_imports_run_down(folder):
    allowed = {*ORDER[ORDER.index(folder) :], "errors", "guard", "progress", "stopping", "text"}
    found = {
        (path, part) for path in (ROOT / folder).rglob("*.py") for part in imported_parts(path)
    }
    assert found
    assert [(path, part) for path, part in found if part not in allowed] == []


@pytest.mark.parametrize("folder", ANALYSIS[1:])
def test_imports_run_down_inside_analysis(folder):
    paths = list((ROOT / "analysis" / folder).glob("*.py"))
    found = {(path, part) for path in paths for part in imported_parts(path, "qopt.analysis")}
    assert paths
    assert [pair for pair in found if pair[1] in ANALYSIS[: ANALYSIS.index(folder)]] == []


def test_no_module_of_analysis_imports_itself_through_others():
    graph = {}
    for path in (ROOT / "analysis").rglob("*.py"):
        name = f"{package_of(path)}.{path.stem}".removesuffix(".__init__")
        graph[name] = {
            f"qopt.analysis.{folder}.{part}"
            for folder in [*ANALYSIS, "lint"]
            for part in imported_parts(path, f"qopt.analysis.{folder}")
        }
    assert any(graph.values())
    TopologicalSorter(graph).prepare()


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {package_of(path) for folder in ORDER for path in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {"qopt", *found}


def test_the_manual_lists_the_public_names():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\w+)[(`](?! and)", page, re.MULTILINE)) == sorted(qopt.__all__)


def test_a_small_text_file_needs_no_heavy_library(tmp_path):
    script = (
        "import sys; from qopt.cli.opt import main; assert main(sys.argv[1:]) == 0; "
        "print(*{'onnx', 'llvmlite', 'torch', 'ml_dtypes'} & sys.modules.keys())"
    )
    arguments = [ROOT / "examples/bias-scale.mlir", "-p", "lower-to-integer", "-o", "out.mlir"]
    loaded = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=tmp_path)
    assert loaded.split() == []
