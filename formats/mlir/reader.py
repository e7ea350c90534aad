"""From MLIR text to a verified module."""

import re

from xdsl.dialects.builtin import ModuleOp

from ...dialects import new_context, program
from . import torch_reader
from .parser import TextParser


def parse_text(
    text: str,
    name: str,
    *,
    first_line: int = 1,
    allow_unregistered: bool = False,
    implicit_module: bool = True,
    verify: bool = True,
) -> ModuleOp:
    """Parse qopt's text or torch-mlir's. `first_line` is where `text` starts in its file."""
    context = new_context()
    context.allow_unregistered = allow_unregistered
    torch_reader.register(context)
    module = TextParser(context, _without_markdown(text), name, first_line).read(implicit_module)
    torch_reader.import_functions(module)
    if verify:
        program.verify(module)
    return module


def _without_markdown(text: str) -> str:
    """Of a pasted report, keep the fenced blocks that hold IR. Lines keep their numbers."""
    if "```" not in text:
        return text
    parts = re.split(r"(?m)^[ \t]*```.*$", text)
    with_ir = {i for i, part in enumerate(parts) if "func.func" in part or "{-#" in part}
    kept = {i for i in with_ir if i % 2} or with_ir
    return "".join(part if i in kept else "\n" * part.count("\n") for i, part in enumerate(parts))
