"""Runs a straight line of ops, checking each result and freeing it after its last use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from xdsl.ir import SSAValue

from ..dialects.base import Op
from ..dialects.locations import describe
from ..dialects.onnx.constant import ConstantOp
from ..dialects.tensors import dtype_of, shape_of
from ..errors import Error
from ..numerics.arrays import Array, check_size, compatible, format_shape
from . import kernels
from .registry import Kernel, prepare

__all__ = ["Routine", "Step", "evaluate", "kernels"]


class Step:
    """One op, ready to run."""

    def __init__(self, op: Op, engine: Callable[[Op], Kernel] = prepare) -> None:
        self.op, self.inputs = op, op.inputs
        self._engine, self._kernel = engine, None
        self._results = [(shape_of(result), dtype_of(result)) for result in op.results]
        self._verified_shapes = op.operand_shapes()

    def __call__(self, operands: Sequence[Array | None]) -> list[Array]:
        try:
            shapes = [None if operand is None else operand.shape for operand in operands]
            if shapes != self._verified_shapes:
                check_size(self.op.infer_shape(*shapes) or (), self._results[0][1])
                self._verified_shapes = shapes
            if self._kernel is None:
                self._kernel = self._engine(self.op)
            computed = self._kernel(*operands)
            several = isinstance(computed, tuple)
            return self._as_declared(cast(Sequence[Any], computed) if several else [computed])
        except MemoryError:
            raise Error(f"{describe(self.op)}: there is not enough memory") from None
        # NumPy reports shapes and indices that only the data can get wrong with the latter two.
        except (Error, ValueError, IndexError) as error:
            raise Error(f"{describe(self.op)}: {str(error)[:300]}") from error

    def _as_declared(self, computed: Sequence[Any]) -> list[Array]:
        results: list[Array] = []
        for value, (shape, dtype) in zip(computed, self._results, strict=False):
            results.append(result := np.asarray(value).astype(dtype, copy=False))
            if result.shape != shape and not compatible(result.shape, shape):
                raise Error(
                    f"the result has shape {format_shape(result.shape)}, "
                    f"but is declared as {format_shape(shape)}"
                )
        return results


def evaluate(op: Op, operands: Sequence[Array | None]) -> list[Array]:
    """The results of one op, as written."""
    with np.errstate(all="ignore"):
        return Step(op)(operands)


class Routine:
    """Computes `outputs` with `ops`, from whatever values those ops do not define."""

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[SSAValue],
        engine: Callable[[Op], Kernel] = prepare,
    ) -> None:
        self._outputs = outputs
        self._constants: dict[SSAValue, Array] = {}
        self._steps: list[tuple[Step, list[SSAValue]]] = []
        live = set(outputs)
        for op in reversed(ops):
            if live.isdisjoint(op.results):
                continue
            if isinstance(op, ConstantOp):
                self._constants[op.result] = op.value
                continue
            last_used = {*op.operands, *op.results} - live
            self._steps.append((Step(op, engine), list(last_used)))
            live |= last_used
        self._steps.reverse()

    def __call__(self, given: Mapping[SSAValue, Array]) -> list[Array]:
        values = {**self._constants, **given}
        with np.errstate(all="ignore"):  # Overflow to infinity and NaN are results like any other.
            for step, last_used in self._steps:
                operands = [None if value is None else values[value] for value in step.inputs]
                values.update(zip(step.op.results, step(operands), strict=True))
                del operands
                for value in last_used:
                    del values[value]
        return [values[output] for output in self._outputs]
