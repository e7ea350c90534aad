"""From a text file to a verified module."""

import codecs
import re

from xdsl.dialects.builtin import ModuleOp

from ..dialects import new_context, program
from ..errors import Error

_OTHER_FILES = {
    rb"\s*\Z": "the file is empty",
    rb"version https://git-lfs": "this is a Git LFS pointer; `git lfs pull` fetches the model",
    rb"(?i)\s*<(!doctype|html|\?xml)": "this is a web page, not a model",
    rb"ML\xefR": "this is MLIR bytecode; `torch-mlir-opt` turns it into text",
    rb"PK\x03\x04": "this is a zip archive, such as a PyTorch checkpoint, not a model",
    rb"\x1f\x8b": "this is a gzip archive, not a model",
    rb"\x93NUMPY": "this is a NumPy array, not a model",
    rb"(?s).{4}(TFL3|ORTM)": "TFLite and ORT files are not supported; use the ONNX model",
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# How each textual form of an ONNX model starts. No MLIR text starts in one of these ways.
_ONNX_SYNTAXES = {
    "onnxtxt": r"<\s*\w+\s*:|(?!module\b)\w+\s*\([^{%]*=>",
    "textproto": r"(ir_version|producer_name|opset_import|graph)\s*[:{]",
    "json": r'\{\s*"',
}
_SAMPLE, _LONGEST_PREAMBLE = 1024, 2**16


def refuse_other_files(data: bytes, name: str) -> None:
    """Say what a file is, if it is one of those that get mistaken for a model."""
    for start, cause in _OTHER_FILES.items():
        if re.match(start, data):
            raise Error(f"{name}: {cause}")


def decode_text(data: bytes, name: str) -> str:
    """The text of a file, whatever its Unicode encoding and line ends."""
    refuse_other_files(data, name)
    # A stray byte is harmless in a comment, and a syntax error among numbers.
    text = data.decode(_encoding(data), errors="replace")
    if re.search(r"[\x00-\x08]", text[:_SAMPLE]):
        raise Error(f"{name}: this is neither an ONNX model nor MLIR text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def onnx_syntax(data: bytes) -> str | None:
    """Which textual form of an ONNX model this is, if any."""
    start = data[:_LONGEST_PREAMBLE].decode(_encoding(data), errors="replace")
    for syntax, pattern in _ONNX_SYNTAXES.items():
        if re.match(rf"(?:\s|#[^\r\n]*)*+(?:{pattern})", start):
            return syntax
    return None


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    for high_bytes, encoding in ((data[1:_SAMPLE:2], "utf-16-le"), (data[:_SAMPLE:2], "utf-16-be")):
        if 2 * high_bytes.count(0) > len(high_bytes):
            return encoding
    return "utf-8-sig"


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
    from .mlir import torch_reader as torch_mlir
    from .mlir.parser import TextParser

    context = new_context()
    context.allow_unregistered = allow_unregistered
    torch_mlir.register(context)
    module = TextParser(context, _without_markdown(text), name, first_line).read(implicit_module)
    torch_mlir.import_functions(module)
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
