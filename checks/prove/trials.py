"""What is claimed for all inputs, and the runs that confirm it on some."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...analysis.judging.verdicts import Failed, Judgement, failed
from ...analysis.layers.split import Layer, Values
from ...dialects.tensors import CODES
from ...errors import Error
from ...numerics.arrays import Array, integer_range
from ..check.loop import Attempt
from ..check.passes import PassPipeline
from .tracing import Inputs


@dataclass
class Claim:
    """What holds for one case. A difference beyond the bound is either confirmed or a `doubt`."""

    most: float = 0
    """No difference is larger: in steps, or infinity for floats that differ at all."""
    differing: int = 0
    tried: int = 0
    """The sums or the combinations of codes, of which `differing` give another result."""
    doubt: str = ""
    is_whole: bool = True
    """Whether `most` and the counts cover every input."""


class Expectation(NamedTuple):
    """What some inputs are built to show."""

    inputs: Values
    element: int
    got: Array | int
    steps: float
    is_wrong: bool


class Trials:
    """Runs a layer on whole inputs and judges it as `qopt check` does. Keeps the worst inputs."""

    def __init__(self, layer: Layer, inputs: Inputs, pipeline: PassPipeline | None) -> None:
        """Without a `pipeline`, the layer is lowered already, and `check` has nothing to judge."""
        self.inputs, self._layer, self._pipeline = inputs, layer, pipeline
        self.witness: Values | None = None
        self.worst = Judgement("exact", 0)

    @property
    def is_wrong(self) -> bool:
        return self.worst.verdict == "wrong"

    def confirm(self, expected: Expectation) -> None:
        """Run the inputs, unless worse ones are known."""
        if (expected.is_wrong, expected.steps) <= (self.is_wrong, self.worst.largest):
            return
        if self._pipeline:
            return self.run(expected.inputs)
        got = self._layer.source.result(expected.inputs).flat[expected.element]
        if got == expected.got:
            verdict = "wrong" if expected.is_wrong else "rounding"
            detail = f"element {expected.element} is {got}, {expected.steps:g} from its real value"
            self._keep(expected.inputs, Judgement(verdict, 1, 1, expected.steps, detail=detail))

    def run(self, values: Values) -> None:
        if not self._pipeline:
            return
        written = values | self._layer.source.trace(values)
        attempt: Attempt = list(self._pipeline.attempts(self._layer, written))[-1]
        try:
            self._keep(values, attempt.judge(attempt.run(written))[0])
        except Failed as reason:
            self._keep(values, failed(1, reason))

    def run_seeded(self) -> None:
        """Codes from the whole range, from its ends and from its middle."""
        random = np.random.default_rng(0)
        for reach in (0.5, 4, 0.05):
            values = dict(self.inputs.values)
            for value, array in values.items():
                if CODES.accepts(array.dtype) and array.ndim:
                    low, high = integer_range(array.dtype)
                    shares = np.clip(0.5 + random.uniform(-reach, reach, array.shape), 0, 1)
                    values[value] = np.rint(low + shares * (high - low)).astype(array.dtype)
            with suppress(Error):  # The source itself refuses them.
                self.run(values)

    def _keep(self, values: Values, judgement: Judgement) -> None:
        if (judgement.verdict == "wrong", judgement.largest) > (self.is_wrong, self.worst.largest):
            self.witness, self.worst = values, judgement


UNCONFIRMED = "a result may lie beyond the bound, but no input was found that shows it"
