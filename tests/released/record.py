"""Store what a release writes and offers, for tests/test_released.py to hold later code to.

    git archive COMMIT --prefix=qopt/ | tar x -C OLD
    PYTHONPATH=OLD python tests/released/record.py tests/released/COMMIT

Never record into an existing folder: its files are what users have kept.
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
TARGETS = "onnxruntime onnxruntime-avx2 fbgemm fbgemm-avx2 qnnpack xnnpack tflite tosa npu.toml"
LOWERING = [
    "fold-constants",
    "convert-onnx-to-torch",
    "fuse-quantized-ops",
    "broadcast-group-scales",
    "convert-torch-to-qint{target=integer}",
    "clean-up,list-float-ops",
]
QUANTIZING = [
    "fold-batch-norm,annotate-quantization",
    "calibrate{data=samples observer=minmax}",
    "insert-qdq{target=integer}",
]
# It has no `version`, and its `add` decides further choices.
TARGET_FILE = """\
base = "tosa"
name = "npu"
quantize = "divide"
conv = "fixed"
matmul = "conv"
mul = "fixed"
add = "xnnpack"
pool = "tosa"
requantize = "fixed"
rounding = "half_away"
multiplier_bits = 8
accumulator_bits = 24
pair_saturation = "none"
max_multiplier = 256
overflow = "saturates"
activations = "any"
"""
FLOAT_MODEL = """\
func.func @main(%x: tensor<?x3x16x16xf32> {qopt.name = "x"}) -> tensor<?x2x4x4xf32> {
  %w = onnx.Constant dense<[[[[0.5]], [[-1.0]], [[0.3]]], [[[0.1]], [[0.2]], [[-0.7]]]]> : tensor<2x3x1x1xf32>
  %gain = onnx.Constant dense<[4.0, 1.0]> : tensor<2xf32>
  %shift = onnx.Constant dense<[1.0, 0.5]> : tensor<2xf32>
  %sums = onnx.Conv(%x, %w) {strides = [4, 4]} : tensor<?x2x4x4xf32> loc("conv")
  %y = onnx.BatchNormalization(%sums, %gain, %shift, %shift, %gain) : tensor<?x2x4x4xf32>
  return %y : tensor<?x2x4x4xf32>
}
"""  # noqa: E501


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
    for command in ("qopt", "qopt run", "qopt check", "qopt lint", "qopt quantize", "qopt-opt"):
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
    for source, steps in (("cnn", LOWERING), ("float", QUANTIZING)):
        before = f"{source}.mlir"
        for number, step in enumerate(steps, 1):
            yield f"qopt-opt {before} -p '{step}' -o {source}-{number}.mlir"
            before = f"{source}-{number}.mlir"
            yield f"qopt run {before} --input x=x.npy -o {source}-{number}.npz"
    for target in TARGETS.split():
        name = Path(target).stem
        option = f'target="{target}"'
        yield f"qopt-opt cnn.mlir -p 'lower-to-integer{{{option}}}' -o {name}.mlir"
        yield f"qopt run {name}.mlir --input x.npy --output {name}.npz"
        yield f"qopt run cnn.mlir --input x.npy --target {target} --expect {name}.npz"
    yield "qopt run cnn.mlir --input 1x3x16x16xf32=0.5 --expect cnn-6.npz"
    for number, flags in enumerate(["--print-debuginfo", "--print-no-properties"]):
        yield f"qopt-opt cnn-3.mlir --print-op-generic {flags} -o generic-{number}.mlir"
        yield f"qopt run generic-{number}.mlir --input x.npy --expect cnn-3.npz"
    for dialect in ("onnx", "torch", "qint"):
        yield f"qopt-opt syntax-{dialect}.mlir --split-input-file --allow-unregistered-dialect"
    yield "qopt-opt cnn-6.mlir -f mlir -t linalg --dim x:0=1 --no-implicit-module"
    yield "qopt-opt conv.mlir -p lower-to-integer --check-each --time-passes --print-between-passes"
    yield "qopt-opt npu.toml -f mlir --parsing-diagnostics"
    yield "qopt-opt conv.mlir --verify-diagnostics"
    yield "qopt-opt conv.mlir -t onnx -o conv.onnx"
    yield "qopt run conv.onnx --input 1x2x7x7xui8=137 --target npu.toml --dump dump"
    yield "qopt check cnn.mlir --data samples --quiet --json exact.json"
    yield "qopt check cnn.mlir --input x.npy --target fbgemm-avx2 --json target.json"
    yield "qopt check float.mlir --input x.npy --json float.json"
    yield "qopt check bias.mlir --input bias.npy --against fused.mlir --json file.json"
    yield "qopt check bias.mlir --input bias.npy --against fused.mlir --reduce small"
    yield "qopt check small/model.onnx --input small/inputs.npz --against small/faulty.mlir"
    yield "qopt run small/model.onnx --input small/inputs.npz --expect small/expected.npz"
    peer = "--against-command 'python peer.py' --time-limit 100"
    yield f"qopt check conv.onnx --input 1x2x7x7xui8=137 {peer} --json command.json --html -"
    yield "qopt lint bias.mlir --target onnxruntime-avx2 --json lint.json"
    for observer in ("minmax", "percentile", "histogram"):
        flags = f"--observer {observer} --target fbgemm --quiet"
        yield f"qopt quantize float.mlir --calibration samples {flags} -o {observer}.onnx"
    yield "qopt run missing.onnx"


def record():
    copies = {
        "cnn.mlir": "examples/residual-cnn.mlir",
        "conv.mlir": "examples/per-channel.mlir",
        "bias.mlir": "examples/bias-scale.mlir",
        "fused.mlir": "tests/analysis/recorded/bias-scale-fused.mlir",
        "peer.py": "examples/run_unfused.py",
    }
    for dialect in ("onnx", "torch", "qint"):
        syntax = RELEASE / f"tests/filecheck/dialects/{dialect}/syntax.mlir"
        command = f"qopt-opt {syntax} --split-input-file -o syntax-{dialect}.mlir"
        assert invoke(command)[0] == 0
    for name, source in copies.items():
        shutil.copy(RELEASE / source, name)
    Path("npu.toml").write_text(TARGET_FILE)
    Path("float.mlir").write_text(FLOAT_MODEL)
    rng = np.random.default_rng(0)
    np.save("x.npy", rng.normal(size=(1, 3, 16, 16)).astype(np.float32))
    np.save("bias.npy", np.zeros((1, 24, 8, 8), np.float32))
    Path("samples").mkdir()
    np.save("samples/x.npy", rng.normal(size=(2, 3, 16, 16)).astype(np.float32))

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
