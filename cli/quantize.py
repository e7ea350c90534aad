"""Quantize a float model, statically, dynamically, or only its weights."""

from argparse import ArgumentParser, Namespace

from .command import (
    FINE,
    Tensors,
    add_data,
    add_target,
    execution_options,
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_data(parser, "calibrate on these", "--calibration")
    add("-o", "--output", metavar="OUT", required=True, help="an .onnx or .mlir file")
    add(
        "--mode",
        choices=("static", "dynamic", "weights"),
        default="static",
        help="static (the default) writes a QDQ model, and is the only one that needs DATA",
    )
    add("--weight-bits", type=int, choices=(4, 8), help="for --mode weights (default: 4)")
    add("--block-size", metavar="N", type=int, help="weights for each scale (default: 32)")
    add("--observer", help="how ranges are chosen: auto (default), minmax, percentile or histogram")
    add_target(parser, "the back end to suit")
    add(
        "--keep-float",
        metavar="NAME",
        nargs="+",
        action=Tensors,
        default=[],
        help="layers to leave in float, by name or by a pattern such as '*/head/*'",
    )
    add(
        "--min-sqnr",
        metavar="DB",
        type=float,
        help="give few layers 16 bits or float, so that every output has this SQNR",
    )


def main(arguments: Namespace) -> int:
    from .. import quantize
    from ..formats import load_file, output_format, write
    from ..formats.data.datasets import first_sample
    from ..formats.files import write_bytes

    format, data = output_format(arguments.output), arguments.data
    options = execution_options(arguments)
    # Opened first, so that an output that cannot be written is known before the long work.
    with write_bytes(arguments.output) as stream:
        quantized = quantize(
            load_file(
                arguments.model,
                None if data is None else lambda names: first_sample(data, names),
                arguments.signature,
            ),
            data,
            observer=arguments.observer,
            mode=arguments.mode,
            weight_bits=arguments.weight_bits,
            block_size=arguments.block_size,
            target=arguments.target,
            keep_float=arguments.keep_float,
            min_sqnr=arguments.min_sqnr,
            quiet=arguments.quiet,
            **options,
        )
        write(quantized, stream, format)
    return FINE
