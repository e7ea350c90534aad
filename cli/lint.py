"""Find faults in a quantized model from its scales and weights alone."""

import json
import sys
from argparse import ArgumentParser, Namespace

from .command import FINE, WRONG, add_target, text_output


def add_arguments(parser: ArgumentParser) -> None:
    add_target(parser, "the arithmetic to judge it for")
    parser.add_argument("--json", metavar="FILE", help="also write findings as JSON; - is stdout")


def main(arguments: Namespace) -> int:
    from ..analysis.lint import lint
    from ..formats import load_file
    from .tensor_arguments import example_inputs

    module = load_file(arguments.model, example_inputs(arguments.input), arguments.signature)
    findings = lint(module, arguments.target)
    if arguments.json is not None:
        with text_output(arguments.json) as stream:
            print(json.dumps(findings.to_json(), indent=2), file=stream)
    print(findings, file=sys.stderr if arguments.json == "-" else sys.stdout)
    return WRONG if findings.has_errors else FINE
