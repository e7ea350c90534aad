"""A Python script that holds a specimen and runs it on the peer, without qopt."""

import base64
import shlex
import textwrap
from contextlib import suppress
from pprint import pformat
from typing import Any, cast

import numpy as np
import onnx

from ...dialects.outside import OUTSIDE_PEERS, PLUGIN_PREFIX, file_of
from ...numerics.arrays import Array
from ...peers.process import Peer
from .specimens import Specimen

STILL_THERE = "the fault is there"

_LITERT = """\
from ai_edge_litert.interpreter import Interpreter, OpResolverType

interpreter = Interpreter(path, num_threads=1, experimental_op_resolver_type=OpResolverType.{})
interpreter.allocate_tensors()
for index, array in inputs.items():
    interpreter.set_tensor(int(index), array)
interpreter.invoke()
return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
"""
_RUNS = {
    "onnxruntime": """\
import onnxruntime

return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)
""",
    "iree": """\
import iree.compiler
import iree.runtime

importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
subprocess.run([*importer, path, "-o", f"{path}.mlir"], check=True)
flags = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]
binary = iree.compiler.compile_file(f"{path}.mlir", extra_args=flags)
results = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync").main(*inputs.values())
arrays = [np.array(x.to_host()) for x in (results if len(expected) > 1 else [results])]
# IREE's integers have no sign.
return [
    x.view(y.dtype) if x.dtype.kind == "i" and x.itemsize == y.itemsize else x
    for x, y in zip(arrays, expected.values())
]
""",
    "openvino": """\
sys.modules.update({"openvino.tools.ovc": None, "openvino_telemetry": None})  # No telemetry.
import openvino

settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
compiled = openvino.Core().compile_model(path, "CPU", settings | {"INFERENCE_NUM_THREADS": "1"})
feeds = [inputs[min(port.get_names() & inputs.keys())] for port in compiled.inputs]
return compiled(feeds).to_tuple()
""",
    "litert": _LITERT.format("AUTO"),
    "litert-reference": _LITERT.format("BUILTIN_REF"),
    "tflite-micro": """\
from tflite_micro.python.tflite_micro.runtime import Interpreter

interpreter = Interpreter.from_file(path, arena_size=2**24)
for position, array in enumerate(inputs.values()):
    interpreter.set_input(array, position)
interpreter.invoke()
return [interpreter.get_output(position) for position in range(len(expected))]
""",
}
_COMMAND = """\
np.savez(f"{{path}}.in.npz", **inputs)
subprocess.run([*{words!r}, path, f"{{path}}.in.npz", f"{{path}}.out.npz"], check=True)
with np.load(f"{{path}}.out.npz") as outputs:
    return [outputs[name] for name in expected]
"""
_PLUGIN = """\
import importlib, pathlib, runpy

outputs = {namespace}[{function!r}](pathlib.Path(path))(inputs)
return [np.asarray(outputs[name]) for name in expected]
"""
_SCRIPT = """\
# Exits with 1 while the fault is there.
{imports}

model = {model}
inputs = {inputs}
expected = {expected}


def run(path):
{run}

with tempfile.TemporaryDirectory() as folder:
    with open(f"{{folder}}/{file}", "wb") as file:
        file.write(model)
    try:
        actual = dict(zip(expected, run(file.name)))
    except ImportError:
        raise
    except Exception as error:
        sys.exit(f"{{error}}\\n{still_there}: it gives no result")
for name, array in expected.items():
    print(f"{{name}}, expected:\\n{{array}}\\n{{name}}, actual:\\n{{actual[name]}}", flush=True)
    if (actual[name].shape, actual[name].dtype) != (array.shape, array.dtype):
        sys.exit(f"{still_there}: {{name}} has another shape or type")
"""
_COMPARISON = """\
got, wanted = (float(arrays[{name!r}].flat[{index}]) for arrays in (actual, expected))
if not abs(got - wanted) <= {tolerance:.3g}:  # Half of the error that was seen, at most.
    sys.exit(f"{still_there}: element {index} is {{got}}, not {{wanted}}")
"""


def script(peer: Peer, specimen: Specimen) -> str:
    model = specimen.model
    expected = model.as_given(model.outputs, specimen.expected)
    run, source = _run(peer), _model_source(specimen)
    if peer.name == "onnxruntime" or peer.name not in _RUNS:  # A user's peer may load it too.
        run = f'os.environ["ORT_DISABLE_TELEMETRY"] = "1"\n{run}'
    libraries = [name for name in ("base64", "os", "subprocess") if f"{name}." in run + source]
    imports = [f"import {name}" for name in (*libraries, "sys", "tempfile")]
    imports += ["", "import numpy as np", *["import onnx"] * source.startswith("onnx")]
    text = _SCRIPT.format(
        imports="\n".join(imports),
        model=source,
        inputs=_arrays(model.feeds(specimen.inputs)),
        expected=_arrays(expected),
        run=textwrap.indent(run, "    "),
        file=model.file,
        still_there=STILL_THERE,
    )
    if specimen.worst is None:
        return text
    name, index = specimen.worst
    got, wanted = (float(x[name].flat[index]) for x in (specimen.got, specimen.expected))
    marks = {key: np.zeros(array.shape) for key, array in specimen.expected.items()}
    marks[name].flat[index] = 1
    key = model.key(name, model.outputs[name])
    return text + _COMPARISON.format(
        name=key,
        index=int(model.as_given(model.outputs, marks)[key].argmax()),
        tolerance=abs(got - wanted) / 2 if np.isfinite(got) else abs(wanted) / 2,
        still_there=STILL_THERE,
    )


def _run(peer: Peer) -> str:
    if peer.flags[0] == "--against-command":
        return _COMMAND.format(words=shlex.split(peer.name))
    if peer.name in _RUNS:
        return _RUNS[peer.name]
    prepare = OUTSIDE_PEERS[peer.name]
    namespace = f"vars(importlib.import_module({prepare.__module__!r}))"
    if prepare.__module__ == "__main__" or prepare.__module__.startswith(PLUGIN_PREFIX):
        namespace = f"runpy.run_path({file_of(prepare)!r})"
    return _PLUGIN.format(namespace=namespace, function=prepare.__name__)


def _arrays(arrays: dict[str, Array]) -> str:
    lines = ["{"]
    for name, array in arrays.items():
        # The shortest digits that give each float32 back.
        values = array.astype(str).astype(float) if array.dtype.kind == "f" else array
        text = pformat(values.ravel().tolist(), width=90, compact=True).replace("\n", "\n       ")
        text = text.replace("inf", "np.inf").replace("nan", "np.nan")
        lines.append(
            f"    {name!r}: np.array({text}, {array.dtype.name!r}).reshape({array.shape}),"
        )
    return "\n".join([*lines, "}"])


def _model_source(specimen: Specimen) -> str:
    """ONNX's text syntax, where it keeps every bit."""
    data = specimen.model.data
    if specimen.model.places is None:
        model = onnx.load_from_string(data)
        text = cast(Any, onnx).printer.to_text(model)
        with suppress(onnx.parser.ParseError):
            if _content(onnx.parser.parse_model(text)) == _content(model):
                return f"onnx.parser.parse_model(r'''\n{text}\n''').SerializeToString()"
    lines = textwrap.wrap(base64.b64encode(data).decode(), 96)
    return "base64.b64decode('''\n{}\n''')".format("\n".join(lines))


def _content(model: onnx.ModelProto) -> object:
    tensors = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    attributes = [(a.f, *a.floats) for node in model.graph.node for a in node.attribute]
    return [(x.dtype, x.shape, x.tobytes()) for x in tensors], attributes
