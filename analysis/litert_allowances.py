"""What the kernels for .tflite files are allowed.

The error bound of an integer LSTM grows with every step, so its bits are recognized instead. They
come from qopt's own lowering, which the judge never trusts: each step is held to its real value.
"""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from ..dialects import tflite
from ..dialects.base import Op
from ..dialects.program import body_ops
from ..interpreter import Routine
from ..interpreter.registry import Kernel, prepare
from ..numerics import gates
from ..numerics.arrays import Array
from ..numerics.targets import TARGETS
from ..passes.lowering.targets.lstm import lstm_patterns
from ..passes.rewriting import Builder
from .judging.allowances import Allowances
from .judging.litert import dynamic_steps, litert_slack
from .layers.split import Slice, Values


class _Strays(Exception):
    """A step is further from its real value than rounding explains, as when a part saturates."""


def _as_runtime(runtime: str, op: Op) -> Kernel:
    """The op's kernel, or for an LSTM's step the runtime's, held to the real one."""
    real = prepare(op)
    if not isinstance(op, tflite.LstmStep):
        return real
    block = Block(arg_types=op.operand_types)
    arguments = iter(block.args)
    copy = op.of(
        [value and next(arguments) for value in op.inputs], op.result.type, **op.settings()
    )
    block.add_op(copy)
    result = lstm_patterns(TARGETS[runtime])[type(op)](copy, Builder(copy))
    assert isinstance(result, SSAValue)
    routine = Routine(body_ops(block)[:-1], [result])
    is_table = isinstance(op, tflite.LstmActivationOp)
    most_steps = math.ceil(gates.LARGEST_ERROR[runtime]) if is_table else 1

    def run(*operands: Any) -> Array:
        given = (operand for operand in operands if operand is not None)
        (codes,) = routine(dict(zip(block.args, given, strict=True)))
        if (np.abs(codes.astype(np.int64) - real(*operands)) > most_steps).any():
            raise _Strays
        return codes

    return run


def _is_known_lstm(piece: Slice, written: Values, got: Array) -> bool:
    """Whether `got` is what LiteRT or tflite-micro gives for an unrolled slice, by rounding."""
    if not any(isinstance(op, tflite.LstmStep) for op in piece.ops):
        return False
    for runtime in gates.LARGEST_ERROR:
        with suppress(_Strays):
            if np.array_equal(got, piece.run(written, engine=partial(_as_runtime, runtime))[0]):
                return True
    return False


FIXED_POINT = Allowances(partial(litert_slack, xnnpack=False), recognizes=_is_known_lstm)
"""LiteRT's reference kernels, and tflite-micro."""
XNNPACK = Allowances(partial(litert_slack, xnnpack=True), dynamic_steps, _is_known_lstm)
"""Those, and the delegate that LiteRT uses by default."""
