"""The process that runs a built-in peer. It is a script, and imports nothing of qopt's.

For each folder named on stdin it runs the model there, and answers with an empty line or a message.
"""

import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

FILES = ("model.onnx", "inputs.npz", "outputs.npz")
Arrays = Mapping[str, Any]
Runner = Callable[[Arrays], Arrays]


def save_arrays(path: Path, arrays: Arrays) -> None:
    """`np.savez` would take an array called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, array, allow_pickle=False)


def frame_int8(model: Any) -> dict[str, tuple[Any, Any]]:
    """Put a quantize before int8 inputs and a dequantize after int8 outputs, as inside a model.

    On x86, onnxruntime fuses an int8 layer only once it has turned such pairs into uint8.
    Gives the scale and the zero point of each port that is now a float.
    """
    from onnx import TensorProto, helper, numpy_helper

    graph, grids = model.graph, dict[str, tuple[Any, Any]]()
    scalars = {t.name: numpy_helper.to_array(t) for t in graph.initializer if t.dims in ([], [1])}
    sides = [(port, "DequantizeLinear", "QuantizeLinear") for port in graph.input]
    sides += [(port, "QuantizeLinear", "DequantizeLinear") for port in graph.output]
    for port, inner, outer in sides:
        name, codes = port.name, f"{port.name}/codes"
        nodes = [node for node in graph.node if name in (*node.input, *node.output)]
        if port.type.tensor_type.elem_type != TensorProto.INT8 or len(nodes) != 1:
            continue
        (node,) = nodes
        if node.op_type != inner or len(node.input) != 3 or set(node.input[1:]) - set(scalars):
            continue
        scale, zero_point = (scalars[operand].reshape(()) for operand in node.input[1:])
        if scale.dtype != np.float32 or not 1e-30 < scale < 1e30:  # Codes must survive the trip.
            continue
        grids[name], port.type.tensor_type.elem_type = (scale, zero_point), TensorProto.FLOAT
        if outer == "QuantizeLinear":
            node.input[0] = codes
            graph.node.insert(0, helper.make_node(outer, [name, *node.input[1:]], [codes]))
        else:
            node.output[0] = codes
            graph.node.append(helper.make_node(outer, [codes, *node.input[1:]], [name]))
    return grids


def _onnxruntime(data: bytes) -> Runner:
    import onnx

    runtime, model = import_module("onnxruntime"), onnx.load_from_string(data)
    grids, options = frame_int8(model), runtime.SessionOptions()
    # Sessions are kept for the next sample, and each would keep its threads and buffers.
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [port.name for port in model.graph.output]

    def run(inputs: Arrays) -> Arrays:
        feeds = dict(inputs)
        for name in grids.keys() & feeds.keys():
            scale, zero_point = grids[name]
            feeds[name] = np.asarray((feeds[name].astype(np.float32) - zero_point) * scale)
        outputs = dict(zip(names, session.run(names, feeds), strict=True))
        for name in grids.keys() & outputs.keys():
            scale, zero_point = grids[name]
            outputs[name] = (np.rint(outputs[name] / scale) + zero_point).astype(np.int8)
        return outputs

    return run


def _iree(data: bytes) -> Runner:
    import onnx

    compiler, runtime = import_module("iree.compiler"), import_module("iree.runtime")
    importer = import_module("iree.compiler.extras.onnx_importer")
    model = onnx.load_from_string(data)
    if model.opset_import[0].version < 17:  # IREE knows few ops in older opsets.
        model = import_module("onnx.version_converter").convert_version(model, 17)
    model.graph.name = "main"
    info = importer.ModelInfo(model)
    module = info.create_module(context=import_module("iree.compiler.ir").Context()).operation
    importer.NodeImporter.define_function(info.main_graph, module).import_all()
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
        "--iree-input-demote-f64-to-f32=false",
    ]
    try:
        binary = compiler.compile_str(module.get_asm(), extra_args=flags)
    except compiler.CompilerToolError as error:
        lines = [line for line in str(error).splitlines() if "error:" in line]
        reason = lines[0].partition("error:")[2] if lines else "it crashed"
        raise RuntimeError(f"iree-compile: {reason}") from None
    loaded = runtime.load_vm_flatbuffer(binary, driver="local-sync")

    def run(inputs: Arrays) -> Arrays:
        results = loaded.main(*(inputs[port.name] for port in model.graph.input))
        outputs: dict[str, Any] = {}
        ports = model.graph.output
        for port, result in zip(ports, results if len(ports) > 1 else [results], strict=True):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            array = np.array(result.to_host())
            # IREE's integers have no sign.
            signless = array.dtype.kind in "iu" and array.itemsize == dtype.itemsize
            outputs[port.name] = array.view(dtype) if signless else array
        return outputs

    return run


def _serve(name: str) -> None:
    # Whatever the peer prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="replace")
    os.dup2(2, 1)
    prepare = lru_cache(2048)({"onnxruntime": _onnxruntime, "iree": _iree}[name])
    for line in sys.stdin.buffer:
        model, inputs, outputs = (Path(os.fsdecode(line[:-1]), file) for file in FILES)
        try:
            with np.load(inputs) as arrays:
                save_arrays(outputs, prepare(model.read_bytes())(dict(arrays)))
            print(file=answers)
        except Exception as error:
            print(" ".join(str(error).split()) or type(error).__name__, file=answers)


if __name__ == "__main__":
    _serve(sys.argv[1])
