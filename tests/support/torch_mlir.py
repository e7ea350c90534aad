"""Having torch-mlir import and lower a model."""

import subprocess

import numpy as np
import onnx
from onnx import helper, numpy_helper

TO_TORCH = "--torch-onnx-to-torch-backend-pipeline"
TO_LINALG = "--torch-backend-to-linalg-on-tensors-backend-pipeline"
TO_TOSA = "--torch-backend-to-tosa-backend-pipeline"


def imported(model, path):
    """Saves the model, as torch-mlir can take it: opset 17, a batch of 1, every zero point."""
    graph = model.graph
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1
    del graph.value_info[:]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and len(node.input) == 2:
            codes, scale = (constants[name] for name in node.input)
            node.input.append(f"{node.output[0]}.zero")
            zero = np.zeros(scale.shape, codes.dtype)
            graph.initializer.append(numpy_helper.from_array(zero, node.input[2]))
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", 17))
    onnx.save(model, path)
    subprocess.run(["torch-mlir-import-onnx", path, "-o", path.with_suffix(".mlir")], check=True)
    return path.with_suffix(".mlir")


def lowered(path, *flags):
    """The final IR, and what was printed on the way."""
    command = ["torch-mlir-opt", path, "--mlir-disable-threading", TO_TORCH, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr


def with_one_floor(linalg, index):
    """One quantize rounds down."""
    parts = linalg.split("math.roundeven")
    return "math.floor".join("math.roundeven".join(x) for x in (parts[:index], parts[index:]))
