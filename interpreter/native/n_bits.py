"""MatMulNBits. A kernel unpacks a band of the weight into the cache, and BLAS multiplies by it.

The bands are those of the NumPy engine, so the sums have its order. No real weight is kept.
"""

from functools import partial

import numpy as np

from ...dialects.onnx.weight_only import MatMulNBitsOp
from ...dialects.tensors import dtype_of
from ..kernels.n_bits import column_bands
from .ir import Code, Value, type_of
from .jit import Processor, Reach
from .plan import Plan, all_of


def _write_unpack(
    code: Code, processor: Processor, bits: int, lanes: int, zero_points: str | None
) -> None:
    """A task is a column. Its last block is written whole."""
    blocks, size, per_byte = code.size("blocks"), code.size("block_size"), 8 // bits
    type = type_of(np.int32, lanes)
    shifts = Value(code, type, type.raw([lane * bits % 32 for lane in range(lanes)]))
    with code.loop(code.begin, code.end) as task, code.loop(0, blocks) as block:
        column = code.size("first") + task
        zero_point = code.constant(2 ** (bits - 1), type_of(np.float32))
        if zero_points == "float32":
            zero_point = code.array("zero_points", np.float32)[column * blocks + block]
        elif zero_points:
            place = column * ((blocks + (per_byte - 1)) // per_byte) + block // per_byte
            byte = code.array("zero_points", np.uint8)[place].to(np.int64)
            zero_point = (byte >> block % per_byte * bits & 2**bits - 1).to(np.float32)
        scale = code.array("scales", np.float32)[column * blocks + block]
        packed = code.array("b", np.uint8) + (column * blocks + block) * size // per_byte
        y = code.array("y", np.float32) + (task * blocks + block) * size
        with code.loop(0, size // per_byte, lanes // per_byte) as i:
            if bits == 8:
                codes = (packed + i).load(lanes).to(np.int32)
            else:
                words = (packed + i).view(np.int32).load(lanes * bits // 32)
                spread = [lane * bits // 32 for lane in range(lanes)]
                words = words.pick(spread) if spread[-1] else words.splat(lanes)
                codes = words >> shifts & 2**bits - 1
            (y + i * per_byte).store((codes.to(np.float32) - zero_point) * scale)


def is_plain(op: MatMulNBitsOp) -> bool:
    return dtype_of(op.a) == np.float32 and not op.g_idx and op.block_size * op.bits >= 32


def product(plan: Plan, op: MatMulNBitsOp) -> None:
    blocks, bands = -(-op.K // op.block_size), column_bands(op)
    rows = plan.small_operand(op.a).reshape(-1, op.K)
    named = {"b": op.b, "scales": op.scales, "zero_points": op.zero_points}
    operands = {name: all_of(plan.small_operand(x)) for name, x in named.items() if x}
    bias = plan.small_operand(op.bias) if op.bias else None
    weight = plan.buffer((bands[0].stop, blocks * op.block_size), np.float32)
    real = plan.result(op.result).reshape(-1, op.N)
    lanes = min(max(plan.processor.lanes, 32 // op.bits), op.block_size)
    zero_points = dtype_of(op.zero_points).name if op.zero_points else None
    kernel = plan.kernel(_write_unpack, op.bits, lanes, zero_points)
    for band in bands:
        part = weight[: band.stop - band.start]
        sizes = {"first": band.start, "blocks": blocks, "block_size": op.block_size}
        plan.actions.append(kernel.bind(len(part), y=Reach(part, part.size), **sizes, **operands))
        plan.actions.append(partial(np.matmul, rows, part[:, : op.K].T, out=real[:, band]))
    if bias is not None:
        plan.actions.append(partial(np.add, real, bias, out=real))
