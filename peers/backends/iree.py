"""IREE, with `llvm-cpu` for the host."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..backend import Arrays, Backend, Run


def prepare(path: Path) -> Run:
    compiler, runtime = import_module("iree.compiler"), import_module("iree.runtime")
    importer = import_module("iree.compiler.extras.onnx_importer")
    model = onnx.load_from_string(path.read_bytes())
    if any(not entry.domain and entry.version < 17 for entry in model.opset_import):
        # IREE knows few ops in older opsets, and its own importer is told to do the same.
        model = import_module("onnx.version_converter").convert_version(model, 17)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    weights = {tensor.name for tensor in model.graph.initializer}
    arguments = [port for port in model.graph.input if port.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(arguments)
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
        if not lines:
            raise ChildProcessError("iree-compile: it crashed") from None
        raise RuntimeError(f"iree-compile: {lines[0].partition('error:')[2]}") from None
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


_PACKAGES = {"iree.compiler": "iree-base-compiler", "iree.runtime": "iree-base-runtime"}
BACKEND = Backend(prepare, _PACKAGES, starts_slowly=True)
