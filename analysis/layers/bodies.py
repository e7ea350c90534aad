"""Control flow as the checker sees it: the op as a whole, and the runs of each body."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xdsl.ir import Block

from ...dialects.base import Op
from ...dialects.onnx.control import ControlFlow, IfOp, LoopOp
from ...errors import Error
from ...interpreter import ArrayControl
from ...interpreter.registry import Kernel, prepare
from ...numerics.arrays import Array
from ...numerics.distance import is_same

_FIRST_RUNS = 32


class ControlKernels:
    """Kernels that remember their last run, since each result of a control-flow op is a layer."""

    def __init__(self) -> None:
        self.sources: dict[Op, Op] = {}
        """For an op whose bodies are judged on their own, the source's op, which runs instead."""
        self._last: dict[Op, tuple[Sequence[Array], Any]] = {}

    def __call__(self, op: Op) -> Kernel:
        if not op.regions:
            return prepare(op)
        op = self.sources.get(op, op)

        def run(*operands: Array) -> Any:
            last = self._last.get(op)  # Another thread may replace it.
            if last is None or not all(map(is_same, operands, last[0])):
                last = operands, prepare(op)(*operands)
                self._last = {op: last}
            return last[1]

        return run


class _Recorder(ArrayControl):
    def __init__(self) -> None:
        super().__init__()
        self.runs: list[tuple[Block, Sequence[Array]]] = []
        self.counts = Counter[Block]()
        self.skipped: tuple[Block, Sequence[Array]] | None = None

    def call(self, body: Block, arguments: Sequence[Array]) -> list[Array]:
        self.counts[body] += 1
        self.skipped = body, arguments
        if self.counts[body] <= _FIRST_RUNS or self.counts[body].bit_count() == 1:
            self.runs.append(self.skipped)
            self.skipped = None
        return super().call(body, arguments)


def body_runs(op: ControlFlow, operands: Sequence[Array]) -> list[tuple[Block, Sequence[Array]]]:
    """Arguments to judge each body on: of its first runs, ever fewer later ones, and its last.

    A body that these operands do not reach is tried all the same, and may then fail.
    """
    recorder = _Recorder()
    if isinstance(op, IfOp):
        return [(body, operands[1:]) for body in op.bodies]
    recorder.run(op, operands)
    if isinstance(op, LoopOp) and not recorder.runs:
        with suppress(Error):
            recorder.run(op, [np.array(1), np.array(True), *operands[2:]])
    return recorder.runs + ([recorder.skipped] if recorder.skipped else [])
