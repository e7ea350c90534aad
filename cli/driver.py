"""The work of `qopt-opt`. xDSL's own driver empties `-o` early and ends in tracebacks."""

import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.passes import ModulePass

from ..dialects.base import Op
from ..dialects.locations import blame
from ..dialects.program import verify
from ..errors import Error
from ..formats import FORMATS, Source, detect_format, named_format, open_file, read_source, write
from ..formats.detect import decode_text
from ..formats.mlir.printer import print_module
from ..passes.pipelines import parse_pipeline, run_pass
from ..text import printable
from .command import FINE, WRONG, binary_output, note
from .printing import note_borrowed_ops, note_float_ops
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
        self.passes = parse_pipeline(flags.passes, _quantizer_passes, flags.load_pass_plugin)
        self.path = None if flags.model in (None, "-") else str(flags.model)
        self.name = printable(str(flags.model), 1000) if self.path else "<stdin>"
        self.expects_errors: bool = flags.parsing_diagnostics or flags.verify_diagnostics
        if flags.check_each and not self.passes:
            raise Error("--check-each needs passes to check; give them with -p")
        if FORMATS[target := flags.target].is_binary:
            if flags.split_input_file or self.expects_errors:
                raise Error(
                    f"-t {target} writes one model, so it can neither split nor print diagnostics"
                )
            if flags.output_file == "-" and sys.stdout.isatty():
                raise Error(f"-t {target} writes a binary file; name one with -o")
        if flags.dim and flags.target != "linalg":
            raise Error("--dim is of use only with -t linalg")
        self.style = {
            "generic": flags.print_op_generic,
            "debuginfo": flags.print_debuginfo,
            "properties_as_attributes": flags.print_no_properties,
        }
        options = {"mlir": self.style, "linalg": {"sizes": _dimension_sizes(flags.dim)}}
        self.options = options.get(flags.target, {})
        named = named_format(self.name)
        if flags.input and not (flags.check_each or (named and named.needs_examples)):
            raise Error("--input is of use only with --check-each, or with a TorchScript file")

    def run(self) -> int:
        parts = list(self._parts(self._source()))
        try:
            with binary_output(self.flags.output_file) as stream:
                for index, (line, parse) in enumerate(parts):
                    stream.write(b"// -----\n" if index else b"")
                    if self.expects_errors:
                        stream.write(f"{self._diagnose(line, parse)}\n".encode())
                    else:
                        write(self._transform(parse()), stream, self.flags.target, **self.options)
        except _Failed as failure:
            note(f"qopt-opt: {failure}")
            return WRONG
        return FINE

    def _source(self) -> Source:
        examples = example_inputs(self.flags.input)
        if self.path:
            return open_file(self.path, examples)
        return Source(sys.stdin.buffer.read(), self.name, examples=examples)

    def _parts(self, source: Source) -> Iterator[tuple[int, Callable[[], ModuleOp]]]:
        """Each part's first line, and the way to parse it."""
        flags = self.flags
        format = FORMATS[flags.frontend] if flags.frontend else detect_format(source)
        if format.name != "mlir":
            yield 1, partial(read_source, source, format)
            return
        from ..formats.mlir.reader import parse_text

        parse = partial(
            parse_text,
            allow_unregistered=flags.allow_unregistered_dialect,
            implicit_module=not flags.no_implicit_module,
            verify=False,
        )
        text, line = decode_text(source.data, self.name), 1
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
        note_borrowed_ops(module)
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
                print_module(module, sys.stderr, **self.style)

    def _check(self, module: ModuleOp) -> ModuleOp:
        from ..analysis.check.passes import check_passes

        report, module = check_passes(module, self.passes, read_inputs(self.flags.input, module))
        note(str(report))
        if report.verdict == "wrong":
            raise _Failed("a pass changed the model's values, so no output is written")
        return module
