"""Where a quantized model lost the float model's accuracy. See docs/compare.md."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.layers.split import Values
from ...dialects.locations import label, position
from ...errors import Error
from ...interpreter import Routine
from ...interpreter.execution import at_once, current_threads
from ...interpreter.fitting import holds_nan
from ...numerics.arrays import Array
from ...text import printable
from .graph import Graph
from .matching import Matcher
from .measuring import Meter, noise_between, signal_and_noise
from .ports import UnrelatedError, input_links, output_links, their_inputs
from .report import Comparison

_FULL_SAMPLES, _ALWAYS_TRIED = 2, 4
"""Every layer's error is followed to the outputs on the first samples, and then the worst few."""
_MANY_CLASSES = 1000
_NEGLIGIBLE = 1e-10
"""A relative power of error that float32 alone explains."""


def _is_shifted_scores(ours: Graph, value: SSAValue, array: Array) -> bool:
    """Whether an output is scores for many classes, and mostly an offset that softmax ignores.

    A language model's are. Errors in that offset would outweigh all that changes a prediction.
    """
    if not array.ndim or array.shape[-1] < _MANY_CLASSES or not ours.is_linear_result(value):
        return False
    return bool(np.square(array.mean(-1)).mean() > array.var(-1).mean())


class _Study:
    def __init__(self, ours: Graph, theirs: Graph, sample: Values) -> None:
        self._ours, self._theirs, self._count = ours, theirs, 0
        real = ours.run(sample, ours.values)
        self._inputs = input_links(ours, theirs, sample)
        held = theirs.run(their_inputs(self._inputs, sample), theirs.values)
        self._outputs = output_links(ours, theirs, real, held)
        links = Matcher(ours, theirs, real, held, [*self._inputs, *self._outputs.values()]).links()
        self._known = {link.theirs: link for link in self._inputs}
        self._meters = [
            Meter(x, self._known, ours, theirs) for x in self._inputs if x.grid and x.ours.uses
        ]
        for link in links:
            self._meters.append(Meter(link, self._known, ours, theirs))
            self._known[link.theirs] = link
        returned = [link.ours for link in self._outputs.values()]
        self._centred = {x for x in returned if _is_shifted_scores(ours, x, real[x])}
        self._plain, self._powers = np.zeros((2, len(self._outputs), 2))
        """Each output's signal and noise: as it is, and in what counts of it."""
        self._caused = np.zeros((len(self._meters), len(self._outputs)))
        """The noise that each layer's error made in each output, where it was followed."""
        self._followed, self._largest = np.zeros((2, len(self._meters)))
        """The power of those errors: in all, and the most in one sample."""

    def run(self, sample: Values) -> tuple[Values, Values]:
        """The values of the float model, and those of the quantized one."""
        real = self._ours.run(sample, self._ours.values)
        return real, self._theirs.run(their_inputs(self._inputs, sample), self._known)

    def add(self, real: Values, held: Values) -> None:
        for link in self._known.values():
            if real[link.ours].size != held[link.theirs].size:
                raise Error(f"sample {self._count}: the two models' values differ in size")
        for index, (name, link) in enumerate(self._outputs.items()):
            if holds_nan(real[link.ours]):  # No layer of the quantized model is to blame.
                what = f"the float model's output '{printable(name)}'"
                raise Error(f"sample {self._count}: {what} holds NaN")
            pair = real[link.ours], link.decode(held[link.theirs], real[link.ours])
            self._plain[index] += signal_and_noise(*pair)
            self._powers[index] += signal_and_noise(*(self._counted(link.ours, x) for x in pair))
        worst = np.argsort(-self._harms())[:_ALWAYS_TRIED]

        def measure(index: int) -> None:
            meter = self._meters[index]
            damaged, noise = meter.measure(real, held)
            is_due = (
                self._count < _FULL_SAMPLES or index in worst or noise > 4 * self._largest[index]
            )
            if is_due and noise > _NEGLIGIBLE * meter.loss.own[0] / (self._count + 1):
                self._caused[index] += self._follow(meter, real, damaged)
                self._followed[index] += noise
                self._largest[index] = max(noise, self._largest[index])

        # Those that are surely followed take longest, so they go first.
        order = sorted(range(len(self._meters)), key=lambda index: index not in worst)
        at_once(measure, order)
        self._count += 1

    def _follow(self, meter: Meter, real: Values, damaged: Array) -> list[float]:
        """The noise in each output of the float model, if this layer alone is quantized."""
        start, outputs = meter.link.ours, [link.ours for link in self._outputs.values()]
        try:
            got = Routine(self._ours.downstream(start), outputs)({**real, start: damaged})
        except Error:
            return [np.inf] * len(outputs)
        return [
            noise_between(self._counted(x, real[x]), self._counted(x, array))
            for x, array in zip(outputs, got, strict=True)
        ]

    def _counted(self, output: SSAValue, array: Array) -> Array:
        return array - array.mean(-1, keepdims=True) if output in self._centred else array

    def _harms(self) -> Array:
        """Each layer's relative noise in the worst output, for all samples so far."""
        signal, noise = np.maximum(self._powers[:, 0], 1e-300), self._powers[:, 1]
        worst = np.argmax(noise / signal)
        own = np.array([meter.loss.own[1] for meter in self._meters])
        growth = np.where(np.isfinite(own) & (self._followed > 0), own / self._followed, 1)
        return np.minimum(self._caused[:, worst] * growth / signal[worst], 1e30)

    def report(self) -> Comparison:
        harms = self._harms()
        for index, meter in enumerate(self._meters):
            others = np.delete(harms, index).sum() + _NEGLIGIBLE
            meter.loss.gain = float(10 * np.log10(1 + harms[index] / others))
        changed = [x.loss for x in self._meters if x.loss.own[1] > _NEGLIGIBLE * x.loss.own[0]]
        named = {x.loss.name for x in self._meters}
        unmatched = [label(op) for op in self._ours.products if label(op) not in named]
        outputs = dict(zip(self._outputs, self._plain, strict=True))
        counted = zip(self._outputs.items(), self._powers, strict=True)
        centred = {name: powers for (name, link), powers in counted if link.ours in self._centred}
        return Comparison(changed, outputs, centred, unmatched, self._count)


def compare(source: FuncOp, quantized: FuncOp, samples: Iterable[Values]) -> Comparison:
    # An iterable may refill the same buffers.
    copies = ({value: array.copy() for value, array in sample.items()} for sample in samples)
    study = None
    with np.errstate(all="ignore"):
        while batch := list(islice(copies, current_threads())):
            try:
                study = study or _Study(Graph(source), Graph(quantized), batch[0])
            except UnrelatedError as why:
                first = printable(position(source), 1000) or "the first"
                second = printable(position(quantized), 1000) or "the second model"
                raise Error(f"{second} is not a quantized form of {first}: {why}") from None
            runs = at_once(study.run, batch)
            while runs:
                study.add(*runs.pop(0))
        assert study, "a data set is never empty"
        return study.report()
