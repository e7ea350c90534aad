"""Confirm the findings of `qopt conform --out DIR` without qopt.

Each reproducer is run in the peer through its own API, and evaluated by onnx.reference in float64.
A wrong number is confirmed if the peer is outside what any rule for ties could give, and the
finding's expected value is inside. Failing that, onnxruntime may contradict itself, by giving the
expected value with its optimizers off. A refusal is confirmed if the peer fails here too.
"""

import argparse
import subprocess
import sys
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

NUDGES = (-1, 0, 1)
"""Each value is moved down, not at all, and up before it is rounded, by more than float32 errs."""
FLOAT_TOLERANCE = 1e-4
"""Of a float output's largest magnitude."""


def run_onnxruntime(path, inputs, optimizes=True):
    from runtime import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)


def run_openvino(path, inputs):
    sys.modules.update({"openvino.tools.ovc": None, "openvino_telemetry": None})  # No telemetry.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    return openvino.Core().compile_model(path, "CPU", settings)(inputs).to_tuple()


def run_iree(path, inputs):
    from iree import compiler, runtime

    with TemporaryDirectory() as folder:
        text = str(Path(folder, "model.mlir"))
        importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
        subprocess.run([*importer, path, "-o", text], check=True, capture_output=True)
        flags = ["--iree-llvmcpu-target-cpu=host"]
        binary = compiler.compile_file(text, target_backends=["llvm-cpu"], extra_args=flags)
    graph = onnx.load(path).graph
    function = runtime.load_vm_flatbuffer(binary, driver="local-sync")[graph.name]
    results = function(*(inputs[port.name] for port in graph.input))
    arrays = [np.array(x.to_host()) for x in (results if len(graph.output) > 1 else [results])]
    # IREE's integers have no sign.
    types = (helper.tensor_dtype_to_np_dtype(p.type.tensor_type.elem_type) for p in graph.output)
    return [array.view(dtype) for array, dtype in zip(arrays, types, strict=True)]


def run_litert(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path)
    interpreter.allocate_tensors()
    for port, values in zip(interpreter.get_input_details(), inputs.values(), strict=True):
        interpreter.set_tensor(port["index"], values)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


PEERS = {
    "onnxruntime": run_onnxruntime,
    "iree": run_iree,
    "litert": run_litert,
    "openvino": run_openvino,
}


def quantize(real, scale, zero_point, nudge):
    from ml_dtypes import iinfo

    limits = iinfo(zero_point.dtype)
    steps = real / scale
    codes = np.rint(steps + nudge * (1e-3 + np.abs(steps) * 2**-21)) + zero_point.astype(np.float64)
    return np.clip(codes, limits.min, limits.max).astype(np.int64).astype(zero_point.dtype)


def dequantize(codes, scale, zero_point):
    return (codes.astype(np.float64) - np.asarray(zero_point).astype(np.float64)) * scale


def spread(parameter, x, axis, block_size):
    if block_size:
        return np.repeat(parameter, block_size, axis).take(range(x.shape[axis]), axis)
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if x.ndim else parameter


def widened(array):
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def in_standard_ops(node):
    """onnxruntime defines its QLinear ops as the plain op between dequantizes and a quantize."""
    if node.domain != "com.microsoft" or not node.op_type.startswith("QLinear"):
        return [copy(node)]
    kind, names, result = node.op_type.removeprefix("QLinear"), [*node.input], node.output[0]
    grid, names = (names[:2], names[2:]) if kind == "Concat" else (names[-2:], names[:-2])
    reads = [
        helper.make_node("DequantizeLinear", names[i : i + 3], [f"{result}/{i}"])
        for i in range(0, len(names), 3)
    ]
    plain = helper.make_node(kind, [read.output[0] for read in reads], [f"{result}/real"])
    plain.attribute.extend(a for a in node.attribute if a.name != "opset")
    return [*reads, plain, helper.make_node("QuantizeLinear", [*plain.output, *grid], [result])]


