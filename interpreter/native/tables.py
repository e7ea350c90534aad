"""Functions of one or two bytes. NumPy's kernels fill a table, which covers any formula."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.onnx.constant import constant_value
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array
from ..kernels.qint_float import FBGEMM_VECTOR
from ..registry import prepare
from .chains import prefers_channels_last
from .ir import Code, Value
from .jit import Processor, Reach
from .plan import Plan, Unsuitable
from .rows import ELEMENTS_PER_TASK
from .vectors import narrowed
from .windows import BYTES

_BY_TABLE = (
    qint.AddOp,
    qint.MulOp,
    qint.AddFloatOp,
    qint.RescaleOp,
    qint.RescaleFloatOp,
    qint.LookupOp,
)
_LEAST_FOR_PAIR_TABLE = 2**12
"""With fewer elements, filling the table would cost more than it saves."""
_MOST_DOUBT = 2**-7
"""The share of pairs that a plane may leave to the table."""


def _arguments(ops: Sequence[Op]) -> list[SSAValue]:
    inner = {op.result for op in ops} | {op.table for op in ops if isinstance(op, qint.LookupOp)}
    return list(dict.fromkeys(x for op in ops for x in op.operands if x not in inner))


def is_tabular(ops: Sequence[Op]) -> bool:
    """Whether the ops map one or two bytes to a byte, in the same way everywhere."""
    return (
        all(isinstance(op, _BY_TABLE) for op in ops)
        and all(np.size(value) == 1 for op in ops for value in op.settings().values())
        and all(constant_value(op.table) is not None for op in ops if isinstance(op, qint.LookupOp))
        and len(arguments := _arguments(ops)) in (1, 2)
        and all(dtype_of(value) in BYTES for value in (*arguments, ops[-1].result))
    )


def _look_up(code: Code, operands: int, start: Value, stop: Value) -> None:
    """`table[a]` or `table[a, b]`, by the operands' bytes."""
    with code.loop(start, stop) as i:
        index = code.index(0)
        for name in "ab"[:operands]:
            index = index * 256 + code.array(name, np.uint8)[i].to(np.int64)
        code.array("y", np.uint8)[i] = code.array("table", np.uint8)[index]


def write_lookup(code: Code, processor: Processor, types: tuple[str, ...], has_plane: bool) -> None:
    """With a plane, the table is read only for vectors with a value just above a whole number."""
    start = code.begin * ELEMENTS_PER_TASK
    stop = (code.end * ELEMENTS_PER_TASK).at_most(code.size("count"))
    if has_plane:
        lanes, width = processor.lanes, 4 * processor.lanes
        constant, shift, doubt = (code.size(n).to(np.int32) for n in ("constant", "shift", "doubt"))
        low, high, flip = (code.size(name).to(np.uint8) for name in ("low", "high", "flip"))

        def plane(i: Value) -> Value:
            terms = (
                (code.array(name, type) + i).load(lanes).to(np.int32)
                * code.size(f"{name}_slope").to(np.int32)
                for name, type in zip("ab", types, strict=False)
            )
            return reduce(Value.__add__, terms) + constant

        first, start = start, stop // width * width
        with code.loop(first, start, width) as i:
            heights = [plane(i + offset) for offset in range(0, width, lanes)]
            codes = narrowed([height >> shift for height in heights]).at_least(low).at_most(high)
            (code.array("y", np.uint8) + i).store(codes ^ flip)
            least = reduce(Value.at_most, (h & (shift.like(1) << shift) - 1 for h in heights))
            with code.when((least < doubt).any(), likely=False):
                _look_up(code, len(types), i, i + width)
    _look_up(code, len(types), start, stop)


