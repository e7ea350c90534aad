"""Planning elementwise ops, and those that work along the last axis."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.base import Op
from ...dialects.locations import blame
from ...dialects.onnx import elementwise, functions
from ...dialects.onnx.constant import constant_value
from ...dialects.onnx.normalization import SoftmaxOp
from ...dialects.onnx.quantized import DynamicQuantizeLinearOp
from ...dialects.onnx.reductions import ReduceMeanOp
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.arrays import Array, integer_range, largest_magnitude
from ...numerics.quantization import dynamic_grid
from ..kernels.qint_float import FBGEMM_VECTOR
from ..registry import prepare
from .jit import Reach, whole
from .layers import BYTES
from .maps import Expression, write_map
from .plan import Plan, Unsuitable, all_of, in_memory_order, is_channels_last
from .rows import ELEMENTS_PER_TASK, LONGEST_SOFTMAX, write_lookup, write_mean, write_softmax

_FLOAT_FUNCTIONS: dict[type[Op], str] = {
    elementwise.AddOp: "add",
    elementwise.SubOp: "subtract",
    elementwise.MulOp: "multiply",
    elementwise.DivOp: "divide",
    functions.SqrtOp: "sqrt",
    functions.ErfOp: "erf",
}
_BY_TABLE = (qint.AddFloatOp, qint.RescaleOp, qint.RescaleFloatOp, qint.LookupOp)
_LEAST_FOR_PAIR_TABLE = 2**13
"""With fewer elements, filling the table would cost more than it saves."""


def _output_parameters(op: qint.Rounded, dtype: DTypeLike) -> list[Array]:
    """The zero point, and the lowest and highest code."""
    low, high = integer_range(dtype_of(op.result))
    given = op.zero_point, low if op.min is None else op.min, high if op.max is None else op.max
    return [np.asarray(values, dtype) for values in given]


def _fixed_sum(op: qint.AddOp) -> tuple[Any, ...] | None:
    terms = (op.a, op.a_zero_point, op.a_multiplier), (op.b, op.b_zero_point, op.b_multiplier)
    largest = sum((255 + largest_magnitude(z)) * largest_magnitude(m) for _, z, m in terms)
    are_bytes = all(dtype_of(x) in BYTES for x in (op.a, op.b, op.result))
    if not are_bytes or largest >= 2**61 or largest_magnitude(op.shift) > 61:
        return None
    # Below 2^53 float64 is exact too, and AVX2 has more instructions for it.
    is_short = largest < 2**52 and op.rounding == "half_even"
    wide, unit = (np.float64, 0.5 ** op.shift.astype(np.float64)) if is_short else (np.int64, 1)
    factors = [np.asarray(m.astype(wide) * unit) for _, _, m in terms]
    products = [
        ("multiply", ("double" if is_short else "long", x), factor)
        for (x, _, _), factor in zip(terms, factors, strict=True)
    ]
    offset = np.asarray(
        sum(z.astype(wide) * f for (_, z, _), f in zip(terms, factors, strict=True))
    )
    total = ("subtract", ("add", *products), offset)
    zero_point, low, high = _output_parameters(op, wide)
    if is_short:
        return ("quantize", total, zero_point, low, high)
    return ("clamp", ("add", (op.rounding, total, op.shift.astype(wide)), zero_point), low, high)


def formula(op: Op) -> tuple[Any, ...] | None:
    """The op as nested `(function, *arguments)` of operands and arrays, if it has that form."""
    if not op.operands:
        return None
    x, dtype = op.operands[0], dtype_of(op.result)
    if isinstance(op, qint.QuantizeOp):
        is_plain = op.rounding == "half_even" and op.formula in ("divide", "reciprocal")
        if not (is_plain and dtype in BYTES and dtype_of(x) == op.scale.dtype == np.float32):
            return None
        steps = ("divide", x, op.scale) if op.formula == "divide" else ("multiply", x, 1 / op.scale)
        return ("quantize", steps, *_output_parameters(op, np.float32))
    if isinstance(op, qint.AddOp):
        return _fixed_sum(op)
    if dtype != np.float32:
        return None
    if isinstance(op, qint.DequantizeOp):
        is_plain = op.settings().keys() <= {"scale", "zero_point"} and op.scale.dtype == dtype
        centred = ("subtract", ("float", x), op.zero_point.astype(dtype))
        return ("multiply", centred, op.scale) if is_plain and dtype_of(x) in BYTES else None
    if isinstance(op, elementwise.CastOp):
        return ("float", x) if dtype_of(x) in (*BYTES, np.int32) else None
    if isinstance(op, elementwise.PowOp):
        exponent = constant_value(op.operands[1])
        return (
            ("square", x) if exponent is not None and not exponent.ndim and exponent == 2 else None
        )
    return (name, *op.operands) if (name := _FLOAT_FUNCTIONS.get(type(op))) else None


def _map(plan: Plan, root: tuple[Any, ...], y: Array, inlined: dict[SSAValue, Any]) -> None:
    leaves: list[Array] = []
    numbers: dict[SSAValue, int] = {}
    channels_last = is_channels_last(y)

    def translate(term: Any) -> Expression | int:
        if isinstance(term, tuple):
            function, *arguments = cast(tuple[Any, ...], term)
            return Expression(function, tuple(map(translate, arguments)))
        if not isinstance(term, SSAValue):
            leaves.append(np.require(term, requirements=("C", "A")))
            return len(leaves) - 1
        value = cast(SSAValue, term)
        if value in inlined:
            return translate(inlined[value])
        if numbers.setdefault(value, len(leaves)) == len(leaves):
            leaves.append(
                plan.small_operand(value, channels_last and plan.shapes[value] == y.shape)
            )
        return numbers[value]

    expression = translate(root)
    views = [in_memory_order(np.broadcast_to(leaf, y.shape), channels_last) for leaf in leaves]
    shape = np.array(in_memory_order(y, channels_last).shape, np.int64)
    steps = np.array([np.array(v.strides, np.int64) // v.itemsize for v in views])[:, shape > 1]
    shape, length = shape[shape > 1], 1
    # The last axes make one row, as far as each operand runs through them or stands still.
    varies = steps[:, -1] == 1 if len(shape) else np.zeros(len(leaves), bool)
    while len(shape) and length < ELEMENTS_PER_TASK and (steps[:, -1] == varies * length).all():
        length, shape, steps = length * int(shape[-1]), shape[:-1], steps[:, :-1]
    if length < 8 and y.size > ELEMENTS_PER_TASK:
        raise Unsuitable  # The tables would outweigh the data.
    starts = np.indices(tuple(shape)).reshape(len(shape), y.size // length).T @ steps.T
    reaches = starts.max(0) + np.where(varies, length, 1)
    operands = tuple(zip((leaf.dtype.name for leaf in leaves), varies.tolist(), strict=True))
    job = plan.kernel(write_map, expression, y.dtype.name, operands).bind(
        len(starts),
        length=length,
        starts=whole(starts, np.int64),
        y=Reach(y, len(starts) * length),
        **{f"x{n}": Reach(leaf, int(reaches[n])) for n, leaf in enumerate(leaves)},
    )
    plan.actions.append(job)


def _prefers_channels_last(plan: Plan, values: Sequence[SSAValue], result: SSAValue) -> bool:
    alike = (
        plan.results.get(value) for value in values if plan.shapes.get(value) == plan.shapes[result]
    )
    return any(held is not None and is_channels_last(held) for held in alike)


def chain(plan: Plan, ops: Sequence[Op]) -> None:
    """Ops with a `formula`, of which only the last has users elsewhere."""
    formulas: dict[SSAValue, Any] = {op.result: formula(op) for op in ops}
    last = ops[-1].result
    channels_last = _prefers_channels_last(plan, [x for op in ops for x in op.operands], last)
    _map(plan, formulas.pop(last), plan.result(last, channels_last), formulas)


def dynamic_quantize(plan: Plan, op: DynamicQuantizeLinearOp) -> None:
    x = plan.operand(op.x)
    codes, scale, zero_point = map(plan.result, op.results)

    def find_grid() -> None:
        with blame(op):
            grid = dynamic_grid(x)
        scale[...], zero_point[...] = grid.scale, grid.zero_point

    plan.actions.append(find_grid)
    _map(
        plan,
        ("quantize", ("divide", x, scale), zero_point, np.float32(0), np.float32(255)),
        codes,
        {},
    )


def is_tabular(op: Op) -> bool:
    """Whether the op maps one or two bytes to a byte, in the same way everywhere."""
    is_uniform = all(np.size(value) == 1 for value in op.settings().values())
    has_table = not isinstance(op, qint.LookupOp) or constant_value(op.table) is not None
    are_bytes = all(dtype_of(value) in BYTES for value in (*op.operands, op.result))
    return isinstance(op, _BY_TABLE) and is_uniform and has_table and are_bytes


def by_table(plan: Plan, op: Op) -> None:
    """The NumPy kernel fills the table, so every target's arithmetic is covered."""
    table = [constant_value(op.table)] if isinstance(op, qint.LookupOp) else []
    operands, shape = op.operands[: len(op.operands) - len(table)], plan.shapes[op.result]
    count = math.prod(shape)
    has_tail = isinstance(op, qint.AddFloatOp) and op.formula == "fbgemm" and count % FBGEMM_VECTOR
    is_small = count < (_LEAST_FOR_PAIR_TABLE if len(operands) > 1 else 256)
    if has_tail or is_small or any(plan.shapes[value] != shape for value in operands):
        raise Unsuitable
    grids = np.indices((256,) * len(operands)).astype(np.uint8)
    codes = (grid.ravel().view(dtype_of(x)) for grid, x in zip(grids, operands, strict=True))
    channels_last = _prefers_channels_last(plan, operands, op.result)
    job = plan.kernel(write_lookup, len(operands)).bind(
        -(-count // ELEMENTS_PER_TASK),
        count=count,
        table=Reach(np.ascontiguousarray(prepare(op)(*codes, *table)), 256 ** len(operands)),
        **{
            name: Reach(plan.operand(x, channels_last), count)
            for name, x in zip("ab", operands, strict=False)
        },
        y=Reach(plan.result(op.result, channels_last), count),
    )
    plan.actions.append(job)


def is_along_rows(op: Op) -> bool:
    if not isinstance(op, SoftmaxOp | ReduceMeanOp) or dtype_of(op.result) != np.float32:
        return False
    last = ([-1], [rank_of(op.operands[0]) - 1])
    if isinstance(op, SoftmaxOp):
        return [op.axis] in last
    axes = constant_value(op.inputs[1])
    return bool(op.keepdims) and axes is not None and axes.tolist() in last


def along_rows(plan: Plan, op: Op) -> None:
    length = plan.shapes[op.operands[0]][-1]
    if isinstance(op, SoftmaxOp) and length > LONGEST_SOFTMAX:
        raise Unsuitable
    x = plan.operand(op.operands[0])
    kernel = plan.kernel(write_softmax if isinstance(op, SoftmaxOp) else write_mean)
    plan.actions.append(
        kernel.bind(x.size // length, length=length, x=all_of(x), y=all_of(plan.result(op.result)))
    )
