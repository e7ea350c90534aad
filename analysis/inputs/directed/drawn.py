"""Directed inputs for quantizes, tables, adds, muls and pools: the best of many seeded draws."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ....dialects import qint, tflite
from ....dialects.base import Op
from ....dialects.interfaces import ByElement, Clamps, Pools
from ....dialects.onnx import microsoft
from ....dialects.onnx.moves import data_of, is_move
from ....dialects.program import dependents
from ....dialects.tensors import CODES, FLOATS
from ....numerics.arrays import Array, integer_range, is_integer
from ....numerics.quantization import Quantization
from ...judging.quantized_rules import Dequantize, Quantize
from ...judging.reference import real_results
from ...layers.split import Slice, Values
from .aims import BANDS, Focus, Results

_NOT_DRAWN = (qint.Parametrized, tflite.LstmStep, microsoft.QLinearWhereOp)
_DRAWN_ELEMENTS, _MOST_DRAWS, _WHOLE_DRAWS = 2**16, 4096, 256
_ENOUGH_ELEMENTS, _FEWEST_TO_CHOOSE = 30, 16
_FAR_OUT = 2.0**24
"""In steps. Beyond it lie poles, where ONNX does not say what a quantize gives."""


def drawn_inputs(piece: Slice, written: Values, most: int, focus: Focus | None) -> Iterator[Values]:
    """For a layer that ends by rounding to codes."""
    layer = _Layer(piece, written, focus)
    if not layer.free or not is_integer(written[piece.output].dtype):
        return
    if all(map(_is_pointwise, layer.ops)):
        yield from islice(layer.by_element(most), most)
    elif all(_is_pointwise(op) or is_move(op) or isinstance(op, Pools) for op in layer.ops):
        yield from islice(layer.as_a_whole(), most)


def _is_pointwise(op: Op) -> bool:
    return isinstance(op, ByElement) and not isinstance(op, _NOT_DRAWN)


def _parameters(op: Op) -> list[SSAValue]:
    if is_move(op):
        return [value for value in op.operands if value not in data_of(op)]
    return (
        list(filter(None, op.parameters)) if isinstance(op, Quantize | Dequantize | Clamps) else []
    )


class _Layer:
    def __init__(self, piece: Slice, written: Values, focus: Focus | None) -> None:
        self._focus = focus
        self._written, self._output = written, piece.output
        self._random = np.random.default_rng(0)
        varying = set(dependents(piece.inputs, piece.ops))
        self.ops = [op for op in piece.ops if not varying.isdisjoint(op.operands)]
        fixed = {value for op in self.ops for value in _parameters(op)}
        data = [x for x in piece.inputs if x not in fixed]
        codes = [x for x in data if CODES.accepts(written[x].dtype)]
        floats = [x for x in data if FLOATS.accepts(written[x].dtype)]
        self.free = [x for x in codes or floats if written[x].size > 1] or (codes or floats)[:1]
        """The inputs to choose. Scales and zero points stay as they are."""

    def _real(self, given: Values) -> tuple[Array, Quantization | None]:
        """The result before it is rounded. Pointwise ops take a further first axis."""
        values, real, quant = dict(given), np.zeros(()), None
        for op in self.ops:
            written: list[Any] = [x and self._written[x] for x in op.inputs]
            operands = [
                values.get(x, own) if x else None for x, own in zip(op.inputs, written, strict=True)
            ]
            operands: list[Any] = [
                x.astype(np.float64) if x is not None and FLOATS.accepts(x.dtype) else x
                for x in operands
            ]
            if isinstance(op, Dequantize):
                real, quant = op.quantization(*written).dequantize(operands[0], np.float64), None
            elif isinstance(op, Quantize):
                real, quant = operands[0], op.quantization(*written)
            else:
                (real, *_), quant = real_results(op, operands)
            values[op.result] = quant.quantize(real) if quant else real
        return real, quant

    def _codes(self, value: SSAValue, shape: tuple[int, ...]) -> Array:
        low, high = integer_range(self._written[value].dtype)
        return self._random.integers(low, high + 1, shape).astype(self._written[value].dtype)

    def _floats(self, value: SSAValue, shape: tuple[int, ...], quant: Quantization) -> Array:
        """On and near the thresholds of the result's grid, and a little beyond its ends."""
        low, high = quant.code_range
        levels = (
            self._random.integers(low - 2, high + 2, shape) + 0.5 - quant.zero_point.astype(int)
        )
        shares = [way * sum(band) / 2 for band in (*BANDS, (0, 0), (0, 2**-20)) for way in (1, -1)]
        if self._focus:
            shares = np.linspace(*self._focus.band, 32)
        real = levels * (1 + self._random.choice(shares, shape)) * quant.real_scale
        return real.astype(self._written[value].dtype)

    def by_element(self, most: int) -> Iterator[Values]:
        """Each element takes the draw that hits its aim, and the aims go round."""
        shape, quant = self._written[self._output].shape, self._real({})[1]
        free, size = [x for x in self.free if self._written[x].shape == shape], math.prod(shape)
        if not quant or not free:
            return
        drawn = (min(max(_DRAWN_ELEMENTS // size, 2), _MOST_DRAWS), *shape)
        draws: Values = {}
        for number, value in enumerate(free):
            dtype = self._written[value].dtype
            if not is_integer(dtype):
                draws[value] = self._floats(value, drawn, quant)
                continue
            # The first draw counts through the codes, and the second holds the corners.
            draws[value], (low, high) = self._codes(value, drawn), integer_range(dtype)
            counting, span = np.arange(size).reshape(shape), high - low + 1
            if size >= span ** len(free):
                draws[value][0] = counting // span**number % span + low
            draws[value][1] = np.where(counting >> number & 1, high, low)
        results = Results.of(self._real(draws)[0], quant)
        is_usable = np.abs(results.steps) < _FAR_OUT
        for chosen in self._choices(results, most):
            yield {
                x: np.where(_pick(is_usable, chosen), _pick(draws[x], chosen), self._written[x])
                for x in free
            }

    def _choices(self, results: Results, most: int) -> Iterator[Array]:
        """For each vector, the draw that each element takes."""
        size = math.prod(results.steps.shape[1:])
        places = np.arange(int(size))
        if size >= 256 and not self._focus:
            yield np.where(places < max(size - 64, 256), 0, 1)
        if len(results.steps) < _FEWEST_TO_CHOOSE:
            return
        hits = results.hits(self._focus).reshape(len(results.steps), size, -1)
        count = hits.shape[-1]
        for number in range(min(3 + _ENOUGH_ELEMENTS // size, most)):
            # Every element meets both sides of the first band before the other aims.
            aims = (places + number) % 2 if number < 2 else (places + 5 * number) % (count + 4)
            if self._focus:
                aims = (places + 5 * number) % count
            fits = hits[:, places, aims % count] * 2 + hits[:, places, 4 + aims % 2]
            yield np.where(aims < count, (fits + self._random.random(fits.shape)).argmax(0), 1)

    def as_a_whole(self) -> Iterator[Values]:
        """Both extremes, and then the best draws. Each channel has a level, which a pool keeps."""
        free = [x for x in self.free if is_integer(self._written[x].dtype)]
        if not free or not (quant := self._real({})[1]):
            return
        count = min(_DRAWN_ELEMENTS * 4 // sum(self._written[x].size for x in free), _WHOLE_DRAWS)
        draws = [{x: self._levelled(x, end) for x in free} for end in (0, 1, *[None] * count)]
        results = Results.of(np.array([self._real(draw)[0] for draw in draws]), quant)
        best = islice(results.cover(self._focus), 4 if results.steps[0].size < 256 else 1)
        for at in dict.fromkeys(best if self._focus else [0, 1, *best]):
            if (np.abs(results.steps[at]) < _FAR_OUT).all():
                yield draws[at]

    def _levelled(self, value: SSAValue, end: int | None) -> Array:
        like = self._written[value]
        limits = integer_range(like.dtype)
        if end is not None:
            return np.full(like.shape, limits[end], like.dtype)
        level = self._codes(value, like.shape[:2] + (1,) * (like.ndim - 2)).astype(np.int64)
        noise = self._random.integers(-8, 9, like.shape)
        return np.asarray(np.clip(level + noise, *limits)).astype(like.dtype)


def _pick(draws: Array, chosen: Array) -> Array:
    return draws.reshape(len(draws), -1)[chosen, np.arange(len(chosen))].reshape(draws.shape[1:])
