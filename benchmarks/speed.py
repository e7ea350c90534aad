"""Time qopt's native engine and its peers in turns, on CNNs. Prints Markdown tables.

python benchmarks/speed.py [--rounds 25] [--tflite FILE]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
from runtime import onnxruntime
from timing import in_turns

import qopt
from qopt.interpreter.native import HOST

GOAL_WITH_VNNI, GOAL_WITHOUT_VNNI, TFLITE_GOAL = 0.95, 1.1, 0.1


def session(path: Path | bytes, exact: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def case(name: str) -> tuple[Path, dict[str, np.ndarray]]:
    return models.model(name, "qdq"), {"x": np.load(models.photographs("held-out"))["x"][:1]}


def onnxruntime_saturates() -> bool:
    """Only its x86 kernels without VNNI do, so this shows which it has chosen."""
    text = """<ir_version: 10, opset_import: ["" : 21]> g (uint8[8,2] x) => (int32[8,1] y)
        <int8[2,1] w = {127, 127}> { y = MatMulInteger(x, w) }"""
    probe = session(onnx.parser.parse_model(text).SerializeToString(), exact=False)
    return probe.run(None, {"x": np.full((8, 2), 255, np.uint8)})[0].max() < 2 * 255 * 127


def print_row(model: str, peer: str, peer_time: float, ratio: float, goal: float) -> None:
    print(f"| {model} | {peer} | {peer_time * 1e3:.1f} ms | {ratio:.3f}x | {goal}x |", flush=True)


def against_onnxruntime(rounds: int) -> None:
    if HOST.has_vnni and onnxruntime_saturates():
        sys.exit("qopt would use VNNI, and onnxruntime would not")
    kind, goal = ("with", GOAL_WITH_VNNI) if HOST.has_vnni else ("without", GOAL_WITHOUT_VNNI)
    for name in models.MODELS:
        path, inputs = case(name)
        ours = partial(qopt.Interpreter(qopt.lower(qopt.load(path)), "native").run, inputs)
        theirs = partial(session(path, exact=False).run, None, inputs)
        print_row(name, f"onnxruntime, {kind} VNNI", *in_turns([theirs, ours], rounds), goal)


def with_avx2_only(rounds: int) -> bool:
    """The same rows, from a process in which neither side can see more than AVX2."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "avx2_only.so"), Path(__file__).with_name("avx2_only.c")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        command = [sys.executable, __file__, "--rounds", str(rounds), "--avx2-rows"]
        return not subprocess.run(command, env={**os.environ, "LD_PRELOAD": library}).returncode


def mobilenet_as_tflite() -> bytes:
    """The QDQ model, with a batch of one and int8 codes."""
    from qopt.formats.tflite.writer import export_tflite

    model = onnx.load(models.model("mobilenetv2", "qdq"))
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.UINT8:
            zero_point = (onnx.numpy_helper.to_array(tensor) ^ 0x80).view(np.int8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(zero_point, tensor.name))
    return export_tflite(qopt.load(model), keeps_layout=False).data


def against_litert(rounds: int, path: Path | None) -> None:
    import tflite

    data = tflite.runnable(path.read_bytes() if path else mobilenet_as_tflite())
    module, kernels = qopt.formats.read(data, "model.tflite"), tflite.OpResolverType.BUILTIN_REF
    inputs, runner = (
        tflite.noise(module, 0),
        qopt.Interpreter(qopt.lower(module, "tflite"), "native"),
    )
    litert = tflite.Interpreter(
        model_content=data, experimental_op_resolver_type=kernels, num_threads=1
    )
    litert.allocate_tensors()

    def theirs() -> list[np.ndarray]:
        for port, values in zip(litert.get_input_details(), inputs.values(), strict=True):
            litert.set_tensor(port["index"], values)
        litert.invoke()
        return [litert.get_tensor(port["index"]) for port in litert.get_output_details()]

    if not all(map(np.array_equal, runner.run(inputs).values(), theirs())):
        sys.exit("qopt and LiteRT give different outputs")
    times = in_turns([theirs, partial(runner.run, inputs)], rounds)
    print_row(path.name if path else "mobilenetv2.tflite", "LiteRT, reference", *times, TFLITE_GOAL)


def numpy_engine(rounds: int) -> None:
    print("\n| Model | The NumPy engine, over the native one |\n|---|---|")
    for name in models.MODELS:
        path, inputs = case(name)
        lowered = qopt.lower(qopt.load(path))
        runs = [partial(qopt.Interpreter(lowered, e).run, inputs) for e in ("native", "numpy")]
        print(f"| {name} | {in_turns(runs, rounds)[1]:.0f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="timed runs of each side")
    parser.add_argument("--tflite", type=Path, help="an int8 model, in place of MobileNetV2")
    parser.add_argument("--avx2-rows", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.avx2_rows:
        if HOST.lanes != 8 or HOST.has_vnni or not onnxruntime_saturates():
            sys.exit("this processor cannot be held to AVX2")
        return against_onnxruntime(flags.rounds)
    print("| Model | Peer | Peer's time | qopt | Goal |\n|---|---|---|---|---|", flush=True)
    against_onnxruntime(flags.rounds)
    if not (HOST.has_vnni and with_avx2_only(flags.rounds)):
        kind = "without" if HOST.has_vnni else "with"
        print(f"| All three | onnxruntime, {kind} VNNI | | not measured | |")
    against_litert(flags.rounds, flags.tflite)
    numpy_engine(max(flags.rounds // 8, 1))


if __name__ == "__main__":
    main()
