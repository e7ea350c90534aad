"""Read a model, apply passes to it, and write it as MLIR text, ONNX or upstream linalg."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from ..formats import FORMATS
from .command import add_inputs, add_model, execute, new_parser

_SWITCHES = {
    "--check-each": "compare each layer before and after each pass, and print a table to stderr",
    "--split-input-file": "treat the parts between '// -----' lines as separate files",
    "--parsing-diagnostics": "print each part's parse error; exit with 1 if a part has none",
    "--verify-diagnostics": "the same for errors from verifiers and passes",
    "--print-between-passes": "print the module to stderr after each pass",
    "--time-passes": "print each pass's time to stderr",
    "--print-op-generic": "print ops in MLIR's generic form",
    "--print-debuginfo": "print each op's location in full",
    "--print-no-properties": "print properties as attributes in the generic form",
    "--allow-unregistered-dialect": "read ops, types and attributes of unknown dialects",
    "--no-implicit-module": "insist on a builtin.module around the input",
}


def _parser() -> ArgumentParser:
    parser = new_parser("qopt-opt", __doc__)
    add_model(parser, "FILE", " (default: -, for stdin)")
    add_inputs(parser)
    add = parser.add_argument
    add(
        "-p",
        "--passes",
        metavar="PIPELINE",
        default="",
        help="such as lower-to-integer, or 'fold-constants,convert-torch-to-qint{target=integer}'",
    )
    add(
        "--load-pass-plugin",
        metavar="FILE.py",
        action="append",
        default=[],
        help="run this Python file, and offer each ModulePass that it defines under its name",
    )
    add("-o", "--output-file", metavar="FILE", default="-", help="(default: stdout)")
    readable = [format.name for format in FORMATS.values() if format.read]
    add("-f", "--frontend", choices=readable, help="the input's format (default: detected)")
    writable = [format.name for format in FORMATS.values() if format.write]
    add("-t", "--target", choices=writable, default="mlir", help="the output's format")
    add(
        "--dim",
        metavar="NAME=SIZE",
        action="append",
        default=[],
        help="with -t linalg, fix a dynamic dimension, named by its symbol or as INPUT:AXIS",
    )
    for flag, description in _SWITCHES.items():
        add(flag, action="store_true", help=description)
    return parser


def _optimize(arguments: Namespace) -> int:
    from .driver import Driver

    return Driver(arguments).run()


def main(argv: Sequence[str] | None = None) -> int:
    return execute(_parser(), argv, _optimize)
