"""Execute a model as it is written, or after lowering it."""

from argparse import ArgumentParser, Namespace

from .command import FINE, WRONG, Tensors, add_plugins, add_target, note


def add_arguments(parser: ArgumentParser) -> None:
    add_target(parser, "lower to this arithmetic first", None)
    add_plugins(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT.npz", help="save the outputs, not print them"
    )
    parser.add_argument(
        "--dump", metavar="DIR", help="lower, and save each layer's integers as .npy and hex"
    )
    parser.add_argument(
        "--dump-declared-widths",
        action="store_true",
        help="write hex words at the target's widths, not at those of their types",
    )
    parser.add_argument("--dump-header", action="store_true", help="also write a C header")
    parser.add_argument(
        "--dump-directed",
        action="store_true",
        help="add vectors for each layer's ties, thresholds, saturation and extreme sums",
    )
    parser.add_argument(
        "--expect",
        action=Tensors,
        nargs="+",
        default=[],
        metavar="FILE",
        help="exit with 1 unless the outputs match these, which are spelled like inputs",
    )


def main(arguments: Namespace) -> int:
    from .. import lower, run
    from ..analysis.directed.lowered import directed_runs
    from ..analysis.dump import dump
    from ..analysis.inputs import sample_inputs
    from ..dialects.program import entry, output_ports
    from ..errors import Error
    from ..formats import load_file
    from ..formats.data.tensors import write_npz
    from ..passes.plugins import load_plugin
    from ..text import printable
    from .expect import difference
    from .printing import format_tensor, note_borrowed_ops, note_float_ops
    from .tensor_arguments import example_inputs, read_inputs, read_tensors

    extras = arguments.dump_declared_widths, arguments.dump_header
    if any(extras) and arguments.dump is None:
        raise Error("--dump-declared-widths and --dump-header need --dump DIR")
    if arguments.dump_directed and arguments.dump is None:
        raise Error("--dump-directed needs --dump DIR")
    for path in arguments.load_pass_plugin:
        load_plugin(path)
    module = load_file(arguments.model, example_inputs(arguments.input), arguments.signature)
    inputs = read_inputs(arguments.input, module)
    expected = read_tensors(arguments.expect, output_ports(entry(module)), "output")
    if inputs is None and (inputs := sample_inputs(module)):
        note("No --input was given, so the inputs are seeded values.")
    target = "integer" if arguments.target is None else arguments.target
    directed = directed_runs(module, inputs, target) if arguments.dump_directed else ()
    if arguments.target is not None or arguments.dump is not None:
        module = lower(module, target)
        note_float_ops(module)
    if arguments.dump is None:
        outputs = run(module, inputs)
    else:
        outputs = dump(module, inputs, target, arguments.dump, *extras, directed)
    note_borrowed_ops(module)

    if arguments.output is not None:
        write_npz(arguments.output, outputs)
    elif not expected:
        for name, values in outputs.items():
            print(format_tensor(name, values))
    differences = {name: difference(outputs[name], values) for name, values in expected.items()}
    for name in outputs if expected else ():
        found = differences.get(name, "not compared") or "matches"
        print(f"{printable(name)}: {found}")
    return WRONG if any(differences.values()) else FINE
