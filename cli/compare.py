"""Find the layers in which a quantized model lost the float model's accuracy."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from ..errors import Error
from .command import FINE, text_output


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("quantized", metavar="QUANTIZED", help="the same model, from any quantizer")
    add(
        "--data", required=True, help="samples for FLOAT: an .npz or .npy file, or a folder of them"
    )
    add("--json", metavar="FILE", help="also write the report as JSON; - is stdout")
    add("--html", metavar="FILE", help="also write the report as one self-contained page")
    add("--quiet", action="store_true", help="print no progress")


def main(arguments: Namespace) -> int:
    from .. import compare
    from ..analysis.report.comparison_html import page
    from ..formats import load_file
    from ..formats.data.datasets import first_sample

    if arguments.json is not None and arguments.json == arguments.html:
        raise Error("--json and --html need different files")
    paths = arguments.model, arguments.quantized
    # A signature is for whichever of the two has them.
    keyed = [path for path in paths if path.lower().endswith(".tflite")] or paths
    with ExitStack() as files:
        # Opened first, so that an output that cannot be written is known before the long work.
        as_json, as_html = (
            None if path is None else files.enter_context(text_output(path))
            for path in (arguments.json, arguments.html)
        )
        source, quantized = (
            load_file(
                path,
                lambda names: first_sample(arguments.data, names),
                arguments.signature if path in keyed else None,
            )
            for path in paths
        )
        report = compare(source, quantized, arguments.data, quiet=arguments.quiet)
        if as_json:
            print(json.dumps(report.to_json(), indent=2), file=as_json)
        if as_html:
            as_html.write(page(report, f"{Path(paths[1]).name} against {Path(paths[0]).name}"))
    print(report, file=sys.stderr if "-" in (arguments.json, arguments.html) else sys.stdout)
    return FINE
