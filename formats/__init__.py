"""Reading and writing models: ONNX, qopt's text and torch-mlir's text."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from ..dialects.locations import printable
from ..dialects.program import functions
from ..errors import Error
from .text import decode_text, parse_text, refuse_other_files

if TYPE_CHECKING:
    from onnx import ModelProto

# The tag of `ir_version`, which protobuf writes first. No text starts with it.
_ONNX_START = b"\x08"


def load(source: "str | os.PathLike[str] | ModelProto") -> ModuleOp:
    """Read a model from an `.onnx` or `.mlir` file, or from an `onnx.ModelProto`."""
    if not isinstance(source, str | os.PathLike):
        from .onnx_model import import_model

        return import_model(source, "<model>")
    path, name = Path(source), printable(os.fspath(source), 1000)
    try:
        if path.is_char_device() or path.is_block_device():
            raise Error(f"{name}: this is a device, not a model")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"{name}: {getattr(error, 'strerror', error)}") from None
    return read(data, name, path=path)


def read(
    data: bytes, name: str, format: str | None = None, *, path: Path | None = None
) -> ModuleOp:
    """Read "onnx" or "mlir" from memory. External data is looked for next to `path`."""
    if (format or detect_format(data, name)) == "onnx":
        refuse_other_files(data, name)
        from .onnx_model import import_model, parse_model

        return import_model(parse_model(data, name), name, path)
    module = parse_text(decode_text(data, name), name)
    if not functions(module):
        raise Error(f"{name}: the module holds no function")
    return module


def detect_format(data: bytes, name: str) -> str:
    """Either "onnx" or "mlir". The content decides where it is plain, and otherwise the suffix."""
    if data.startswith(_ONNX_START):
        return "onnx"
    return "onnx" if name.lower().endswith(".onnx") and b"func.func" not in data[:4096] else "mlir"
