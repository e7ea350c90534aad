"""Settle each integer layer for every possible input, with no data."""

import json
import sys
from argparse import ArgumentParser, Namespace

from ..text import printable
from .command import FINE, WRONG, add_target, note, text_output


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_target(parser, "the arithmetic to lower to")
    add("--json", metavar="FILE", help="also write the verdicts as JSON; - is stdout")
    add(
        "--witness",
        metavar="DIR",
        help="write each layer that can differ, with inputs that show it",
    )


def main(arguments: Namespace) -> int:
    from ..api import prove
    from ..formats import load_file
    from .tensor_arguments import example_inputs

    module = load_file(arguments.model, example_inputs(arguments.input), arguments.signature)
    proof = prove(module, arguments.target)
    if arguments.json is not None:
        with text_output(arguments.json) as stream:
            print(json.dumps(proof.to_json(), indent=2), file=stream)
    if arguments.witness is not None:
        count = len(proof.write_witnesses(arguments.witness))
        note(f"witnesses in {printable(arguments.witness, 1000)}: {count}")
    print(proof, file=sys.stderr if arguments.json == "-" else sys.stdout)
    return WRONG if proof.verdict == "wrong" else FINE
