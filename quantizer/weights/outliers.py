"""Moving the range of outlier channels from a linear layer's input into its weights."""

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.base import Op
from ...dialects.interfaces import Product
from ...dialects.locations import source_name
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.elementwise import AddOp, MulOp
from ...dialects.onnx.movement import Reshaping
from ...dialects.onnx.normalization import LayerNormalizationOp, RMSNormalizationOp
from ...dialects.program import body_ops
from ...numerics.arrays import Array
from ...passes.rewriting import Builder, erase_unused
from ..hooked_run import Sample
from ..marks import PRODUCTS, is_marked, keep_float, matrix_of, users
from ..naming import step
from ..ranges.observers import Range, Statistics
from ..ranges.regions import float_values
from ..ranges.rows import Rows
from .balance import Balance
from .bias_correction import note_means
from .storage import is_same_array
from .tables import table_of

_FOLDED_GAIN, _MULTIPLIED_GAIN = 1.2, 1.5
"""By how much the error must fall. A Mul of its own takes time, so it must gain more."""
_LARGEST = 2.0**60
"""The squares of larger values overflow."""


def _absorbers(value: SSAValue, readers: int, width: int) -> list[tuple[Op, str]] | None:
    """The constant operands that scale the value's channels, if only `readers` ops would notice."""
    op = value.owner
    if not isinstance(op, Op) or len(users(value)) != readers or value is not op.results[0]:
        return None
    if isinstance(op, Reshaping):
        return _absorbers(op.source, 1, width)
    operands = {name: x for name, x in op.named_operands().items() if x}
    constants = {name: c for name, x in operands.items() if (c := constant_value(x)) is not None}
    vectors = [(op, name) for name, c in constants.items() if c.shape == (width,)]
    others = [name for name in operands if (op, name) not in vectors]
    if isinstance(op, LayerNormalizationOp | RMSNormalizationOp):
        return vectors if others == ["x"] else None
    if len(vectors) != 1 or not isinstance(op, AddOp | MulOp):
        return None
    if isinstance(op, MulOp):
        return vectors
    earlier = _absorbers(operands[others[0]], 1, width)
    return earlier and earlier + vectors


def _scale_operand(op: Op, name: str, factors: Array) -> None:
    old = op.named_operands()[name]
    values = constant_value(old)
    assert old and isinstance(old.owner, Op) and values is not None
    op.set_operand(name, Builder(op).like(old.owner).constant(values * factors))
    erase_unused([old.owner])


def _divided(value: SSAValue, factors: Array, before: Op, after_name: str) -> SSAValue:
    builder = step(before, "balance", after_name)
    return builder.emit(MulOp, [value, builder.constant(1 / factors)], value.type)


class LinearInputs:
    """The inputs that linear layers get from float ops, which are free to scale each channel."""

    def __init__(self, function: FuncOp) -> None:
        ops, floats = body_ops(function), float_values(function) | set(function.args)
        self._function = function
        self._layers: dict[SSAValue, list[Product]] = {}
        self._rows: dict[SSAValue, Rows] = {}
        for op in (op for op in ops if isinstance(op, Product) and is_marked(op)):
            if (matrix := matrix_of(op)) is not None and matrix.size and op.source in floats:
                self._layers.setdefault(op.source, []).append(op)
                self._rows[op.source] = Rows(len(matrix))

    def update(self, value: SSAValue, array: Array) -> None:
        if value in self._rows:
            self._rows[value].update(array)

    def balance(
        self, observed: dict[SSAValue, Statistics], extreme: dict[SSAValue, Sample]
    ) -> dict[SSAValue, Range]:
        """Rewrite the function, and what is known of its values. Gives the new inputs' ranges."""
        ranges: dict[SSAValue, Range] = {}
        for value, rows in self._rows.items():
            if not (
                rows.count
                and value in observed
                and observed[value].magnitude < _LARGEST
                and observed[value].is_finite
            ):
                continue
            with np.errstate(all="ignore"):
                new, factors, span = self._balance(value, rows)
            ranges[new] = span
            if (factors != 1).any():
                observed[new], extreme[new] = Statistics(), extreme[value]
                observed[new].update(
                    np.vstack([rows.drawn()[0], rows.reach * [[-1], [1]]]) / factors
                )
            for op in self._layers[value]:
                note_means(op, rows.sums / rows.count / factors)
        return ranges

    def _balance(self, value: SSAValue, rows: Rows) -> tuple[SSAValue, Array, Range]:
        layers = self._layers[value]
        matrices = [m for m in map(matrix_of, layers) if m is not None]
        tied = [
            op
            for op in body_ops(self._function)
            if any(is_same_array(table_of(op), m.T) for m in matrices)
        ]
        balance = Balance(rows, matrices, bool(tied))
        absorbers = _absorbers(value, len(layers), len(rows.sums))
        # Layers that share a weight, but not an input, would each need a copy of it.
        weights = [w.value for _, w in (op.factors() for op in layers)]
        is_shared = any({*users(weight)} - {*layers, *tied} for weight in weights)
        # A scaled table's rows get a new value, of which nothing is known yet.
        is_shared |= any(isinstance(user, PRODUCTS) for op in tied for user in users(op.result))
        gain = np.inf if is_shared else _FOLDED_GAIN if absorbers else _MULTIPLIED_GAIN
        factors, span = balance.choose(gain)
        if (factors != 1).any():
            for op, name in absorbers or ():
                _scale_operand(op, name, 1 / factors)
                keep_float(op, None)
            if not absorbers:
                value = _divided(value, factors, layers[0], source_name(layers[0]))
            for op in layers:
                x, w = op.factors()
                op.set_operand(x.name, value)
                _scale_operand(op, w.name, factors if w.is_transposed else factors[:, None])
            for op in tied:
                _scale_table(op, factors)
        return value, factors, span


def _scale_table(lookup: Op, factors: Array) -> None:
    """Keep the table equal to the weight that it is tied to, and undo that in the picked rows."""
    _scale_operand(lookup, "x", factors)
    uses, following = list(lookup.result.uses), lookup.next_op
    assert isinstance(following, Op)
    rows = _divided(lookup.result, factors, following, source_name(lookup))
    for use in uses:
        use.operation.operands[use.index] = rows
