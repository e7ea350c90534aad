"""Running a function while looking at, or changing, the values inside it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import local
from typing import Any, TypeAlias, cast

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from ..dialects.base import Op
from ..dialects.locations import label
from ..dialects.onnx.constant import constant_value
from ..dialects.program import body_ops, input_ports, output_ports
from ..dialects.tensors import dtype_of
from ..interpreter import Routine
from ..interpreter.execution import per_thread
from ..interpreter.registry import Kernel, prepare
from ..numerics.arrays import Array
from ..text import printable

Sample: TypeAlias = Mapping[SSAValue, Array]
Hook: TypeAlias = Callable[[SSAValue, Array], Array]


class HookedRun:
    """Hands each argument and computed value to a hook, and goes on with what that returns.

    It also does so for the constants that are listed. Several threads may call it at once.
    """

    def __init__(self, function: FuncOp, constants: Sequence[SSAValue] = ()) -> None:
        self._constants = {x: v for x in constants if (v := constant_value(x)) is not None}
        outputs = [port.value for port in output_ports(function)]
        self._routine = per_thread(partial(Routine, body_ops(function), outputs, self._prepare))
        self._call = local()

    def _prepare(self, op: Op) -> Kernel:
        kernel, dtypes = prepare(op), [dtype_of(result) for result in op.results]

        def run(*operands: Array | None) -> tuple[Array, ...]:
            computed = kernel(*operands)
            arrays = cast(tuple[Any, ...], computed if isinstance(computed, tuple) else (computed,))
            return tuple(
                self._call.hook(result, np.asarray(array).astype(dtype, copy=False))
                for result, array, dtype in zip(op.results, arrays, dtypes, strict=False)
            )

        return run

    def __call__(self, sample: Sample, hook: Hook = lambda _, values: values) -> list[Array]:
        self._call.hook = hook
        with np.errstate(all="ignore"):
            given = {**sample, **self._constants}
            return self._routine()({value: hook(value, array) for value, array in given.items()})


def changing(changes: Mapping[SSAValue, Callable[[Array], Array]]) -> Hook:
    """Puts each of these values through its function."""
    return lambda value, array: changes[value](array) if value in changes else array


def tensor_name(function: FuncOp, value: SSAValue) -> str:
    if isinstance(value.owner, Operation):
        what = "the result of" if constant_value(value) is None else "constant"
        return f"{what} '{printable(label(value.owner))}'"
    name = next(port.name for port in input_ports(function) if port.value is value)
    return f"input '{printable(name)}'"
