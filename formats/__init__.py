"""Reading and writing models: ONNX, PyTorch, qopt's text and torch-mlir's text."""

import codecs
import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TextIO, cast

from xdsl.dialects.builtin import ModuleOp

from ..dialects.locations import printable
from ..dialects.program import functions
from ..errors import Error
from . import pytorch
from .detect import decode_text, onnx_syntax, parse_text, refuse_other_files
from .files import write_bytes
from .mlir.printer import print_module

if TYPE_CHECKING:
    from onnx import ModelProto

# The tag of `ir_version`, which protobuf writes first. No text starts with it.
_ONNX_START = b"\x08"


def load(source: "str | os.PathLike[str] | ModelProto") -> ModuleOp:
    """Read a model from an ONNX, MLIR or PyTorch file, or from an `onnx.ModelProto`."""
    if not isinstance(source, str | os.PathLike):
        from .onnx.reader import import_model

        return import_model(source, "<model>")
    return load_file(source)


def load_file(
    source: "str | os.PathLike[str]", examples: pytorch.Examples | None = None
) -> ModuleOp:
    """`examples` serves TorchScript files, whose inputs have no shapes of their own."""
    path, name = Path(source), printable(os.fspath(source), 1000)
    return read(_contents(path, name), name, path=path, examples=examples)


def _contents(path: Path, name: str) -> bytes:
    try:
        if path.is_char_device() or path.is_block_device():
            raise Error(f"{name}: this is a device, not a model")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"{name}: {getattr(error, 'strerror', error)}") from None


def read(
    data: bytes,
    name: str,
    format: str | None = None,
    *,
    path: Path | None = None,
    examples: pytorch.Examples | None = None,
) -> ModuleOp:
    """Read "onnx", "pytorch" or "mlir" from memory. External data is looked for next to `path`."""
    format = format or detect_format(data, name)
    if format == "pytorch":
        if not data.startswith(b"PK"):
            refuse_other_files(data, name)
        return pytorch.read(data, name, examples)
    if format == "onnx":
        refuse_other_files(data, name)
        from .onnx.reader import import_model, parse_model

        model = parse_model(data, name)
        del data  # It would be a third copy of the weights.
        return import_model(model, name, path)
    module = parse_text(decode_text(data, name), name)
    if not functions(module):
        raise Error(f"{name}: the module holds no function")
    return module


def detect_format(data: bytes, name: str) -> str:
    """The content decides where it is plain, and otherwise the suffix."""
    # Loading a PyTorch file can run code, so no file is taken for one unless its name says so.
    if name.lower().endswith(pytorch.SUFFIXES):
        return "pytorch"
    if data.startswith(_ONNX_START) or onnx_syntax(data):
        return "onnx"
    return "onnx" if name.lower().endswith(".onnx") and b"func.func" not in data[:4096] else "mlir"


def save(module: ModuleOp, path: "str | os.PathLike[str]") -> None:
    format = output_format(path)
    with write_bytes(path) as stream:
        write(module, stream, format)


def output_format(path: "str | os.PathLike[str]") -> str:
    if not isinstance(cast(object, path), str | os.PathLike):
        raise Error(f"expected a path, not {type(path).__name__}")
    if (format := Path(path).suffix.lower()[1:]) not in ("onnx", "mlir"):
        raise Error(f"{printable(os.fspath(path), 1000)}: the name must end in .onnx or .mlir")
    return format


def write(module: ModuleOp, stream: BinaryIO, format: str) -> None:
    if format == "mlir":
        print_module(module, cast(TextIO, codecs.getwriter("utf-8")(stream)))
    else:
        from .onnx.writer import export_model

        stream.write(export_model(module).SerializeToString())
