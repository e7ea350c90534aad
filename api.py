"""The functions that `qopt` exports."""

from collections.abc import Iterable
from os import PathLike
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from . import formats
from .analysis.check import check_passes
from .analysis.report import Report
from .dialects.program import verify
from .errors import Error
from .formats import load
from .formats.pytorch import from_torch
from .interpreter import Inputs, Interpreter
from .numerics.arrays import Array
from .numerics.targets import Target
from .passes.pipelines import lowering_passes, run_pass

__all__ = [
    "Interpreter",
    "Report",
    "Target",
    "check",
    "from_torch",
    "load",
    "lower",
    "quantize",
    "run",
    "save",
]


def _verified(module: ModuleOp) -> ModuleOp:
    if not isinstance(cast(object, module), ModuleOp):
        raise Error(f"expected a module from qopt.load, not {type(module).__name__}")
    verify(module)
    return module


def save(module: ModuleOp, path: str | PathLike[str]) -> None:
    """Write an `.onnx` or `.mlir` file. An existing one is replaced only by a complete one."""
    formats.save(_verified(module), path)


def lower(module: ModuleOp, target: str | Target = "integer") -> ModuleOp:
    """A new module with the target's integer arithmetic. `module` is untouched."""
    lowered = _verified(module).clone()
    for step in lowering_passes(target):
        run_pass(step, lowered)
    return lowered


def run(module: ModuleOp, inputs: Inputs) -> dict[str, Array]:
    """Execute a module as written, on inputs given by name or in argument order."""
    return Interpreter(_verified(module)).run(inputs)


def quantize(
    module: ModuleOp,
    calibration: str | PathLike[str] | Iterable[Any],
    *,
    observer: str | None = None,
    target: str | Target = "integer",
    quiet: bool = False,
) -> ModuleOp:
    """A new QDQ module from a float one. Unless `quiet`, progress and a report go to stderr."""
    from . import quantizer

    observer = quantizer.DEFAULT_OBSERVER if observer is None else observer
    return quantizer.quantize(_verified(module), calibration, observer, target, quiet)


def check(
    module: ModuleOp, inputs: Inputs | None = None, target: str | Target = "integer"
) -> Report:
    """Lower a module, and judge every layer after every pass. Without inputs, seeded ones serve."""
    return check_passes(_verified(module), lowering_passes(target), inputs)[0]
