"""Lower a model, and compare each layer before and after each pass."""

import json
import sys
from argparse import ArgumentParser, Namespace

from .command import FINE, WRONG, text_output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--target", default="integer", help="the arithmetic to lower to (default: integer)"
    )
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON; - is stdout")


def main(arguments: Namespace) -> int:
    from .. import check
    from ..formats import load_file
    from .tensor_arguments import example_inputs, read_inputs

    module = load_file(arguments.model, example_inputs(arguments.input))
    report = check(module, read_inputs(arguments.input, module), arguments.target)
    # The file comes first, so that it is written even if the table's reader stops early.
    if arguments.json is not None:
        with text_output(arguments.json) as stream:
            print(json.dumps(report.to_json(), indent=2), file=stream)
    print(report, file=sys.stderr if arguments.json == "-" else sys.stdout)
    return WRONG if report.verdict == "wrong" else FINE
