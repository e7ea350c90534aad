"""MatMulNBits. A kernel unpacks a band of the weight into the cache, and BLAS multiplies by it.

The bands are those of the NumPy engine, so the sums have its order. No real weight is kept.
"""

from functools import cache, partial

import numpy as np

from ...dialects.onnx.weight_only import MatMulNBitsOp
from ...dialects.tensors import dtype_of
from ...numerics.arrays import Array
from ..kernels.n_bits import WIDEST_BAND, column_bands
from .ir import Code, Pointer, Value, type_of
from .jit import Job, Processor
from .maps import Span, sweep
from .plan import Plan, all_of
from .threads import run_here


def _write_unpack(code: Code, processor: Processor, bits: int, zero_points: str | None) -> None:
    """A task is a block of rows, which is written whole. The file has each column together."""
    blocks, size, first = (
        code.size("blocks"),
        code.size("block_size"),
        code.array("first", np.int64)[0],
    )
    width = code.size("width").at_most(WIDEST_BAND)
    per_byte, per_word, largest = 8 // bits, 32 // bits, 2**bits - 1
    scales, zeros, words = (code.scratch(t, WIDEST_BAND) for t in ("float32", "float32", "int32"))

    def zero_point(column: Value, block: Value) -> Value:
        if not zero_points:
            return code.constant(2 ** (bits - 1), type_of(np.float32))
        given = code.array("zero_points", zero_points)
        if zero_points == "float32":
            return given[column * blocks + block]
        byte = given[column * ((blocks + (per_byte - 1)) // per_byte) + block // per_byte]
        return (byte.to(np.int64) >> block % per_byte * bits & largest).to(np.float32)

    def unpack(y: Pointer, span: Span) -> None:
        packed, zero, scale = map(span.load, (words, zeros, scales))
        for i in range(per_word):
            span.store(
                y + width * i, ((packed >> i * bits & largest).to(np.float32) - zero) * scale
            )

    with code.loop(code.begin, code.end) as block:
        with code.loop(0, width) as i:
            scales[i] = code.array("scales", np.float32)[(first + i) * blocks + block]
            zeros[i] = zero_point(first + i, block)
        with code.loop(block * size, (block + 1) * size, per_word) as row:
            b, step = code.array("b", np.int32) + row // per_word, blocks * size // per_word
            with code.loop(0, width) as i:
                words[i] = b[(first + i) * step]
            y = code.array("y", np.float32) + row * width
            sweep(width, processor.lanes, partial(unpack, y))


def is_plain(op: MatMulNBitsOp) -> bool:
    return dtype_of(op.a) == np.float32 and not op.g_idx and op.block_size * op.bits >= 32


@cache
def _touch_blas_buffers() -> None:
    """Until one larger product has run, OpenBLAS can be two or three times slower on a band.

    Its kernels prefetch past what they packed, which is slow where no page is mapped yet.
    """
    np.matmul(np.zeros((200, 640), np.float32), np.zeros((640, 640), np.float32))


def product(plan: Plan, op: MatMulNBitsOp) -> None:
    _touch_blas_buffers()
    blocks, bands = -(-op.K // op.block_size), column_bands(op)
    rows = plan.small_operand(op.a).reshape(-1, op.K)
    named = {"b": op.b, "scales": op.scales, "zero_points": op.zero_points}
    operands = {name: all_of(plan.small_operand(x)) for name, x in named.items() if x}
    bias = plan.small_operand(op.bias) if op.bias else None
    height = blocks * op.block_size
    weight = plan.buffer((height * bands[0].stop,), np.float32)
    real = plan.result(op.result).reshape(-1, op.N)
    zero_points = dtype_of(op.zero_points).name if op.zero_points else None
    kernel = plan.kernel(_write_unpack, op.bits, zero_points)
    first, sizes = np.zeros(1, np.int64), {"blocks": blocks, "block_size": op.block_size}
    unpackers: dict[int, tuple[Job, Array]] = {}
    for width in {band.stop - band.start for band in bands}:
        part = weight[: height * width].reshape(height, width)
        job = kernel.bind(
            blocks, y=all_of(part), first=all_of(first), width=width, **sizes, **operands
        )
        unpackers[width] = job, part[: op.K]

    def multiply() -> None:
        for band in bands:
            (job, part), first[0] = unpackers[band.stop - band.start], band.start
            run_here(job)
            np.matmul(rows, part, out=real[:, band])
        if bias is not None:
            np.add(real, bias, out=real)

    plan.actions.append(multiply)
