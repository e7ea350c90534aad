"""OpenVINO, on the CPU."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from ..backend import Arrays, Backend, Run

_SETTINGS = {
    # By default it computes in 16-bit floats where the CPU has them, and quantizes activations.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "INFERENCE_NUM_THREADS": "1",
}


@cache
def _core() -> Any:
    """Its converter reports each import over the network. The runtime does without both modules."""
    cast(Any, sys.modules).update({"openvino.tools.ovc": None, "openvino_telemetry": None})
    return import_module("openvino").Core()


def prepare(path: Path) -> Run:
    ports = onnx.load_from_string(path.read_bytes()).graph.output
    names = [port.name for port in ports]
    compiled = _core().compile_model(str(path), "CPU", _SETTINGS)

    def run(inputs: Arrays) -> Arrays:
        # It drops unread inputs, and a tensor may have several names.
        feeds = {
            index: inputs[min(port.get_names() & inputs.keys())]
            for index, port in enumerate(compiled.inputs)
        }
        results = compiled.create_infer_request().infer(feeds).to_tuple()
        return dict(zip(names, map(np.array, results), strict=True))

    return run


BACKEND = Backend(prepare, {"openvino": "openvino"}, takes_external_data=True)
