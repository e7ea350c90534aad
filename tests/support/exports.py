"""Models to export, and running the linalg export in IREE."""

import numpy as np

import qopt
from qopt.analysis.inputs import sample_inputs
from qopt.dialects.program import entry, input_ports
from qopt.formats.mlir.export.linalg import export_linalg
from support.models import model_of

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]


def codes(random, shape, dtype):
    limits = np.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def residual_cnn(dtype):
    """With uneven pads, and a scale and a bias for each channel."""
    random, nodes, constants = (
        np.random.default_rng(0),
        [],
        {"s": np.float32(0.043), "t": np.float32(0.11)},
    )
    constants["z"] = dtype(np.iinfo(dtype).min + 117)

    def quantized(name, expression, scale):
        nodes.append(f"{name}0 = {expression} {name}1 = QuantizeLinear({name}0, {scale}, z)")
        nodes.append(f"{name} = DequantizeLinear({name}1, {scale}, z)")

    def layer(name, op, x, x_scale, shape, scale):
        scales = random.uniform(0.001, 0.004, shape[0]).astype(np.float32)
        constants.update({f"{name}w": codes(random, shape, np.int8), f"{name}ws": scales})
        bias = codes(random, shape[0], np.int16).astype(np.int32) // 8
        constants.update({f"{name}b": bias, f"{name}bs": scales * constants[x_scale]})
        for part in (f"{name}w", f"{name}b"):
            nodes.append(f"{part}f = DequantizeLinear<axis = 0>({part}, {part}s)")
        quantized(name, f"{op}({x}, {name}wf, {name}bf)", scale)

    quantized("a", "Identity(x)", "s")
    layer("b", "Conv<pads = [0, 1, 2, 0], strides = [2, 1]>", "a", "s", (4, 3, 3, 3), "s")
    layer("c", "Conv<pads = [2, 0, 0, 2], group = 4>", "b", "s", (4, 1, 3, 3), "t")
    quantized("d", "Add(b, c)", "t")
    quantized("e", "GlobalAveragePool(d)", "t")
    quantized("f", "Flatten(e)", "t")
    layer("y", "Gemm<transB = 1>", "f", "t", (5, 4), "s")
    inputs = {"x": random.normal(0, 2, (2, 3, 9, 8)).astype(np.float32)}
    model = model_of(" ".join(nodes), inputs, dynamic=True, **constants)
    model.graph.output.add().name = "d1"  # The pool would hide a few wrong codes.
    return model, inputs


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