def in_float64(path, inputs, nudge):
    class QuantizeLinear(OpRun):
        def _run(self, x, scale, zero_point=None, axis=1, block_size=0, output_dtype=0, **_):
            if zero_point is None:
                dtype = helper.tensor_dtype_to_np_dtype(output_dtype or onnx.TensorProto.UINT8)
                zero_point = np.zeros(scale.shape, dtype)
            grid = (spread(p, x, axis, block_size) for p in (scale, zero_point))
            return (quantize(x, *grid, nudge),)

    class DequantizeLinear(OpRun):
        def _run(self, x, scale, zero_point=None, axis=1, block_size=0, **_):
            zero_point = np.zeros(scale.shape) if zero_point is None else zero_point
            return (dequantize(x, *(spread(p, x, axis, block_size) for p in (scale, zero_point))),)

    model = onnx.load(path)
    nodes = [part for node in model.graph.node for part in in_standard_ops(node)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name)
        )
    evaluator = ReferenceEvaluator(model, new_ops=[QuantizeLinear, DequantizeLinear])
    return evaluator.run(None, {name: widened(values) for name, values in inputs.items()})


def excess(got, references):
    """How far the peer is outside the references: in codes, or in a float output's own units."""
    references = np.array(references, np.float64)
    slack = FLOAT_TOLERANCE * np.abs(references).max() * (got.dtype.kind == "f")
    got = got.astype(np.float64)
    outside = np.maximum(references.min(axis=0) - got, got - references.max(axis=0))
    return np.where(outside <= slack, 0, outside)


def judge(peer, folder):
    """Whether the finding is confirmed, and what was seen."""
    (path,) = map(str, folder.glob("model.*"))
    inputs = dict(np.load(folder / "inputs.npz"))
    is_wrong_number = (folder / "got.npz").exists() and not folder.name.startswith("malformed")
    try:
        results = PEERS[peer](path, inputs)
    except Exception as error:
        if path.endswith(".onnx"):
            onnx.checker.check_model(path, full_check=True)
        return not is_wrong_number, f"the peer fails: {' '.join(str(error).split())[:100]}"
    if not path.endswith(".onnx"):
        return False, "there is no reference for a .tflite file's numbers here"
    references = zip(*(in_float64(path, inputs, nudge) for nudge in NUDGES), strict=True)
    claims = np.load(folder / "expected.npz").values()
    for got, claimed, wanted in zip(results, claims, references, strict=True):
        if got.shape != wanted[1].shape:
            return True, f"the shape is {got.shape}, not {wanted[1].shape}"
        if (outside := excess(got, wanted) * (excess(claimed, wanted) == 0)).any():
            worst = outside.argmax()
            return True, (
                f"{got.flat[worst]:.9g} for {wanted[1].flat[worst]:.9g}; "
                f"{np.count_nonzero(outside)} of {got.size} are wrong"
            )
    if peer == "onnxruntime":
        plain = run_onnxruntime(path, inputs, optimizes=False)
        for got, claimed, wanted in zip(results, claims, plain, strict=True):
            if np.array_equal(claimed, wanted) and excess(got, [wanted]).max() > 1:
                return True, "only by onnxruntime with its optimizers off"
    return False, "the reference does not side with the finding"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("findings", nargs="+", type=Path, help="the findings' folders")
    arguments, doubted = parser.parse_args(), 0
    for folder in filter(Path.is_dir, arguments.findings):
        try:
            is_confirmed, seen = judge(arguments.peer, folder)
        except (NotImplementedError, onnx.checker.ValidationError) as error:
            is_confirmed, seen = False, str(error).splitlines()[0]
        doubted += not is_confirmed
        print(
            "confirmed" if is_confirmed else "NOT CONFIRMED", f"{folder.name}: {seen}", flush=True
        )
    return bool(doubted)


if __name__ == "__main__":
    sys.exit(main())
