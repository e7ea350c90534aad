from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects.onnx.constant import constant_value
from ..dialects.program import body_ops, entry
from ..errors import Error
from ..formats.datasets import samples
from ..numerics.arrays import Array, is_float
from .harm import spare_harmed_ops
from .marks import activations, continued, is_marked, is_real, set_range
from .observers import DEFAULT_OBSERVER, OBSERVERS, Statistics
from .watching import Sample, Watcher, tensor_name


def check_observer(name: str) -> None:
    if name not in OBSERVERS:
        raise Error(f"unknown observer '{name}'; choose from {', '.join(OBSERVERS)}")


def calibrate(function: FuncOp, data: Iterable[tuple[str, Sample]], observer: str) -> None:
    """Note each value's range in the IR, and unmark the ops that a range would harm."""
    observed: dict[SSAValue, Statistics] = defaultdict(Statistics)
    extreme: dict[SSAValue, Sample] = {}
    marked = [op for op in body_ops(function) if is_marked(op) and not continued(op)]
    constants = [x for op in marked for x in activations(op) if constant_value(x) is not None]
    run = Watcher(function, constants)
    for label, sample in data:
        # An iterable may refill the same buffers, and some samples are kept for a trial.
        _observe(function, run, label, {k: v.copy() for k, v in sample.items()}, observed, extreme)
    for value, statistics in observed.items():
        if constant_value(value) is None:
            set_range(value, OBSERVERS[observer](statistics))
    spare_harmed_ops(function, dict(observed), extreme, run)


def _observe(
    function: FuncOp,
    run: Watcher,
    label: str,
    sample: Sample,
    observed: dict[SSAValue, Statistics],
    extreme: dict[SSAValue, Sample],
) -> None:
    with_nan: list[SSAValue] = []

    def observe(value: SSAValue, array: Array) -> Array:
        if is_real(value) and (observed[value].update(array) or value not in extreme):
            extreme[value] = sample
        may_hold_nan = not observed[value].is_finite if is_real(value) else is_float(array.dtype)
        if may_hold_nan and np.isnan(array).any():
            with_nan.append(value)
        return array

    try:
        outputs = run(sample, observe)
    except Error as error:
        raise Error(f"{label}: {error}") from None
    # A NaN that the model itself discards, as after a fully masked softmax, only keeps ops float.
    reaches_output = any(is_float(array.dtype) and np.isnan(array).any() for array in outputs)
    if with_nan and (reaches_output or with_nan[0] in sample):
        raise Error(f"{label}: {tensor_name(function, with_nan[0])} holds NaN")


@dataclass(frozen=True)
class Calibrate(ModulePass):
    """Run the model on `data`, and note the range that `observer` chooses as `qopt.range`.

    Where a range would destroy the signal, the ops that read or write it, and those that the huge
    values flow through, lose their mark and get the reason as `qopt.float`. No value changes.
    """

    name = "calibrate"

    data: str
    observer: str = DEFAULT_OBSERVER

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        check_observer(self.observer)
        calibrate(entry(op), samples(self.data, entry(op)), self.observer)
