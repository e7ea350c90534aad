"""Run the exports of real networks, and compare their outputs with the interpreter's.

The linalg export is timed in IREE beside IREE's own import. With --tosa, the TOSA export runs in
the reference model and in IREE, and Vela compiles it. Prints a Markdown table. The exit status is 1
if an output differs.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
from iree import runtime
from start_up import SCRIPTS
from timing import in_turns

import qopt
from qopt.dialects.program import entry, input_ports
from qopt.formats.mlir.export.tosa import export_tosa
from support.exports import FLAGS, codes
from support.tosa import changed, in_iree, in_reference_model


def call(command: str, *arguments: object) -> None:
    subprocess.run([SCRIPTS / command, *map(str, arguments)], check=True)


def compiled(source: Path) -> Callable[[np.ndarray], np.ndarray]:
    call("iree-compile", source, *FLAGS, "-o", binary := source.with_suffix(".vmfb"))
    module = runtime.load_vm_flatbuffer(binary.read_bytes(), driver="local-sync")
    return lambda x: np.array(module.main(x).to_host())


def own_import(path: Path, output: Path) -> None:
    """With the same fixed batch as the export."""
    model = onnx.load(path)
    model.graph.name = "main"
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, fixed := output.with_suffix(".onnx"))
    call("iree-import-onnx", fixed, "-o", output)


def succeeds(*command: object) -> bool:
    words = [SCRIPTS / str(command[0]), *map(str, command[1:])]
    return not subprocess.run(words, capture_output=True).returncode


def vela_compiles(text: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "m.mlir")).write_text(text)
        call("tosa-translate", "--serialize", source, "-o", binary := Path(folder, "m.tosa"))
        return succeeds(
            "vela", binary, "--accelerator-config=ethos-u55-128", "--output-dir", folder
        )


def converted_by_arm(path: Path) -> str:
    """With a batch of 1."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    model, builder = ModelT.InitFromPackedBuf(path.read_bytes(), 0), flatbuffers.Builder()
    for tensor in model.subgraphs[0].tensors:
        tensor.shapeSignature = None
    builder.Finish(model.Pack(builder), b"TFL3")
    target = "specification_version=1.0 profiles=pro_int extensions=int16,doubleround"
    with tempfile.TemporaryDirectory() as folder:
        fixed, bytecode, text = (Path(folder, name) for name in ("m.tflite", "m.mlirbc", "m.mlir"))
        fixed.write_bytes(builder.Output())
        if not succeeds("tosa-converter-for-tflite", fixed, "--bytecode", "-o", bytecode):
            sys.exit(f"{path}: Arm's converter fails")
        call("tosa-opt", bytecode, f"--tosa-attach-target={target}", "-o", text)
        return text.read_text()


def tosa_row(path: Path, target: str, count: int) -> int:
    module, random = qopt.lower(qopt.load(path), target=target), np.random.default_rng(0)
    ports = input_ports(entry(module))
    sizes = {f"{p.name}:{i}": 1 for p in ports for i, size in enumerate(p.shape) if size is None}

    def noise(shape: list[int], dtype: np.dtype) -> np.ndarray:
        is_float = dtype.kind == "f"
        return random.normal(size=shape).astype(dtype) if is_float else codes(random, shape, dtype)

    samples = [[noise([n or 1 for n in p.shape], p.dtype) for p in ports] for _ in range(count)]
    interpreter, text = qopt.Interpreter(module), export_tosa(module, sizes)
    expected = [y for inputs in samples for y in interpreter.run(inputs).values()]
    runs = [(in_reference_model, text), (in_iree, text)]
    if path.suffix == ".tflite" and target == "tosa-double":
        runs.append((in_reference_model, converted_by_arm(path)))
    counts = []
    for run, source in runs:
        found = [y for outputs in run(source, samples, len(expected) // count) for y in outputs]
        counts.append(sum(changed(*pair) for pair in zip(found, expected, strict=True)))
    cells = [path.stem, f"`{target}`", f"{sum(y.size for y in expected):,}", *[*counts, ""][:3]]
    print(
        "|",
        " | ".join(map(str, cells)),
        "|",
        "yes" if vela_compiles(text) else "no",
        "|",
        flush=True,
    )
    return sum(counts)


def tosa_table(paths: list[Path], targets: list[str], count: int) -> int:
    print("| Model | Target | Outputs | Reference model | IREE | Arm's converter | Vela compiles |")
    print("|---" * 7 + "|")
    return int(sum(tosa_row(path, target, count) for path in paths for target in targets) > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet18", "mobilenetv2"]
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=default)
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each side")
    parser.add_argument(
        "--tosa", nargs="+", type=Path, metavar="MODEL", help="export these as TOSA"
    )
    parser.add_argument("--targets", nargs="+", default=["tosa-double"], help="with --tosa")
    parser.add_argument("--samples", type=int, default=4, help="seeded inputs, with --tosa")
    arguments = parser.parse_args()
    if arguments.tosa:
        return tosa_table(arguments.tosa, arguments.targets, arguments.samples)
    images, status = np.load(models.photographs("held-out"))["x"], 0
    print("| Model | Logits that differ | IREE, its own import | IREE, the export |")
    print("|---" * 4 + "|")
    for name in arguments.models:
        path = models.model(name, "qdq")
        with tempfile.TemporaryDirectory() as folder:
            exported, imported = Path(folder, "exported.mlir"), Path(folder, "imported.mlir")
            flags = ["-p", "lower-to-integer", "-t", "linalg", "--dim", "x:0=1", "-o", exported]
            call("qopt-opt", path, *flags)
            own_import(path, imported)
            runners = [compiled(imported), compiled(exported)]
        expected = qopt.run(qopt.lower(qopt.load(path)), {"x": images})["logits"]
        logits = np.concatenate([runners[1](image[None]) for image in images])
        differing = np.count_nonzero(logits.view(np.uint32) != expected.view(np.uint32))
        theirs, ratio = in_turns([partial(run, images[:1]) for run in runners], arguments.rounds)
        cells = [name, f"{differing} of {logits.size:,}", f"{theirs * 1e3:.1f} ms"]
        print("|", " | ".join(cells), f"| {ratio:.2f}x |", flush=True)
        status |= differing > 0
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
