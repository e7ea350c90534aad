"""PyTorch's models, in memory and in files. Only the readers themselves import torch."""

import io
import zipfile
from collections.abc import Sequence
from importlib import import_module
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from ...errors import Error
from .. import Examples
from .failures import pytorch_errors

_SAVERS = "torch.jit.save or torch.export.save"


def _torch(name: str) -> Any:
    try:
        return import_module("torch")
    except ImportError:
        raise Error(f"{name}: reading PyTorch models needs `pip install torch`") from None


def from_torch(model: Any, example_inputs: Sequence[Any] = ()) -> ModuleOp:
    """Read a PyTorch module or exported program. `example_inputs` is a tuple of tensors."""
    name = "<model>"
    torch = _torch(name)
    from . import scripted

    is_tuple = isinstance(cast(object, example_inputs), tuple | list)
    examples = tuple(example_inputs) if is_tuple else (example_inputs,)
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise Error(f"expected a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    if not isinstance(model, torch.nn.Module) or not scripted.is_suited(model, examples):
        from .exported import import_exported

        return import_exported(model, examples)
    if not examples or not all(isinstance(example, torch.Tensor) for example in examples):
        raise Error(f"{name}: example_inputs must be a tuple of tensors")
    return scripted.import_module(model, examples, name)


def read(data: bytes, name: str, examples: Examples | None = None) -> ModuleOp:
    """Read a file of `torch.jit.save` or `torch.export.save`. Either may run code."""
    try:
        members = {path.partition("/")[2] for path in zipfile.ZipFile(io.BytesIO(data)).namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise Error(f"{name}: this is not a whole file of {_SAVERS}") from None
    if "data.pkl" in members and "constants.pkl" not in members:
        raise Error(f"{name}: this is a checkpoint of torch.save, with no graph; use {_SAVERS}")
    torch = _torch(name)
    if "constants.pkl" not in members:
        from .exported import load_pt2

        return load_pt2(data, name)
    from . import scripted

    with pytorch_errors(f"{name}: PyTorch cannot load it"):
        model = torch.jit.load(io.BytesIO(data), "cpu", _restore_shapes=examples is None)
        names = scripted.input_names(model)
        if examples is None:
            tensors = scripted.recorded_inputs(model)
        else:
            given = examples(names)
            tensors = [torch.tensor(given[key]) for key in names if key in given]
    if not tensors:
        raise Error(
            f"{name}: this TorchScript file records no input shapes; give inputs with --input, "
            "or example inputs to qopt.from_torch"
        )
    return scripted.import_module(model, tensors, name)
