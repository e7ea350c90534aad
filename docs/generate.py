"""Write ops.md and passes.md from the docstrings and lit tests: `python docs/generate.py`."""

import inspect
import io
import re
import shlex
import subprocess
import sys
from dataclasses import MISSING, fields
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import dedent

from xdsl.irdl import OptOperandDef, VarOperandDef

from qopt import quantizer
from qopt.dialects import DIALECTS
from qopt.dialects.base import declared_properties
from qopt.formats.mlir.printer import print_module
from qopt.formats.mlir.reader import parse_text
from qopt.formats.onnx.rewrites import all_rewrites
from qopt.passes.pipelines import PASSES, parse_pipeline, run_pass

ROOT = Path(__file__).resolve().parent.parent
ALL_PASSES = PASSES | quantizer.PASSES
NOTICE = "<!-- Generated from docstrings by docs/generate.py. -->"


def op_row(op) -> str:
    marks = {OptOperandDef: "?", VarOperandDef: "..."}
    slots = op.get_irdl_definition().operands
    operands = ", ".join(name + marks.get(type(slot), "") for name, slot in slots)
    meaning = " ".join(inspect.getdoc(op).split()).replace("|", "\\|")
    return f"| `{op.name}` | {operands} | {', '.join(declared_properties(op))} | {meaning} |"


def rewrites_table() -> str:
    rows = ["| Node | How it is read |", "|---|---|"]
    for rewrite, names in groupby(all_rewrites(), all_rewrites().get):
        listed = ", ".join(f"`{name}`" for name in names)
        rows.append(f"| {listed} | {' '.join(inspect.getdoc(rewrite).split())} |")
    return "\n".join(rows)


def ops_page() -> str:
    parts = ["# Ops", NOTICE, "An operand marked `?` is optional."]
    for dialect in DIALECTS:
        package = sys.modules[f"qopt.dialects.{dialect.name}"]
        parts += [f"## {dialect.name}", inspect.getdoc(package)]
        for module, ops in groupby(dialect.operations, inspect.getmodule):
            if module is not package:
                title = module.__name__.rpartition(".")[2].capitalize()
                parts += [f"### {title}", inspect.getdoc(module)]
            header = ["| Op | Operands | Attributes | Meaning |", "|---|---|---|---|"]
            parts.append("\n".join([*header, *map(op_row, ops)]))
    parts += ["## ONNX ops that are read as others", rewrites_table()]
    return "\n\n".join(parts) + "\n"


def lit_tests(name: str) -> list[Path]:
    """A pass's own files: NAME.mlir, then any NAME-TOPIC.mlir."""
    suite = ROOT / "tests/filecheck"
    if not (own := sorted(suite.glob(f"*/{name}.mlir"))):
        raise SystemExit(f"the pass {name} needs a test tests/filecheck/passes/{name}.mlir")
    return own + sorted(suite.glob(f"*/{name}-*.mlir"))


def pipeline_of(test: Path, scratch: Path) -> str:
    """The test's first pipeline. The Python commands before it are run, to write its data."""
    for line in re.findall(r"^// RUN: (.*)", test.read_text(encoding="utf-8"), re.MULTILINE):
        words = [word.replace("%t", (scratch / "data").as_posix()) for word in shlex.split(line)]
        if words[0] == "python":
            subprocess.run([sys.executable, *words[1:]], check=True)
        elif "-p" in words:
            return words[words.index("-p") + 1]
    raise SystemExit(f"{test} has no RUN line with -p")


def checked_reasons(test: Path) -> list[str]:
    text = test.read_text(encoding="utf-8")
    reasons = re.findall(r'^// CHECK(?!-NOT).*qopt\.float = "(.+?)"', text, re.MULTILINE)
    return [re.sub(r"\{\{.*?\}\}", "...", reason) for reason in reasons]


def function_text(module) -> str:
    print_module(module, stream := io.StringIO())
    inside = stream.getvalue().splitlines()[1:-1]
    return "```mlir\n" + dedent("\n".join(inside)) + "\n```"


def example(test: Path) -> list[str]:
    """The test's first function, before and after its pipeline."""
    text = test.read_text(encoding="utf-8")
    module = parse_text(text[: text.index("\n}\n") + 3], test.name)
    before = function_text(module)
    with TemporaryDirectory() as scratch:
        for step in parse_pipeline(pipeline_of(test, Path(scratch)), lambda: ALL_PASSES):
            run_pass(step, module)
    if (after := function_text(module)) == before:
        raise SystemExit(f"{test} must begin with a function that the pass changes")
    return ["Before:", before, "After:", after]


def passes_page() -> str:
    parts = [
        "# Passes",
        NOTICE,
        "Run any of them with `qopt-opt FILE -p 'a,b{option=value}'`. Each example is the first"
        " case of\nthe pass's FileCheck test.",
    ]
    for name, kind in ALL_PASSES.items():
        parts += [f"## {name}", inspect.getdoc(kind)]
        for field in fields(kind):
            default = "required" if field.default is MISSING else f"by default `{field.default}`"
            parts.append(f"Option `{field.name}`, {default}.")
        tests = lit_tests(name)
        parts += example(tests[0])
        reasons = sorted({reason for test in tests for reason in checked_reasons(test)})
        if reasons and name != "lower-to-integer":
            parts.append("Reasons that it gives in `qopt.float`, as its tests show them:")
            parts.append("\n".join(f"- {reason}" for reason in reasons))
        links = (f"[{test.name}](../{test.relative_to(ROOT).as_posix()})" for test in tests)
        parts.append(f"Tests: {', '.join(links)}.")
    return "\n\n".join(parts) + "\n"


PAGES = {"ops.md": ops_page, "passes.md": passes_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
