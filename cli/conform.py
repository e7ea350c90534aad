"""Test a back end on a built-in suite and on random graphs, and identify its arithmetic."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from ..errors import Error
from .command import FINE, WRONG, add_plugins, text_output


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--against",
        metavar="PEER",
        help="test onnxruntime, iree, openvino, litert, litert-reference, tflite-micro, "
        "or a plugin's peer",
    )
    add("--against-command", metavar="CMD", help="test `CMD MODEL.onnx INPUTS.npz OUTPUTS.npz`")
    add_plugins(parser)
    add("--out", metavar="DIR", help="write reproducers, bug reports and target.toml here")
    add("--json", metavar="FILE", help="also write the report as JSON; - is stdout")
    add("--html", metavar="FILE", help="also write the report as one self-contained page")
    add("--seconds", metavar="N", type=float, help="for random graphs (default: 20; 0 with --only)")
    add("--baseline", metavar="FILE", help="an earlier --json report; fail on new findings only")
    add(
        "--only",
        metavar="NAME",
        action="extend",
        nargs="+",
        default=[],
        help="run only these parts, such as Conv, bias, Conv/bias or arithmetic",
    )
    add("--time-limit", metavar="SECONDS", type=float, help="for each run of a peer (default: 300)")
    add("--quiet", action="store_true", help="print no progress")


def main(arguments: Namespace) -> int:
    from ..analysis.conformance.page import page
    from ..analysis.peers import TIME_LIMIT
    from ..api import conform, quantizer_passes
    from ..passes.pipelines import parse_pipeline

    if arguments.json is not None and arguments.json == arguments.html:
        raise Error("--json and --html need a file each")
    parse_pipeline("", quantizer_passes, arguments.load_pass_plugin)
    # The files are opened first, so that a wrong path does not cost a whole run.
    with ExitStack() as files:
        as_json, as_html = (
            None if path is None else files.enter_context(text_output(path))
            for path in (arguments.json, arguments.html)
        )
        report = conform(
            arguments.against,
            against_command=arguments.against_command,
            out=arguments.out,
            seconds=arguments.seconds,
            baseline=arguments.baseline,
            only=arguments.only,
            time_limit=TIME_LIMIT if arguments.time_limit is None else arguments.time_limit,
            quiet=arguments.quiet,
        )
        if as_json:
            print(json.dumps(report.to_json(), indent=2), file=as_json)
        if as_html:
            as_html.write(page(report))
    print(report, file=sys.stderr if "-" in (arguments.json, arguments.html) else sys.stdout)
    return FINE if report.passed else WRONG
