"""Run quantized neural networks, and check their lowering to integer arithmetic."""

from argparse import Namespace
from collections.abc import Sequence

from ..errors import Error
from . import check, compare, conform, lint, prove, quantize, run
from .command import add_inputs, add_model, execute, new_parser

_SUBCOMMANDS = {
    "run": run,
    "check": check,
    "lint": lint,
    "prove": prove,
    "compare": compare,
    "conform": conform,
    "quantize": quantize,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("qopt", __doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, subcommand in _SUBCOMMANDS.items():
        summary = subcommand.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if subcommand is not conform:
            add_model(subparser, "FLOAT" if subcommand is compare else "MODEL")
        if subcommand not in (compare, conform, quantize):
            add_inputs(subparser)
        subcommand.add_arguments(subparser)
    return execute(parser, argv, _dispatch)


def _dispatch(arguments: Namespace) -> int:
    if getattr(arguments, "model", "") is None:
        raise Error(f"a model is needed, as in 'qopt {arguments.command} model.onnx'")
    return _SUBCOMMANDS[arguments.command].main(arguments)
