"""Seeded inputs, for when the user gives none."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.program import entry, input_ports
from ...numerics.arrays import Array, check_size
from .sizes import BATCH, LENGTH, Sizes, Unnamed, declared_sizes, first_guess, fit, shape_with
from .trial import Outcome, Trial
from .values import Input, Shapes

_SHARES = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 256)


def sample_inputs(module: ModuleOp) -> dict[str, Array]:
    return sample_function_inputs(entry(module))


def sample_function_inputs(function: FuncOp) -> dict[str, Array]:
    """Values that suit what reads them, in sizes that the function accepts."""
    values = _Sampler(function).sample()
    return {port.name: values[port.value] for port in input_ports(function)}


class _Sampler:
    def __init__(self, function: FuncOp) -> None:
        self._function, self._ports = function, input_ports(function)
        self._inputs = [Input(port) for port in self._ports]

    @cached_property
    def _trial(self) -> Trial:
        return Trial(self._function)

    def sample(self) -> dict[SSAValue, Array]:
        sizes, found = first_guess(self._ports), dict[SSAValue, tuple[int, ...]]()
        for given in self._inputs:
            if given.holds_sizes:
                count = math.prod(shape_with(given.port, sizes))
                size = LENGTH if count == 1 else BATCH
                declared = declared_sizes(given.port)
                sizes |= {Unnamed(given.port.name, i): declared.get(i, size) for i in range(count)}
        if sizes or any(given.is_index or given.is_length for given in self._inputs):
            # First with every index at its table's first row, which shows the tables' sizes.
            def run(sizes: Sizes) -> Outcome:
                return self._trial(self._values(sizes, {}, {}))

            sizes, outcome = fit(self._ports, sizes, run) if sizes else (sizes, run(sizes))
            found = outcome.shapes
        return self._values(sizes, found, self._shares(sizes, found))

    def _shares(self, sizes: Sizes, found: Shapes) -> dict[Input, float]:
        """How much of its table each index may cover: less if something else is added to it."""

        def works(shares: dict[Input, float]) -> bool:
            return not self._trial(self._values(sizes, found, shares)).failed

        shares: dict[Input, float] = {given: 1 for given in self._inputs if given.is_index}
        if not shares or works(shares):
            return shares
        smaller = [dict.fromkeys(shares, share) for share in _SHARES[1:]]
        shares = next(filter(works, smaller), dict[Input, float]())
        for given in [given for given in self._inputs if given.is_index][:8]:
            wider = (shares | {given: s} for s in _SHARES if s > shares.get(given, 0))
            shares = next(filter(works, wider), shares)
        return shares

    def _values(
        self, sizes: Sizes, found: Shapes, shares: Mapping[Input, float]
    ) -> dict[SSAValue, Array]:
        random, values = np.random.default_rng(0), dict[SSAValue, Array]()
        for given in self._inputs:
            port, shape = given.port, shape_with(given.port, sizes)
            check_size(shape, np.float64)
            if given.holds_sizes:
                held = [sizes[Unnamed(port.name, i)] for i in range(math.prod(shape))]
                array = np.reshape(held, shape)
            elif given.is_index:
                array = given.indices(shape, found, shares.get(given, 0), random)
            elif given.is_length:
                array = given.lengths(shape, found, random)
            else:
                array = given.sample(shape, random)
            values[port.value] = np.asarray(array).astype(port.dtype)
        return values