def _unrounded(op: Op, values: dict[SSAValue, Array]) -> Array:
    """What a rescale or an add would give if it neither rounded nor saturated."""
    if isinstance(op, qint.RescaleOp):
        total = (values[op.x] - op.x_zero_point) * op.multiplier + op.offset
        return total / 2.0 ** op.shift.astype(np.float64) + op.zero_point
    if isinstance(op, qint.AddOp | qint.AddFloatOp):
        a, b = values[op.a] - op.a_zero_point, values[op.b] - op.b_zero_point
        if isinstance(op, qint.AddFloatOp):
            return (a * op.a_scale + b * op.b_scale) / op.scale + op.zero_point
        total = a * op.a_multiplier + b * op.b_multiplier
        return total / 2.0 ** op.shift.astype(np.float64) + op.zero_point
    return np.array(np.nan)


def _plane(ops: Sequence[Op], codes: dict[SSAValue, Array], table: Array) -> dict[str, int]:
    """A plane in int32 whose whole part is the table's entry, unless its fraction is below `doubt`.

    The ops only suggest it: it is compared with every entry. It is empty if it suits too few.
    """
    corners = dict(zip(codes, np.eye(len(codes), len(codes) + 1), strict=True))
    for op in ops:
        corners[op.result] = _unrounded(op, corners) + np.zeros(len(codes) + 1)
    flip, (*ends, origin) = 128 * (table.dtype == np.int8), corners[ops[-1].result].ravel()
    terms = np.array([*(end - origin for end in ends), origin + flip + 0.5])
    if not (reach := 256 * np.abs(terms[:-1]).sum() + abs(terms[-1]) + 2) < 2**15:
        return {}
    shift = 31 - int(reach).bit_length()
    *slopes, constant = (round(term * 2**shift) for term in terms.tolist())
    heights = constant + sum(
        x.astype(np.int32) * s for x, s in zip(codes.values(), slopes, strict=True)
    )
    wanted = table.view(np.uint8) ^ np.uint8(flip)
    low, high = int(wanted.min()), int(wanted.max())
    fractions = np.asarray(heights)[np.clip(heights >> shift, low, high) != wanted] % 2**shift
    margin = int(np.minimum(fractions + 1, 2**shift - fractions).max(initial=0))
    if np.mean((heights + margin) % 2**shift < 2 * margin) > _MOST_DOUBT:
        return {}
    plane = {"constant": constant + margin, "shift": shift, "doubt": 2 * margin}
    return plane | {
        "low": low,
        "high": high,
        "flip": flip,
        "a_slope": slopes[0],
        "b_slope": slopes[-1],
    }


def by_table(plan: Plan, ops: Sequence[Op]) -> None:
    operands, last = _arguments(ops), ops[-1]
    count = math.prod(shape := plan.shapes[last.result])
    has_tail = (
        isinstance(last, qint.AddFloatOp) and last.formula == "fbgemm" and count % FBGEMM_VECTOR
    )
    is_small = count < (_LEAST_FOR_PAIR_TABLE if len(operands) > 1 else 256)
    if (
        has_tail
        or is_small
        or not is_tabular(ops)
        or any(plan.shapes[x] != shape for x in operands)
    ):
        raise Unsuitable
    grids = np.indices((256,) * len(operands), np.uint8)
    codes = {x: grid.ravel().view(dtype_of(x)) for grid, x in zip(grids, operands, strict=True)}
    values = dict(codes)
    for op in ops:
        given = (values[x] if x in values else constant_value(x) for x in op.operands)
        values[op.result] = np.asarray(prepare(op)(*given), dtype_of(op.result))
    table = np.ascontiguousarray(values[last.result]).ravel()
    plane, channels_last = (
        _plane(ops, codes, table),
        prefers_channels_last(plan, operands, shape),
    )
    types = tuple(dtype_of(x).name if plane else "uint8" for x in operands)
    job = plan.kernel(write_lookup, types, bool(plane)).bind(
        -(-count // ELEMENTS_PER_TASK),
        count=count,
        table=Reach(table, 256 ** len(operands)),
        **{
            name: Reach(plan.operand(x, channels_last), count)
            for name, x in zip("ab", operands, strict=False)
        },
        y=Reach(plan.result(last.result, channels_last), count),
        **plane,
    )
    plan.actions.append(job)
