"""How close a quantized model's outputs are to the float model's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.scores import centred, score_outputs
from ...dialects.program import entry, output_ports
from ...interpreter import Interpreter
from ...interpreter.execution import in_order, per_thread
from ...numerics.arrays import Array, is_float
from ...numerics.distance import Powers, decibels, powers

Run = Callable[[list[Array]], list[Array]]
_REMEMBERED_BYTES = 2**29


@dataclass
class Scores:
    """The damage to an output whose last axis may hold a score for each class or token."""

    are_probabilities: bool
    rows: int = 0
    agreeing: int = 0
    total_divergence: float = 0
    centred: Powers = field(default_factory=Powers)
    """Signal and noise without each row's mean, which a softmax ignores."""

    @property
    def divergence(self) -> float:
        """Kullback-Leibler, in nats for each row. Perplexity grows by about its exponential."""
        return self.total_divergence / self.rows

    def update(self, expected: Array, got: Array) -> None:
        if expected.shape != got.shape or not expected.size or expected.shape[-1] < 2:
            return
        with np.errstate(all="ignore"):
            p, q = (self._log_probabilities(x) for x in (expected, got))
            self.total_divergence += float(np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum())
            p, q = (np.where(np.isfinite(p), x, 0) for x in (p, q))
            self.centred += powers(centred(p), centred(q))
        self.rows += expected.size // expected.shape[-1]
        self.agreeing += int((expected.argmax(-1) == got.argmax(-1)).sum())

    def _log_probabilities(self, scores: Array) -> Array:
        scores = scores.astype(np.float64)
        if self.are_probabilities:
            return np.log(np.maximum(scores, 1e-30))
        scores -= scores.max(-1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


@dataclass
class Fidelity:
    """Of the outputs, on some samples."""

    powers: Array
    """Signal and noise, by sample and output."""
    names: list[str]
    scores: dict[str, Scores]
    values: int
    """How many numbers the smallest output's figure rests on."""

    @property
    def by_output(self) -> dict[str, float]:
        return {n: decibels(*p) for n, p in zip(self.names, self.powers.sum(0), strict=True)}

    @property
    def sqnr(self) -> float:
        """Of the worst output."""
        return worst_sqnr(self.powers.sum(0))


def worst_sqnr(by_output: Array) -> float:
    return min((decibels(*pair) for pair in by_output), default=math.inf)


def runner(module: ModuleOp) -> Run:
    interpreter = per_thread(lambda: Interpreter(module))
    return lambda arguments: list(interpreter().run(arguments).values())


class Reference:
    """The float model and the samples. It judges the float outputs, or all if there are none."""

    def __init__(self, module: ModuleOp, samples: Callable[[], Iterable[list[Array]]]) -> None:
        self.samples, self._run = samples, runner(module)
        ports = [*enumerate(output_ports(entry(module)))]
        self._ports = {i: port for i, port in ports if is_float(port.dtype)} or dict(ports)
        self._kinds = score_outputs(entry(module))
        self._outputs: dict[int, list[Array]] = {}
        self._bytes = 0

    def _expected(self, index: int, arguments: list[Array]) -> list[Array]:
        if index in self._outputs:
            return self._outputs[index]
        outputs = self._run(arguments)
        if self._bytes < _REMEMBERED_BYTES:
            self._outputs[index] = outputs
            self._bytes += sum(array.nbytes for array in outputs)
        return outputs

    def _pairs(
        self, run: Run, samples: Iterable[tuple[int, list[Array]]]
    ) -> Iterator[list[tuple[Array, Array]]]:
        def pair(sample: tuple[int, list[Array]]) -> list[tuple[Array, Array]]:
            expected, got = self._expected(*sample), run(sample[1])
            return [(expected[i], got[i]) for i in self._ports]

        return in_order(pair, samples, ahead=1)

    def powers(self, run: Run, samples: Iterable[tuple[int, list[Array]]]) -> Iterator[Array]:
        """For each numbered sample, the signal and the noise of each output."""
        return map(_powers, self._pairs(run, samples))

    def measure(self, module: ModuleOp) -> Fidelity:
        """On all the samples."""
        names = [port.name for port in self._ports.values()]
        kinds = [self._kinds.get(port.value) for port in self._ports.values()]
        scores = [Scores(kind == "probabilities") if kind else None for kind in kinds]
        found: list[Array] = []
        sizes = np.zeros(len(names), int)
        for pairs in self._pairs(runner(module), enumerate(self.samples())):
            found.append(_powers(pairs))
            sizes += [expected.size for expected, _ in pairs]
            for pair, tally in zip(pairs, scores, strict=True):
                if tally:
                    tally.update(*pair)
        counted = {name: x for name, x in zip(names, scores, strict=True) if x and x.rows}
        return Fidelity(np.array(found), names, counted, int(min(sizes, default=0)))


def _powers(pairs: Sequence[tuple[Array, Array]]) -> Array:
    return np.array([powers(*pair) for pair in pairs], float).reshape(-1, 2)
