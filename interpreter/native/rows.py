"""Kernels that work through memory line by line. LLVM vectorises their inner loops."""

import math
from dataclasses import replace

import numpy as np

from .ir import Code, Pointer, Value, type_of
from .jit import Processor

ELEMENTS_PER_TASK = 4096


def write_stage(code: Code, processor: Processor, codes: str, dtype: str) -> None:
    """Copy codes into a padded canvas of `dtype`. A source of -1 is a line of padding."""
    flip = code.size("flip").to(codes)
    fill = (code.array("fill", codes)[0] ^ flip).to(dtype)
    length, before = code.size("length"), code.size("before")
    with code.loop(code.begin, code.end) as line:
        source = code.array("sources", np.int64)[line]
        count = code.size("count").where(source >= 0, 0)
        x, y = code.array("x", codes) + source, code.array("y", dtype) + line * length
        for start, stop in ((0, before), (before + count, length)):
            with code.loop(start, stop) as i:
                y[i] = fill
        with code.loop(0, count) as i:
            y[before + i] = (x[i] ^ flip).to(dtype)


def write_pool(code: Code, processor: Processor, dtype: str, lanes: int, sums: bool) -> None:
    """Each window's maximum or int32 sum. The last vector of channels overlaps the one before."""
    channels, taps = code.size("channels"), code.array("taps", np.int64)
    result = "int32" if sums else dtype
    with code.loop(code.begin, code.end) as position, code.loop(0, channels, lanes) as start:
        channel = start.at_most(channels - lanes)
        x = code.array("x", dtype) + code.array("rows", np.int64)[position] + channel
        pooled = code.variable((x + taps[0]).load(lanes).to(result))
        with code.loop(1, code.size("tap_count")) as tap:
            codes = (x + taps[tap]).load(lanes).to(result)
            pooled.set(pooled.value + codes if sums else pooled.value.at_least(codes))
        (code.array("y", result) + position * channels + channel).store(pooled.value)


def write_lookup(code: Code, processor: Processor, operands: int) -> None:
    """`table[a]` or `table[a, b]`, by the operands' bytes."""
    stop = (code.end * ELEMENTS_PER_TASK).at_most(code.size("count"))
    with code.loop(code.begin * ELEMENTS_PER_TASK, stop) as i:
        index = code.index(0)
        for name in "ab"[:operands]:
            index = index * 256 + code.array(name, np.uint8)[i].to(np.int64)
        code.array("y", np.uint8)[i] = code.array("table", np.uint8)[index]


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """From the constant term up, by Estrin's scheme, whose short chains hide latency."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [
            high.call("fmuladd", x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)
        ]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _exp(x: Value) -> Value:
    """For float64 `x <= 0`, to 1e-14. Below -700 the result is too small to matter."""
    x = x.like(-700).where(x < -700, x)
    rounder = 1.5 * 2**52  # Adding it leaves the nearest integer in the low bits.
    shifted = x.call("fmuladd", 1 / math.log(2), rounder)
    rest = (shifted - rounder).call("fmuladd", -math.log(2), x)
    power = ((shifted.view(np.int64) + 1023) << 52).view(np.float64)
    return polynomial(rest, [1 / math.factorial(n) for n in range(12)]) * power


def _sum(code: Code, values: Pointer, length: Value) -> Value:
    total = code.variable(code.constant(0, type_of(np.float64)))
    with code.loop(0, length) as i:
        raw = code.raw.fadd(total.value.raw, values[i].to(np.float64).raw, flags=["reassoc"])
        total.set(replace(total.value, raw=raw))
    return total.value


def write_mean(code: Code, processor: Processor) -> None:
    length = code.size("length")
    with code.loop(code.begin, code.end) as row:
        total = _sum(code, code.array("x", np.float32) + row * length, length)
        code.array("y", np.float32)[row] = (total / length.to(np.float64)).to(np.float32)


LONGEST_SOFTMAX = 4096


def write_softmax(code: Code, processor: Processor) -> None:
    length, powers = (
        code.size("length").at_most(LONGEST_SOFTMAX),
        code.scratch(np.float64, LONGEST_SOFTMAX),
    )

    def ordered(bits: Value) -> Value:
        """Floats' bits as integers of the same order, whose maximum vectorises. And back."""
        return bits ^ (bits >> 31 & 2**31 - 1)

    with code.loop(code.begin, code.end) as row:
        x, y = (code.array(name, np.float32) + row * length for name in "xy")
        largest = code.variable(ordered(x[0].view(np.int32)))
        with code.loop(0, length) as i:
            largest.set(largest.value.at_least(ordered(x[i].view(np.int32))))
        peak = ordered(largest.value).view(np.float32).to(np.float64)
        with code.loop(0, length) as i:
            powers[i] = _exp(x[i].to(np.float64) - peak)
        inverse = peak.like(1) / _sum(code, powers, length)
        with code.loop(0, length) as i:
            y[i] = (powers[i] * inverse).to(np.float32)
