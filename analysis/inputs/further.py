"""The inputs that a check adds to its samples. See docs/inputs.md."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

import numpy as np
from xdsl.dialects.func import FuncOp

from ...dialects.interfaces import HasGrids
from ...dialects.onnx.activations import SigmoidOp
from ...dialects.onnx.constant import ConstantOp
from ...dialects.onnx.elementwise import ClipOp
from ...dialects.onnx.functions import TanhOp
from ...dialects.onnx.normalization import LogSoftmaxOp, SoftmaxOp
from ...dialects.tensors import CODES
from ...errors import Error
from ...numerics.arrays import Array, integer_range, is_float, is_integer
from ...numerics.distance import is_same
from ..layers.split import Slice, Values
from . import Sampler
from .sizes import BATCH, LENGTH, open_sizes
from .variations import FOR_LAYERS, POSITIVE, Variation, is_in_domain

_ODD = ((3, 37, 2), (3, 37), (BATCH, 37), (3, LENGTH))
_SINGLE = ((1, 13), (1, LENGTH))
"""Batches and lengths. The first that the model takes is used."""
_MOST_SWITCHES = 6
_SMALL_SAMPLE, _FEW_WEIGHTS, _CROWD = 2**11, 2**18, 513
_ROWS = 19
"""More than a kernel's tile holds."""
_LOUD = Variation(64)
_LEVELLING = (ClipOp, LogSoftmaxOp, SigmoidOp, SoftmaxOp, TanhOp)


class Further:
    def __init__(self, function: FuncOp, sample: Values) -> None:
        self._function = function
        # A few tokens can be the whole input of a large model.
        weights = sum(op.value.size for op in function.walk() if isinstance(op, ConstantOp))
        elements = sum(array.size for array in sample.values())
        self._is_small = elements <= _SMALL_SAMPLE and weights <= _FEW_WEIGHTS
        self._sampler, self._sample = Sampler(function), sample

    @cached_property
    def _fresh(self) -> Values:
        """Seeded values, in the sample's shapes."""
        return self._sampler.like(self._sample, seed=1)

    def second(self) -> Iterator[Values]:
        """The sample's own values in other places, which are as realistic as they can be."""
        moved = dict(self._sample)
        for given in self._sampler.inputs:
            if given.is_index or given.zero is not None:
                array = moved[given.port.value]
                moved[given.port.value] = np.roll(array, array.size // 2 | 1)
        if not is_alike(moved, self._sample):
            yield moved
        elif not is_alike(self._fresh, self._sample):
            yield self._fresh
        elif not is_alike(varied := self._sampler.varied(moved, FOR_LAYERS[0]), self._sample):
            yield varied

    def resized(self) -> Iterator[Values]:
        """With odd sizes, and with a batch of 1, where the model leaves them open."""
        is_batch_only = all(set(open_sizes(x.port)) <= {0} for x in self._sampler.inputs)
        odd = ((_ROWS, 37), *_ODD) if self._is_small and is_batch_only else _ODD
        for choices in (odd, _SINGLE):
            with suppress(Error):
                found = (self._sampler.resized(*sizes) for sizes in choices)
                yield from islice(filter(None, found), 1)

    def switched(self, sample: Values | None = None) -> Iterator[Values]:
        """With another value of one flag, trip count or number that is compared."""
        sample = sample or self._sample
        changes = (
            {value: np.full_like(sample[value], setting)}
            for given in self._sampler.inputs
            if sample[value := given.port.value].size == 1
            for setting in given.settings()
            if setting != sample[value].item()
        )
        return (sample | change for change in islice(changes, _MOST_SWITCHES))

    def varied(self) -> Iterator[Values]:
        """At other amplitudes and offsets, each also with a switch thrown."""
        if not all(array.size for array in self._sample.values()):  # As a cache is at first.
            yield self._sampler.sample()
        yield self._fresh
        for variation in FOR_LAYERS:
            if not is_alike(varied := self._sampler.varied(self._fresh, variation), self._fresh):
                yield varied
                yield from islice(self.switched(varied), 1)

    def loud(self) -> Iterator[Values]:
        """Floats that no grid bounds, large enough to reach a clip or overflow a careless exp."""
        free = [x.port.value for x in self._sampler.inputs if x.is_unbounded]
        if free and any(isinstance(op, _LEVELLING) for op in self._function.walk()):
            yield self._sample | {x: _LOUD(self._sample[x], 0) for x in free}

    def crowded(self) -> Iterator[Values]:
        """A large batch of a small model, where few rows hang on a small fault, as classes do."""
        if self._is_small:
            yield from filter(None, [self._sampler.resized(_CROWD, LENGTH)])

    def milder(self) -> Iterator[Values]:
        """For a peer that refuses the seeded sample."""
        if not is_alike(positive := self._sampler.varied(self._sample, POSITIVE), self._sample):
            yield positive
        with suppress(Error):
            yield from filter(None, [self._sampler.resized(1, LENGTH)])


def redrawn(piece: Slice, written: Values) -> Iterator[Values]:
    """Seeded inputs for one layer alone, at several amplitudes. Its grids stay as they are."""
    grids = (grid for op in piece.ops if isinstance(op, HasGrids) for grid in op.grids().values())
    fixed = {value for grid in grids for value in grid.operands}
    random = np.random.default_rng(0)

    def drawn(like: Array, share: float) -> Array:
        if not is_integer(like.dtype):
            return (16 * share * random.standard_normal(like.shape)).astype(like.dtype)
        low, high = integer_range(like.dtype)
        codes = random.integers(low, high, like.shape, endpoint=True)
        return np.rint(share * codes + (1 - share) * like).astype(like.dtype)

    is_parameter = {x: written[x].size <= 1 and written[x].ndim < 2 for x in piece.inputs}
    data = [x for x in piece.inputs if x not in fixed and not is_parameter[x]]
    data = [x for x in data if CODES.accepts(written[x].dtype) or is_float(written[x].dtype)]
    for share in (1 / 16, 1, 1 / 256) if data else ():
        given = {x: written[x] for x in piece.inputs} | {x: drawn(written[x], share) for x in data}
        if is_in_domain(piece.ops, given):
            yield given


def is_alike(first: Values, second: Values) -> bool:
    return all(is_same(array, second[value]) for value, array in first.items())
