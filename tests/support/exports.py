"""Running the linalg export in IREE."""

import numpy as np

import qopt
from qopt.analysis.inputs import sample_inputs
from qopt.dialects.program import entry, input_ports
from qopt.formats.linalg import export_linalg

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]


def lowered(model, inputs, target="integer"):
    """A case: the module, and its inputs in order."""
    module = qopt.lower(qopt.load(model), target=target)
    inputs = inputs or sample_inputs(module)
    return module, [np.asarray(inputs[port.name]) for port in input_ports(entry(module))]


def differing(cases):
    """The names of the cases where IREE's bits are not the interpreter's."""
    from iree import compiler, runtime

    texts = []
    for index, (module, inputs) in enumerate(cases.values()):
        sizes = {
            f"{port.name}:{axis}": x.shape[axis]
            for port, x in zip(input_ports(entry(module)), inputs, strict=True)
            for axis, size in enumerate(port.shape)
            if size is None
        }
        texts.append(export_linalg(module, sizes).replace("@main(", f"@case{index}("))
    binary = compiler.compile_str("".join(texts), extra_args=FLAGS)
    loaded, found = runtime.load_vm_flatbuffer(binary, driver="local-sync"), []
    for index, (name, (module, inputs)) in enumerate(cases.items()):
        expected = list(qopt.Interpreter(module, "numpy").run(inputs).values())
        signless = [x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x for x in inputs]
        results = loaded[f"case{index}"](*signless)
        for got, wanted in zip(results if expected[1:] else [results], expected, strict=True):
            got = got.to_host()
            if (got.shape, got.tobytes()) != (wanted.shape, wanted.tobytes()):
                found.append(name)
    return found
