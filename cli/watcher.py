"""Running passes while printing their times, and the module before and after them, to stderr."""

import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..errors import Error
from ..formats.mlir.printer import print_module
from ..passes.pipelines import LowerToInteger, lowering_passes, run_pass
from ..text import printable
from .command import note


class Watcher:
    def __init__(
        self, flags: Namespace, passes: Sequence[ModulePass], style: Mapping[str, Any]
    ) -> None:
        self._flags, self._passes, self._style = flags, passes, style
        every = {step.name for step in passes}
        self._before = self._named(flags.mlir_print_ir_before, is_before=True)
        self._after = self._named(flags.mlir_print_ir_after, is_before=False)
        if flags.mlir_print_ir_before_all:
            self._before = every
        if flags.mlir_print_ir_after_all or (flags.mlir_print_ir_after_change and not self._after):
            self._after = every

    @property
    def is_watching(self) -> bool:
        flags = self._flags
        return bool(self._before or self._after or flags.print_between_passes or flags.time_passes)

    def _named(self, lists: list[str], is_before: bool) -> set[str]:
        found = set[str]()
        for name in (name for names in lists for name in names.split(",")):
            if name == LowerToInteger.name:
                name = lowering_passes()[0 if is_before else -1].name
            if all(step.name != name for step in self._passes):
                raise Error(f"the pipeline has no pass '{printable(name)}' to print the IR at")
            found.add(name)
        return found

    def run(self, module: ModuleOp) -> None:
        flags = self._flags
        for step in self._passes:
            if step.name in self._before:
                self._dump("Before", step, module)
            is_dumped = step.name in self._after
            before = _digest(module) if is_dumped and flags.mlir_print_ir_after_change else None
            start = time.perf_counter()
            run_pass(step, module)
            if flags.time_passes:
                note(f"// {step.name} took {time.perf_counter() - start:.3f} s")
            if flags.print_between_passes:
                note(f"// After {step.name}:")
                print_module(module, sys.stderr, **self._style)
            if is_dumped and (before is None or before != _digest(module)):
                self._dump("After", step, module)

    def _dump(self, when: str, step: ModulePass, module: ModuleOp) -> None:
        print_module(module, text := StringIO(), **self._style)
        note(f"// -----// IR Dump {when} {type(step).__name__}: {step.name} //----- //")
        note(text.getvalue())


def _digest(module: ModuleOp) -> bytes:
    """Of the whole text: a pass may change only a constant that the dump elides."""
    from hashlib import sha256

    print_module(module, text := StringIO())
    return sha256(text.getvalue().encode(errors="backslashreplace")).digest()
