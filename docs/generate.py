"""Write ops.md and passes.md from the docstrings: `python docs/generate.py`."""

import inspect
import sys
from dataclasses import MISSING, fields
from itertools import groupby
from pathlib import Path

from xdsl.irdl import OptOperandDef, VarOperandDef

from qopt import quantizer
from qopt.dialects import DIALECTS
from qopt.dialects.base import declared_properties
from qopt.formats.onnx.rewrites import all_rewrites
from qopt.passes.pipelines import PASSES

EXAMPLES = "../tests/filecheck/passes"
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


def passes_page() -> str:
    parts = ["# Passes", NOTICE, "Run any of them with `qopt-opt FILE -p 'a,b{option=value}'`."]
    for name, kind in (PASSES | quantizer.PASSES).items():
        parts += [f"## {name}", inspect.getdoc(kind)]
        for field in fields(kind):
            default = "required" if field.default is MISSING else f"by default `{field.default}`"
            parts.append(f"Option `{field.name}`, {default}.")
        if Path(__file__).parent.joinpath(test := f"{EXAMPLES}/{name}.mlir").exists():
            parts.append(f"Examples: [{name}.mlir]({test}).")
    return "\n\n".join(parts) + "\n"


PAGES = {"ops.md": ops_page, "passes.md": passes_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
