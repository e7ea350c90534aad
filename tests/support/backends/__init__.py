"""Run one quantized op, described by a `Case`, on a real back end."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import litert, ort, pytorch, tosa
from .cases import Maker


class BackEnd(NamedTuple):
    run_all: Callable
    dtype: type
    package: str | None = None
    commands: tuple[str, ...] = ()

    def maker(self, seed):
        return Maker(seed, self.dtype, float_bias=self.package == "torch")


def _each(run, *options):
    return lambda cases: [run(case, *options) for case in cases]


BACK_ENDS = {
    "onnxruntime": BackEnd(_each(ort.run, True), np.uint8, "onnxruntime"),
    "onnxruntime-default": BackEnd(_each(ort.run, False), np.uint8, "onnxruntime"),
    "fbgemm": BackEnd(_each(pytorch.run, "fbgemm"), np.uint8, "torch"),
    "qnnpack": BackEnd(_each(pytorch.run, "qnnpack"), np.uint8, "torch"),
    "xnnpack": BackEnd(_each(litert.run, "AUTO"), np.int8, "ai_edge_litert"),
    "tflite": BackEnd(_each(litert.run, "BUILTIN_REF"), np.int8, "ai_edge_litert"),
    "tosa": BackEnd(tosa.run_all, np.int8, commands=tosa.COMMANDS),
    "tosa-double": BackEnd(
        partial(tosa.run_all, rounding="DOUBLE_ROUND"), np.int8, "ai_edge_litert", tosa.COMMANDS
    ),
}


def run_apart(name, cases, launcher=(), **environment):
    """`run_all` in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cases.pickle")
        file.write_bytes(pickle.dumps(cases))
        command = [*launcher, sys.executable, "-m", "support.backends", name, file]
        tests = Path(__file__).parents[2]
        subprocess.run(command, cwd=tests, env=os.environ | environment, check=True)
        return pickle.loads(file.read_bytes())
