"""Store what a release writes and offers, for tests/test_released.py to hold later code to.

    git archive COMMIT --prefix=qopt/ | tar x -C OLD
    PYTHONPATH=OLD:OLD/qopt/tests python tests/released/record.py tests/released/COMMIT

The commands are those of the latest release, and cover the formats that it added. Never
record into an existing folder: its files are what users have kept.
"""

import inspect
import io
import json
import re
import shlex
import shutil
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import fields
from pathlib import Path

import numpy as np

import qopt
from qopt.cli import main, opt
from qopt.dialects import DIALECTS
from qopt.dialects.base import declared_properties

PROGRAMS = {"qopt": main.main, "qopt-opt": opt.main}
RELEASE = Path(qopt.__file__).parent
COMMANDS = ["", "run", "check", "lint", "quantize", "prove", "compare", "conform"]
CONFORM = "qopt conform --against onnxruntime --only two-pairs"


def invoke(line):
    """A command's exit status, and what it printed."""
    program, *arguments = shlex.split(line)
    printed = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with redirect_stdout(printed), redirect_stderr(printed):
        try:
            status = PROGRAMS[program](arguments)
        except SystemExit as exit:
            status = exit.code
    return status, printed.buffer.getvalue().decode(errors="replace")


def surface():
    """Every public name, each with the words that belong to it."""
    found = {}
    for command in (*(f"qopt {name}".strip() for name in COMMANDS), "qopt-opt"):
        flags = re.findall(r"(?<![\w-])(?:--[a-z][\w-]*|-[a-z]\b)", invoke(f"{command} --help")[1])
        found[command] = sorted(set(flags))
    calls = {name: getattr(qopt, name) for name in qopt.__all__}
    calls = {name: call for name, call in calls.items() if inspect.isfunction(call)}
    calls |= {"Interpreter": qopt.Interpreter, "Interpreter.run": qopt.Interpreter.run}
    for name, call in calls.items():
        found[f"qopt.{name}"] = [
            x.name if x.kind == x.KEYWORD_ONLY else f"{position}: {x.name}"
            for position, x in enumerate(inspect.signature(call).parameters.values())
        ]
    found["qopt"] += qopt.__all__
    found["qopt.Target"] = [field.name for field in fields(qopt.Target)]
    for op in (op for dialect in DIALECTS for op in dialect.operations):
        operands = enumerate(op.get_irdl_definition().operands)
        found[op.name] = [*(f"{i}: {name}" for i, (name, _) in operands), *declared_properties(op)]
    return found


def commands():
    for model, targets in {
        "loop": ["integer"],
        "lstm": ["tflite-micro"],
        "detection": ["tflite"],
        "cnn": ["npu.toml", "tosa-double", "tflite-micro", "onnxruntime-arm", "xnnpack-arm"],
    }.items():
        yield f"qopt run {model}.mlir --input {model}-in.npz -o {model}.npz"
        for target in targets:
            name = f"{model}-{Path(target).stem}"
            option = f'target="{target}"'
            yield f"qopt-opt {model}.mlir -p 'lower-to-integer{{{option}}}' -o {name}.mlir"
            yield f"qopt run {name}.mlir --input {model}-in.npz -o {name}.npz"
    yield "qopt-opt loop.mlir --mlir-print-op-generic -o loop-generic.mlir"
    yield "qopt-opt lstm.mlir -p expose-state -o streaming.mlir"
    for dialect in ("onnx", "torch", "qint"):
        yield f"qopt-opt syntax-{dialect}.mlir --split-input-file --allow-unregistered-dialect"
    dump = "--dump dump --dump-header --dump-declared-widths"
    yield f"qopt run conv.mlir --input 1x2x7x7xui8=137 --target npu.toml {dump}"
    yield "qopt prove conv.mlir --target fbgemm-avx2 --json prove.json"
    yield "qopt quantize float.mlir --data float-in.npz --quiet -o quantized.mlir"
    yield "qopt compare float.mlir quantized.mlir --data float-in.npz --json compare.json"
    yield f"{CONFORM} --baseline conform.json"


def save_tflite_models():
    from formats.tflite.test_tflite_detection import detector

    from support.tflite import load, lstm

    data, x = lstm(shape=(1, 3, 5), units=4)
    qopt.save(load(data), "lstm.mlir")
    np.savez("lstm-in.npz", x)
    data, inputs = detector()
    qopt.save(load(data), "detection.mlir")
    np.savez("detection-in.npz", *inputs)


def record():
    copies = {
        "cnn.mlir": "examples/residual-cnn.mlir",
        "conv.mlir": "examples/per-channel.mlir",
        "npu.toml": "examples/npu.toml",
        "float.mlir": "tests/released/d40999e/float.mlir",
    }
    printed = {"loop.mlir": "passes/control-flow.mlir"}
    printed |= {f"syntax-{x}.mlir": f"dialects/{x}/syntax.mlir" for x in ("onnx", "torch", "qint")}
    for name, source in printed.items():
        source = RELEASE / "tests/filecheck" / source
        assert invoke(f"qopt-opt {source} --split-input-file -o {name}")[0] == 0
    for name, source in copies.items():
        shutil.copy(RELEASE / source, name)
    save_tflite_models()
    invoke(f"{CONFORM} --json conform.json")
    images = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)
    np.savez("cnn-in.npz", images[:1])
    np.savez("float-in.npz", images)
    np.savez("loop-in.npz", np.int64(3), np.True_, np.uint8([[3, 5]]))

    steps = []
    for line in commands():
        before = set(Path().rglob("*.*"))
        status, _ = invoke(line)
        written = sorted(map(str, set(Path().rglob("*.*")) - before))
        steps.append(json.dumps({"command": line, "status": status, "writes": written}))
    Path("commands.jsonl").write_text("\n".join(steps) + "\n")
    names = (f"{json.dumps(name)}: {json.dumps(words)}" for name, words in surface().items())
    Path("surface.json").write_text("{\n" + ",\n".join(names) + "\n}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        record()
