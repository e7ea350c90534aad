"""Products of two activations, as in attention. Codes are centred into int16 at each run."""

import math
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import qint
from ...dialects.onnx.layers import MatMulOp
from ...dialects.tensors import dtype_of, rank_of
from ...numerics.arrays import Array
from .ir import Code, type_of
from .jit import Processor, Reach, whole
from .plan import Plan, Unsuitable, all_of
from .products import dot_words
from .tiles import ROWS
from .vectors import joined, store_first
from .windows import BYTES

_LONGEST_INT32_SUM = 2**31 // 255**2


def _write_centre(code: Code, processor: Processor, dtype: str) -> None:
    """A task is a matrix."""
    size, zero_point = code.size("size"), code.array("zero_point", dtype)[0].to(np.int16)
    with code.loop(code.begin * size, code.end * size) as i:
        code.array("y", np.int16)[i] = code.array("x", dtype)[i].to(np.int16) - zero_point


def _write_pairs(code: Code, processor: Processor, dtype: str) -> None:
    """A task is a matrix. Two of its rows make one of int32. An odd one is paired with zeros."""
    depth, columns, pitch = map(code.size, ("depth", "columns", "pitch"))
    zero_point, steps = code.array("zero_point", dtype)[0].to(np.int32), (depth + 1) // 2
    with code.loop(code.begin, code.end) as matrix, code.loop(0, steps) as step:
        x = code.array("x", dtype) + (matrix * depth + step * 2) * columns
        y = code.array("y", np.int32) + (matrix * steps + step) * pitch
        is_pair = step * 2 + 1 < depth
        second, kept = x + columns.where(is_pair, 0), zero_point.like(-1).where(is_pair, 0)
        with code.loop(0, columns) as i:
            low, high = (row[i].to(np.int32) - zero_point for row in (x, second))
            y[i] = (low & 0xFFFF) + (high << 16 & kept)


def _write_product(code: Code, processor: Processor, height: int, vectors: int, sums: str) -> None:
    """A task is `height` rows of one product. The last row is repeated to fill the last tile."""
    rows, depth, columns, pitch = map(code.size, ("rows", "depth", "columns", "pitch"))
    lanes, steps, tiles = processor.lanes, (depth + 1) // 2, (rows + (height - 1)) // height
    with code.loop(code.begin, code.end) as task, code.loop(0, columns, vectors * lanes) as left:
        matrix = task // tiles
        factors = code.array("factors", np.int64) + matrix * 2
        numbers = [(task % tiles * height + r).at_most(rows - 1) for r in range(height)]
        lines = [code.array("x", np.int16) + (factors[0] * rows + n) * depth for n in numbers]
        w = code.array("w", np.int32) + factors[1] * steps * pitch + left
        zero = code.constant(0, type_of(np.int32, lanes))
        totals = [[code.variable(zero) for _ in range(vectors)] for _ in lines]
        with code.loop_at_least_once(code.index(0), steps) as step:
            pairs = [(w + step * pitch + v * lanes).load(lanes) for v in range(vectors)]
            for line, row in zip(lines, totals, strict=True):
                x = line.view(np.int32)[step].splat(lanes)
                for total, pair in zip(row, pairs, strict=True):
                    total.set(dot_words(total.value, x, pair, processor))
        for number, row in zip(numbers, totals, strict=True):
            y = code.array("y", sums) + (matrix * rows + number) * columns + left
            values = joined([total.value for total in row]).to(sums)
            store_first(processor, values, y, (columns - left).at_most(vectors * lanes))


def is_plain(op: qint.MatMulOp) -> bool:
    are_matrices = all(dtype_of(x) in BYTES and rank_of(x) > 1 for x in (op.x, op.w))
    return are_matrices and not (op.bias or op.bits or op.pair_saturation)


def _zero_point(plan: Plan, value: SSAValue | None) -> Reach:
    return all_of(plan.small_operand(value) if value else np.zeros(1, np.uint8))


def product(plan: Plan, op: qint.MatMulOp) -> None:
    (*x_batch, rows, depth), (*w_batch, _, columns) = plan.shapes[op.x], plan.shapes[op.w]
    has_many = any(z and math.prod(plan.shapes[z]) > 1 for z in (op.x_zero_point, op.w_zero_point))
    if has_many or depth > _LONGEST_INT32_SUM:
        raise Unsuitable
    lanes, x_count, w_count = plan.processor.lanes, math.prod(x_batch), math.prod(w_batch)
    height, vectors = ROWS if rows > 2 else 1, 4 if lanes == 16 and columns > 32 else 2
    pitch = columns + -columns % (vectors * lanes)
    sizes = {"rows": rows, "depth": depth, "columns": columns, "pitch": pitch}
    # An odd row's last pair takes in the element behind it, which meets a zero.
    x = all_of(plan.buffer((x_count * rows * depth + 1,), np.int16))
    w = all_of(plan.buffer((w_count, -(-depth // 2), pitch), np.int32))
    for write, count, codes, zero_point, y in (
        (_write_centre, x_count, op.x, op.x_zero_point, x),
        (_write_pairs, w_count, op.w, op.w_zero_point, w),
    ):
        given = {
            "x": all_of(plan.small_operand(codes)),
            "zero_point": _zero_point(plan, zero_point),
        }
        kernel = plan.kernel(write, dtype_of(codes).name)
        plan.actions.append(kernel.bind(count, y=y, size=rows * depth, **given, **sizes))
    numbers = np.arange(x_count).reshape(x_batch), np.arange(w_count).reshape(w_batch)
    factors = np.stack(np.broadcast_arrays(*numbers), -1)
    job = plan.kernel(_write_product, height, vectors, dtype_of(op.result).name).bind(
        factors.size // 2 * -(-rows // height),
        x=x,
        w=w,
        factors=whole(factors, np.int64),
        y=Reach(plan.result(op.result), factors.size // 2 * rows * columns),
        **sizes,
    )
    plan.actions.append(job)


def float_product(plan: Plan, op: MatMulOp) -> None:
    """BLAS does the work, on the plan's buffers, so that attention scores are not copied."""
    # Gaps between rows do not change the order of a matrix product's sums, as they may a vector's.
    are_matrices = all(rank_of(x) > 1 and min(plan.shapes[x][-2:]) > 1 for x in op.operands)

    def factor(value: SSAValue) -> Array:
        held = plan.results.get(value)
        if held is not None and are_matrices:
            row, element = held.strides[-2:]
            if element == held.itemsize and row >= held.shape[-1] * element:
                return held
        return plan.small_operand(value)

    a, b = map(factor, op.operands)
    plan.actions.append(partial(np.matmul, a, b, out=plan.result(op.result)))
