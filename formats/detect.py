"""Telling from its content what a file is."""

import re

from ..errors import Error
from ..text import decode

MLIR_BYTECODE = b"ML\xefR"
_OTHER_FILES = {
    rb"\s*\Z": "the file is empty",
    rb"version https://git-lfs": "this is a Git LFS pointer; `git lfs pull` fetches the model",
    rb"(?i)\s*<(!doctype|html|\?xml)": "this is a web page, not a model",
    rb"PK\x03\x04": "this is a zip archive, such as a PyTorch checkpoint, not a model",
    rb"\x1f\x8b": "this is a gzip archive, not a model",
    rb"\x93NUMPY": "this is a NumPy array, not a model",
    rb"(?s).{4}ORTM": "ORT files are not supported; use the ONNX model",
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


def is_tflite(data: bytes) -> bool:
    return data[4:8] == b"TFL3"


def decode_text(data: bytes, name: str) -> str:
    """The text of a file that should be a model."""
    if data.startswith(MLIR_BYTECODE):
        from .mlir.tools import to_generic

        return to_generic(data, name)
    refuse_other_files(data, name)
    text = decode(data)
    if re.search(r"[\x00-\x08]", text[:_SAMPLE]):
        raise Error(f"{name}: this is neither an ONNX model nor MLIR text")
    return text


def onnx_syntax(data: bytes) -> str | None:
    """Which textual form of an ONNX model this is, if any."""
    start = decode(data[:_LONGEST_PREAMBLE])
    for syntax, pattern in _ONNX_SYNTAXES.items():
        if re.match(rf"(?:\s|#[^\r\n]*)*+(?:{pattern})", start):
            return syntax
    return None
