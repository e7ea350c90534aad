"""Inputs that give a value further on, where only moves and changes of grid lie between."""

import numpy as np
from xdsl.ir import SSAValue

from ....dialects.base import Op
from ....dialects.interfaces import Clamps
from ....dialects.onnx.moves import data_of, is_move
from ....interpreter.registry import prepare
from ....numerics.arrays import Array
from ...judging.quantized_rules import Dequantize, Quantize
from ...layers.split import Values

_MARK = 0.25
"""Tells an index from what a pad puts in."""


def source_of(value: SSAValue) -> SSAValue:
    """The furthest value that `pull_back` reaches."""
    while isinstance(op := value.owner, Op) and _can_be_undone(op):
        value = op.source
    return value


def _can_be_undone(op: Op) -> bool:
    if isinstance(op, Quantize | Dequantize | Clamps):
        return True
    return is_move(op) and len(op.results) == 1 and list(data_of(op)) == [op.source]


def pull_back(value: SSAValue, wanted: Array, written: Values) -> Array:
    """What `source_of(value)` must be for `value` to come near `wanted`. `written` is any trace."""
    while isinstance(op := value.owner, Op) and _can_be_undone(op):
        x, *others = (operand and written[operand] for operand in op.inputs)
        assert x is not None
        if isinstance(op, Quantize):
            wanted = op.quantization(x, *others).dequantize(wanted, x.dtype)
        elif isinstance(op, Dequantize):
            wanted = op.quantization(x, *others).quantize(wanted)
        elif not isinstance(op, Clamps):
            places = np.asarray(prepare(op)(np.arange(x.size).reshape(x.shape) + _MARK, *others))
            is_read, moved = places % 1 == _MARK, x.copy()
            moved.flat[places[is_read].astype(np.int64)] = wanted[is_read]
            wanted = moved
        value = op.source
    return wanted
