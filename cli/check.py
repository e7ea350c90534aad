"""Judge each layer of a model: after each pass of a lowering, or in another stack."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..errors import Error
from .command import FINE, WRONG, add_plugins, add_target, note, text_output

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", help="many samples: an .npz or .npy file, or a folder of them")
    add_target(parser, "the arithmetic to lower to")
    add("-p", "--passes", metavar="PIPELINE", help="judge these passes, not the lowering")
    add_plugins(parser)
    add(
        "--against",
        metavar="PEER",
        help="judge onnxruntime, iree, openvino, litert, litert-reference, tflite-micro, "
        "a plugin's peer, or another compiler's FILE, LOG or FOLDER",
    )
    add("--against-command", metavar="CMD", help="judge `CMD MODEL.onnx INPUTS.npz OUTPUTS.npz`")
    add("--time-limit", metavar="SECONDS", type=float, help="for each run of a peer (default: 300)")
    add("--isolate", action="store_true", help="judge a peer on layers cut out of the model")
    add("--strict", action="store_true", help="also exit with 1 if the verdict is unjudged")
    add("--json", metavar="FILE", help="also write the report as JSON; - is stdout")
    add("--html", metavar="FILE", help="also write the report as one self-contained page")
    add("--reduce", metavar="DIR", help="shrink the first wrong layer to a reproducer")
    add("--quiet", action="store_true", help="print no progress")


def main(arguments: Namespace) -> int:
    from ..analysis.peers import TIME_LIMIT
    from ..api import check, quantizer_passes
    from ..passes.pipelines import parse_pipeline

    passes = parse_pipeline(arguments.passes or "", quantizer_passes, arguments.load_pass_plugin)
    module, samples = _load(arguments)
    report = check(
        module,
        target=arguments.target,
        passes=None if arguments.passes is None else passes,
        against=arguments.against,
        against_command=arguments.against_command,
        time_limit=TIME_LIMIT if arguments.time_limit is None else arguments.time_limit,
        isolate=arguments.isolate,
        quiet=arguments.quiet,
        **samples,
    )
    # The files come first, so that they are written even if the table's reader stops early.
    if arguments.json is not None:
        with text_output(arguments.json) as stream:
            print(json.dumps(report.to_json(), indent=2), file=stream)
    if arguments.html is not None:
        from ..analysis.report.html import page

        with text_output(arguments.html) as stream:
            stream.write(page(report, os.path.basename(arguments.model)))
    print(report, file=sys.stderr if "-" in (arguments.json, arguments.html) else sys.stdout)
    if arguments.reduce is not None:
        from ..analysis.diagnosis.reproducer import write_reproduction
        from ..analysis.report.text import reproduction

        note(write_reproduction(reproduction(report), arguments.reduce))
    failing = ("wrong", "unjudged") if arguments.strict else ("wrong",)
    return WRONG if report.verdict in failing else FINE


def _load(arguments: Namespace) -> tuple["ModuleOp", dict[str, Any]]:
    """The model, and its `inputs` or `data`. An `--input` of many samples is a data set too."""
    from ..dialects.program import entry
    from ..formats import load_file
    from ..formats.data.datasets import first_sample, sample_count
    from ..interpreter import bind_inputs
    from .tensor_arguments import example_inputs, read_inputs

    given, data = arguments.input, arguments.data
    if given and data is not None:
        raise Error("give either --input or --data, not both")
    path = given[0] if len(given) == 1 and os.path.exists(given[0]) else None
    if data is not None or (path and os.path.isdir(data := path)):
        module = load_file(arguments.model, lambda x: first_sample(data, x), arguments.signature)
        return module, {"data": data}
    module = load_file(arguments.model, example_inputs(given), arguments.signature)
    try:
        if (inputs := read_inputs(given, module)) is not None:
            bind_inputs(entry(module), inputs)
    except Error:
        with suppress(Error):
            if path and (sample_count(path, entry(module)) or 0) > 1:
                return module, {"data": path}
        raise
    return module, {"inputs": inputs}
