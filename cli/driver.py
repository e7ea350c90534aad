"""The work of `qopt-opt`. xDSL's own driver empties `-o` early and ends in tracebacks."""

import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.passes import ModulePass

from ..dialects.base import Op
from ..dialects.locations import blame, printable
from ..dialects.program import verify
from ..errors import Error
from ..formats import detect_format, read, write
from ..formats.detect import decode_text, parse_text
from ..formats.mlir.printer import print_module
from ..formats.pytorch import SUFFIXES
from ..passes.pipelines import parse_pipeline, run_pass
from .command import FINE, WRONG, binary_output, note, text_output
from .printing import note_float_ops
from .tensor_arguments import example_inputs, read_inputs

_SEPARATOR = re.compile(r"^[ \t]*// -----+[ \t\r]*$", re.MULTILINE)


class _Failed(Exception):
    """A check did not hold, so the output file must stay as it was."""


def _quantizer_passes() -> dict[str, type[ModulePass]]:
    from ..quantizer import PASSES

    return PASSES


def _dimension_sizes(flags: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for flag in flags:
        if not (match := re.fullmatch(r"(.+)=([1-9][0-9]{0,17})", flag)):
            raise Error(f"--dim takes NAME=SIZE with a size from 1, not '{printable(flag)}'")
        if sizes.setdefault(match[1], int(match[2])) != int(match[2]):
            raise Error(f"dimension '{printable(match[1])}' is given two sizes")
    return sizes


class Driver:
    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.passes = (
            parse_pipeline(flags.passes, _quantizer_passes) if flags.passes.strip() else []
        )
        self.path = None if flags.model in (None, "-") else Path(flags.model)
        self.name = printable(str(flags.model), 1000) if self.path else "<stdin>"
        self.expects_errors: bool = flags.parsing_diagnostics or flags.verify_diagnostics
        if flags.check_each and not self.passes:
            raise Error("--check-each needs passes to check; give them with -p")
        if flags.target == "onnx" and (flags.split_input_file or self.expects_errors):
            raise Error("-t onnx writes one model, so it can neither split nor print diagnostics")
        if flags.target == "onnx" and flags.output_file == "-" and sys.stdout.isatty():
            raise Error("-t onnx writes a binary file; name one with -o")
        if flags.dim and flags.target != "linalg":
            raise Error("--dim is of use only with -t linalg")
        self.sizes = _dimension_sizes(flags.dim)
        if flags.input and not (flags.check_each or self.name.lower().endswith(SUFFIXES)):
            raise Error("--input is of use only with --check-each, or with a TorchScript file")

    def run(self) -> int:
        parts = list(self._parts(self._read_file()))
        try:
            if self.flags.target == "onnx":
                self._write_onnx(parts[0][1])
            else:
                self._write_text(parts)
        except _Failed as failure:
            note(f"qopt-opt: {failure}")
            return WRONG
        return FINE

    def _write_text(self, parts: list[tuple[int, Callable[[], ModuleOp]]]) -> None:
        with text_output(self.flags.output_file) as stream:
            for index, (line, parse) in enumerate(parts):
                stream.write("// -----\n" if index else "")
                if self.expects_errors:
                    print(self._diagnose(line, parse), file=stream)
                elif self.flags.target == "linalg":
                    stream.write(self._export(self._transform(parse())))
                else:
                    self._print(self._transform(parse()), stream)

    def _export(self, module: ModuleOp) -> str:
        from ..formats.linalg import export_linalg

        return export_linalg(module, self.sizes)

    def _write_onnx(self, parse: Callable[[], ModuleOp]) -> None:
        with binary_output(self.flags.output_file) as stream:
            write(self._transform(parse()), stream, "onnx")

    def _read_file(self) -> bytes:
        try:
            if self.path and (self.path.is_char_device() or self.path.is_block_device()):
                raise Error(f"{self.name}: this is a device, not a model")
            return self.path.read_bytes() if self.path else sys.stdin.buffer.read()
        except OSError as error:
            raise Error(f"{self.name}: {error.strerror}") from None

    def _parts(self, data: bytes) -> Iterator[tuple[int, Callable[[], ModuleOp]]]:
        """Each part's first line, and the way to parse it."""
        flags = self.flags
        if (format := flags.frontend or detect_format(data, self.name)) != "mlir":
            examples = example_inputs(flags.input)
            yield 1, partial(read, data, self.name, format, path=self.path, examples=examples)
            return
        parse = partial(
            parse_text,
            allow_unregistered=flags.allow_unregistered_dialect,
            implicit_module=not flags.no_implicit_module,
            verify=False,
        )
        text, line = decode_text(data, self.name), 1
        for part in _SEPARATOR.split(text) if flags.split_input_file else [text]:
            yield line, partial(parse, part, self.name, first_line=line)
            line += part.count("\n")

    def _diagnose(self, line: int, parse: Callable[[], ModuleOp]) -> Error:
        """The error that a part gives, if it comes at a stage where one is expected."""
        is_expected = self.flags.parsing_diagnostics
        try:
            module = parse()
            is_expected = self.flags.verify_diagnostics
            self._transform(module)
        except Error as error:
            if is_expected:
                return error
            raise
        raise _Failed(f"{self.name}:{line}: an error was expected, but there is none")

    def _transform(self, module: ModuleOp) -> ModuleOp:
        flags = self.flags
        self._verify(module)
        if flags.check_each:
            # The checker runs the passes itself, so they run here only to be watched.
            if flags.print_between_passes or flags.time_passes:
                self._apply_passes(module.clone())
            return self._check(module)
        if self.passes:
            self._apply_passes(module)
            note_float_ops(module)
        return module

    def _verify(self, module: ModuleOp) -> None:
        """A module with unregistered ops is no program for a pass, but it can be printed."""
        if self.passes or not any(isinstance(op, UnregisteredOp) for op in module.walk()):
            return verify(module)
        for op in module.walk():
            if isinstance(op, Op):
                with blame(op):
                    op.verify_operands()
                    op.verify_()

    def _apply_passes(self, module: ModuleOp) -> None:
        for pass_ in self.passes:
            start = time.perf_counter()
            run_pass(pass_, module)
            if self.flags.time_passes:
                note(f"// {pass_.name} took {time.perf_counter() - start:.3f} s")
            if self.flags.print_between_passes:
                note(f"// After {pass_.name}:")
                self._print(module, sys.stderr)

    def _check(self, module: ModuleOp) -> ModuleOp:
        from ..analysis.check.passes import check_passes

        report, module = check_passes(module, self.passes, read_inputs(self.flags.input, module))
        note(str(report))
        if report.verdict == "wrong":
            raise _Failed("a pass changed the model's values, so no output is written")
        return module

    def _print(self, module: ModuleOp, stream: TextIO) -> None:
        print_module(
            module,
            stream,
            generic=self.flags.print_op_generic,
            debuginfo=self.flags.print_debuginfo,
            properties_as_attributes=self.flags.print_no_properties,
        )
