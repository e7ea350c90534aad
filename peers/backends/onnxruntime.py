"""onnxruntime, on the CPU."""

import ctypes
import os
import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..backend import Arrays, Backend, Request, Run, captured_stderr

# Bytes of a file that may draw random numbers. A false match only costs time.
_RANDOM = (b"RandomNormal", b"RandomUniform", b"Bernoulli", b"Multinomial", b"\x22\x07Dropout")

# The log names only the transformer that holds these rules.
_RULES = {
    "Level1_RuleBasedTransformer": (
        "EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination "
        "CastElimination CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion "
        "FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion "
        "ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion"
    ),
    "Level2_RuleBasedTransformer": "ClipQuantRewrite ReluQuantRewrite",
}


def _session(model: Path | bytes, disabled: Sequence[str], log_level: int = 3) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    # Sessions are kept for the next sample, and each would keep its threads and buffers.
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.log_severity_level = log_level
    runtime.set_seed(0)
    return runtime.InferenceSession(
        os.fspath(model),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=disabled,
        enable_fallback=False,
    )


def prepare(model: Path | bytes, disabled: Sequence[str] = ()) -> Run:
    session = _session(model, disabled)
    types = {port.name: _element_code(port.type) for port in session.get_inputs()}
    names = list(dict.fromkeys(port.name for port in session.get_outputs()))

    def run(inputs: Arrays) -> Arrays:
        feeds = {name: _to_runtime(array, types[name]) for name, array in inputs.items()}
        results = map(_from_runtime, session.run_with_ort_values(names, feeds))
        return dict(zip(names, results, strict=True))

    return run


def _element_code(type: str) -> int:
    """Of a type such as `tensor(float)`."""
    return TensorProto.DataType.Value(type.removeprefix("tensor(").removesuffix(")").upper())


def _to_runtime(array: Any, code: int) -> Any:
    """Through ONNX's packed bytes, since onnxruntime takes no bfloat16 or int4 from NumPy."""
    data = numpy_helper.from_array(array.astype(helper.tensor_dtype_to_np_dtype(code))).raw_data
    value = import_module("onnxruntime").OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _from_runtime(value: Any) -> Any:
    """A type that .npz files lack is widened."""
    code, size = value.element_type(), value.tensor_size_in_bytes()
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.type.__module__ == "numpy":
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    array = numpy_helper.to_array(TensorProto(dims=value.shape(), data_type=code, raw_data=data))
    return array.astype({"ui": np.uint8, "in": np.int8}.get(dtype.name[:2], np.float32))


def frame_int8(model: Any) -> dict[str, tuple[Any, Any]]:
    """Put a quantize before int8 inputs and a dequantize after int8 outputs, as inside a model.

    On x86, onnxruntime fuses an int8 layer only once it has turned such pairs into uint8.
    Gives the scale and the zero point of each port that is now a float.
    """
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


def _as_reals(inputs: Arrays, grids: Arrays) -> Arrays:
    return inputs | {
        name: np.asarray((inputs[name].astype(np.float32) - zero_point) * scale)
        for name, (scale, zero_point) in grids.items()
        if name in inputs
    }


def _unsign(model: Any, watched: Sequence[str]) -> set[str]:
    """Hold watched int8 codes as uint8, 128 higher, where onnxruntime would if unwatched.

    On x86 it does so for a quantize with one reader, and fuses the layers around it only then.
    """
    graph, changed, wanted = model.graph, set[str](), set(watched)
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    readers = defaultdict[str, list[Any]](list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    outputs = {port.name: port for port in graph.output}
    for node in graph.node:
        codes = node.output[0]
        if node.op_type != "QuantizeLinear" or codes not in wanted or len(readers[codes]) != 1:
            continue
        (reader,) = readers[codes]
        if reader.op_type != "DequantizeLinear" or node.input[2:] != reader.input[2:]:
            continue
        zero_point = tensors.get(node.input[2]) if node.input[2:] else None
        uses = len(readers[reader.output[0]]) + (reader.output[0] in outputs)
        if not zero_point or zero_point.data_type != TensorProto.INT8 or uses != 1:
            continue
        unsigned = np.asarray(numpy_helper.to_array(zero_point).view(np.uint8) ^ 128)
        if unsigned.size == 1 and not any(a.name == "output_dtype" for a in node.attribute):
            node.input[2] = reader.input[2] = f"{codes}/unsigned_zero_point"
            graph.initializer.append(numpy_helper.from_array(unsigned, node.input[2]))
            changed.add(codes)
    for info in (*graph.output, *graph.value_info):
        if info.name in changed:
            info.type.tensor_type.elem_type = TensorProto.UINT8
    return changed


def _fusable(path: Path, request: Request) -> tuple[Path | bytes, Arrays, set[str]]:
    """The model to run, and what `frame_int8` and `_unsign` have changed in it."""
    model = onnx.load_from_string(path.read_bytes())
    grids = frame_int8(model) if request.is_cut_out else {}
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    unsigned = _unsign(model, request.watched if is_x86 else [])
    return model.SerializeToString() if grids or unsigned else path, grids, unsigned


def _prepare_fused(path: Path, request: Request) -> Run:
    model, grids, unsigned = _fusable(path, request)
    prepared = prepare(model, request.disabled)

    def run(inputs: Arrays) -> Arrays:
        outputs = prepared(_as_reals(inputs, grids))
        for name in grids.keys() & outputs.keys():
            scale, zero_point = grids[name]
            outputs[name] = (np.rint(outputs[name] / scale) + zero_point).astype(np.int8)
        for name in unsigned:
            outputs[name] = np.asarray(outputs[name] ^ 128).view(np.int8)
        return outputs

    return run


def _prepare_for(path: Path, request: Request) -> Run:
    data = path.read_bytes()
    if not any(name in data for name in _RANDOM):
        return _prepare_fused(path, request)

    def run_afresh(inputs: Arrays) -> Arrays:
        """A session draws other numbers each time, but a new one starts from the seed."""
        with TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(data)
            return _prepare_fused(copy, request)(inputs)

    return run_afresh


def _optimizers(path: Path, request: Request) -> dict[str, list[str]]:
    """Those that say in the log that they changed the model, and the last before a refusal."""
    with captured_stderr() as log:
        try:
            _session(_fusable(path, request)[0], (), log_level=0)
            last = []
        except Exception:
            last = re.findall(r"Applying graph transformer (\S+) on step", log())[-1:]
        names = re.findall(r"GraphTransformer (\S+) modified: 1", log()) + last
    return {name: _RULES.get(name, "").split() for name in names}


BACKEND = Backend(
    prepare,
    {"onnxruntime": "onnxruntime"},
    prepare_for=_prepare_for,
    optimizers=_optimizers,
    switch="onnxruntime.InferenceSession(model, disabled_optimizers={})",
    frame=lambda model, inputs: _as_reals(inputs, frame_int8(model)),
    takes_narrow_types=True,
    takes_external_data=True,
)
