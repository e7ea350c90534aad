"""One run of another compiler's file, and ways to find a value in it in bounded time."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from itertools import islice

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.program import body_ops, output_ports
from ...errors import Error
from ...interpreter.routine import evaluate
from ...numerics.arrays import Array, DType, is_float
from ..layers.cuts import varying_values
from ..layers.split import Slice, Values

_BYTES = {np.dtype(np.int8), np.dtype(np.uint8)}
_PLACES, _WEIGHTS = np.random.default_rng(0).random((2, 256))
"""Values are compared at these fractions of their length before they are compared in full."""
_NEAR = 0.05
"""Floats this close, relative to their size, are worth judging. So are codes within a step."""
_MOST_OPS = 256


def form_of(array: Array) -> Hashable:
    """A file's value can stand for a source's only if this is the same for both."""
    return np.dtype(np.uint8) if array.dtype in _BYTES else array.dtype, array.shape


def as_source(array: Array, dtype: DType) -> Array:
    """A file's value as the source holds it. int8 codes may be held as uint8, 128 higher."""
    return array if array.dtype == dtype else np.asarray(array.view(np.uint8) ^ 128).view(dtype)


def _sketch(array: Array) -> Array:
    """A few elements, which are the same however the value is held."""
    if array.dtype.hasobject:  # A sequence ends no layer.
        return np.zeros(0)
    few = (
        array.flat[(_PLACES * array.size).astype(int)]
        if array.size > _PLACES.size
        else array.ravel()
    )
    if few.dtype in _BYTES:
        few = as_source(few, np.dtype(np.uint8))
    few = few.astype(np.float64)
    return few if np.isfinite(few).all() else np.nan_to_num(few, posinf=1e30, neginf=-1e30)


def _key(sketch: Array) -> float:
    return float(sketch @ _WEIGHTS[: sketch.size])


class FileValues:
    """Holds the results and every value that depends on an input, but no weights."""

    def __init__(self, function: FuncOp, arguments: Values) -> None:
        self.failure: tuple[Op, str] | None = None
        """The first op that could not run, and why. What depends on it has no value."""
        varying = varying_values(function)
        self.arrays = self._run(function, arguments, set(varying))
        self._varying = [value for value in varying if value in self.arrays]
        self.position = {value: index for index, value in enumerate(self._varying)}
        self._forms = {value: form_of(array) for value, array in self.arrays.items()}
        self._sketches = {value: _sketch(array) for value, array in self.arrays.items()}
        self._sorted = defaultdict[Hashable, list[tuple[float, int]]](list)
        self._readers = defaultdict[SSAValue, list[SSAValue]](list)
        for index, value in enumerate(self._varying):
            self._sorted[self._forms[value]].append((_key(self._sketches[value]), index))
            for operand in value.owner.operands if isinstance(value.owner, Op) else ():
                self._readers[operand].append(value)
        for keys in self._sorted.values():
            keys.sort()

    def _run(self, function: FuncOp, arguments: Values, varying: set[SSAValue]) -> Values:
        returned = {port.value for port in output_ports(function)}
        ops, live = body_ops(function), set(returned)
        for op in reversed(ops):
            if not live.isdisjoint(op.results):
                live.update(op.operands)
        last_reader = {value: op for op in ops for value in op.operands}
        arrays = dict(arguments)
        for op in ops:  # A value that a miswired op ignores is still a layer's result.
            if not all(value in arrays for value in op.operands):
                continue
            try:
                results = evaluate(op, [None if v is None else arrays[v] for v in op.inputs])
                arrays.update(zip(op.results, results, strict=True))
            except Error as error:
                if not self.failure and not live.isdisjoint(op.results):
                    self.failure = op, str(error)
            for value in set(op.operands) - varying - returned:
                if last_reader[value] is op:
                    del arrays[value]
        return arrays

    def gaps(self, values: Iterable[SSAValue], expected: Array) -> dict[SSAValue, float]:
        """How far each value that has the right form is from `expected`. Up to 1 is near."""
        form, sketch = form_of(expected), _sketch(expected)
        unit = _NEAR**2 * (sketch @ sketch) if is_float(expected.dtype) else sketch.size
        found: dict[SSAValue, float] = {}
        for value in values:
            if value not in found and self._forms[value] == form:
                difference = self._sketches[value] - sketch
                found[value] = float(difference @ difference / (unit or 1e-30))
        return found

    def similar(self, expected: Array) -> list[SSAValue]:
        """A few values from anywhere in the file, whose elements have about the same sum."""
        keys = self._sorted.get(form_of(expected), [])
        middle = bisect_left(keys, (_key(_sketch(expected)), 0))
        return [self._varying[index] for _, index in keys[max(middle - 2, 0) : middle + 3]]

    def after(self, value: SSAValue, count: int) -> list[SSAValue]:
        """The next values in the file's order."""
        start = self.position.get(value, -1) + 1
        return self._varying[start : start + count]

    def downstream(self, starts: Iterable[SSAValue], count: int) -> list[SSAValue]:
        """`starts`, and about `count` values that are computed from them, nearest first."""
        found = list(dict.fromkeys(starts))
        visited, most = set(found), len(found) + count
        for value in found:
            if len(found) >= most:
                break
            for reader in islice(self._readers.get(value, ()), count):
                if reader not in visited:
                    visited.add(reader)
                    found.append(reader)
        return found

    def upstream(self, output: SSAValue, stops: Container[SSAValue]) -> Slice:
        """The nearest ops that compute `output` from `stops`, apart from those on constants."""
        ops: dict[Op, None] = {}
        inputs: dict[SSAValue, SSAValue] = {}
        pending = [output]
        for value in pending:
            if value in stops or not isinstance(op := value.owner, Op):
                inputs[value] = value
            elif op not in ops and len(ops) < _MOST_OPS:
                ops[op] = None
                pending += [operand for operand in op.operands if operand in self.position]
        return Slice(list(reversed(ops)), inputs, output)
