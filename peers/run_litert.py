"""LiteRT and tflite-micro, as worker.py runs them. Like that script, it imports nothing of qopt's.

Arrays are named by their tensors' indices in the file.
"""

import os
import re
import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

Arrays = dict[str, Any]


def prepare(path: Path, request: dict[str, Any]) -> Callable[[Arrays], Arrays]:
    start = _micro if request["peer"] == "tflite-micro" else _litert
    with _refusal():
        return start(path.read_bytes(), request)


@contextmanager
def _refusal() -> Generator[None]:
    """tflite-micro prints its reason, and raises an error that gives none."""
    stderr = os.dup(2)
    with TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except (RuntimeError, ValueError) as error:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            printed = [line for line in lines if line.strip() and not line.startswith("INFO")]
            reason = printed[0] if printed else re.split(r"(?<=\.)(?=[A-Z])", str(error))[0]
            raise RuntimeError(f"it refuses the file: {reason}") from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _litert(data: bytes, request: dict[str, Any]) -> Callable[[Arrays], Arrays]:
    litert = import_module("ai_edge_litert.interpreter")
    resolver = "BUILTIN_REF" if request["peer"] == "litert-reference" else "AUTO"
    with warnings.catch_warnings(action="ignore"):
        interpreter = litert.Interpreter(
            model_content=data,
            num_threads=1,
            experimental_op_resolver_type=litert.OpResolverType[resolver],
            experimental_preserve_all_tensors=bool(request["watched"]),
        )
    interpreter.allocate_tensors()

    def run(inputs: Arrays) -> Arrays:
        for port in interpreter.get_input_details():
            if tuple(port["shape"]) != (shape := inputs[str(port["index"])].shape):
                interpreter.resize_tensor_input(port["index"], shape)
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for index, array in inputs.items():
            interpreter.set_tensor(int(index), array)
        interpreter.invoke()
        return {index: interpreter.get_tensor(int(index)) for index in request["wanted"]}

    return run


def _micro(data: bytes, request: dict[str, Any]) -> Callable[[Arrays], Arrays]:
    micro = import_module("tflite_micro.python.tflite_micro.runtime")
    graph = micro.convert_bytearray_to_object(data).subgraphs[0]
    # Room for every tensor at once, at 8 bytes an element, and for the kernels' own buffers.
    elements = sum(
        int(np.prod(t.shape, dtype=np.int64)) for t in graph.tensors if t.shape is not None
    )
    config = "kPreserveAllTensors" if request["watched"] else "kAllocationRecording"
    interpreter = micro.Interpreter.from_bytes(
        data,
        arena_size=min(8 * elements + 2**22, 2**31 - 1),
        intrepreter_config=micro.InterpreterConfig[config],
    )
    outputs = {str(index): position for position, index in enumerate(graph.outputs)}

    def tensor(index: str) -> Any:
        if index in outputs:
            return interpreter.get_output(outputs[index])
        return interpreter.GetTensor(int(index), 0)["tensor_data"]

    def run(inputs: Arrays) -> Arrays:
        interpreter.reset()
        for position, index in enumerate(graph.inputs):
            interpreter.set_input(inputs[str(index)], position)
        with _refusal():  # Most kernels look at their types only now.
            interpreter.invoke()
        return {index: np.array(tensor(index)) for index in request["wanted"]}

    return run
