"""The one loop of every check: take a sample, walk the layers, attempt each, and tally."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, Self, TypeAlias

import numpy as np
from xdsl.dialects.func import FuncOp

from ...dialects.onnx.borrowed import borrowed_in
from ...dialects.program import body_ops, output_ports
from ...errors import Error
from ...interpreter import Routine
from ...numerics.arrays import Array, compatible
from ...numerics.distance import Distance, distance, is_same
from ..judging.verdicts import Failed, Judgement, failed
from ..layers.split import Layer, Values
from ..peers.process import CannotAsk
from ..report.results import Tally
from ..report.whole_model import WholeModel

Run: TypeAlias = Callable[[Values], Array]


@dataclass(frozen=True)
class Attempt:
    """One way to compute one layer."""

    step: int
    """The index of the pass. A peer or a file is one step."""
    run: Run
    """Raises `Failed` for the judged side's fault, and `Error` if qopt cannot ask it."""
    judge: Callable[[Array], tuple[Judgement, Array]]
    """Also gives what was expected."""

    @classmethod
    def impossible(cls, reason: str) -> Self:
        """It leaves the layer `unjudged`."""

        def refuse(_: object) -> NoReturn:
            raise Error(reason)

        return cls(0, refuse, refuse)


class Subject(ABC):
    """What is being checked: qopt's passes, another runtime, or another compiler's file."""

    def __init__(self, function: FuncOp) -> None:
        self.function = function

    def run_whole(self, values: Values) -> list[Array]:
        """Its outputs for a new sample, if the tally has a whole model. Raises as a `Run` does."""
        raise NotImplementedError

    @abstractmethod
    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        """Each layer, with the values that it reads and those that it then defines as written."""

    @abstractmethod
    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]: ...

    def inherited(
        self, layer: Layer, run: Run, written: Values, got: Array, own_results: Values
    ) -> Distance | None:
        """The layer's error when it is fed the subject's own earlier results."""
        output, read = layer.source.output, layer.reads
        if all(v in own_results and is_same(own_results[v], written[v]) for v in read):
            own_results[output] = got
        else:  # An earlier layer may have given nothing, or something that this one cannot take.
            with suppress(KeyError, Error, Failed):
                own_results[output] = run(own_results)
        result, expected = own_results.get(output), written[output]
        if result is None or result.shape != expected.shape:
            return None
        return distance(result, expected)


def check(subject: Subject, samples: Iterable[Values], tally: Tally) -> None:
    with np.errstate(all="ignore"):
        for values in samples:
            tally.sample = dict(values)
            if tally.whole:
                _compare_whole(subject, tally.sample, tally.whole)
            own_results = dict(values)
            for layer, written in subject.layers(values, own_results):
                _judge_until_wrong(subject, layer, written, own_results, tally)
            tally.samples += 1


def _compare_whole(subject: Subject, values: Values, whole: WholeModel) -> None:
    ports = output_ports(subject.function)
    written = Routine(body_ops(subject.function), [port.value for port in ports])(values)
    try:
        for port, got, expected in zip(ports, subject.run_whole(values), written, strict=True):
            if got.shape != expected.shape:
                # A flipped tie or another draw may change a count, such as that of detections.
                if compatible(got.shape, port.shape) and borrowed_in(subject.function):
                    continue
                raise Failed(f"an output has shape {list(got.shape)}, not {list(expected.shape)}")
            whole.add(port.name, distance(got, expected))
    except Failed as failure:
        if not whole.failure:
            whole.failure, whole.wrong_on = str(failure), values
    except CannotAsk as error:
        whole.add_judgement(Judgement("unjudged", 0, detail=str(error)), values)


def _judge_until_wrong(
    subject: Subject, layer: Layer, written: Values, own_results: Values, tally: Tally
) -> None:
    judgements: dict[int, Judgement] = {}
    got = expected = written[layer.source.output]
    run: Run = layer.source.result
    for attempt in subject.attempts(layer, written):
        run = attempt.run
        try:
            got = run(written)
        except Failed as failure:
            got, judgement = None, failed(expected.size, failure)
        except Error as error:
            got, judgement = None, Judgement("unjudged", expected.size, detail=str(error))
        else:
            judgement, expected = attempt.judge(got)
        judgements[attempt.step] = judgement
        if judgement.verdict == "wrong":
            break
    inherited = None if got is None else subject.inherited(layer, run, written, got, own_results)
    tally.add(layer, written, judgements, got, expected, inherited)
