"""Checking another runtime: in place on the user's own model, or on layers cut out of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...analysis.judging.borrowed import unless_lent_by
from ...analysis.judging.layer import judge_layer, judge_module
from ...analysis.judging.verdicts import Failed, Judgement
from ...analysis.layers.cuts import layer_ends, layers_between
from ...analysis.layers.extract import cut_out
from ...analysis.layers.lowered import lowered_ops
from ...analysis.layers.split import Layer, Values, walk
from ...dialects.base import Op
from ...dialects.program import entry, input_ports, output_ports
from ...errors import Error
from ...numerics.arrays import Array
from ...peers.models import CannotAsk, Handover, PeerModel
from ...peers.peer import Peer
from ...reports.borrowed import borrowed_ops
from ..diagnosis.reproduction import Way
from .directed import direct_layers, direct_model
from .in_place import InPlace, attempt_in_place
from .loop import Attempt, Subject, check
from .optimizers import find_culprit
from .paths import Path
from .report import Report
from .tally import Culprit, Tally
from .watching import CannotWatch
from .whole_model import WholeModel


def check_peer(
    module: ModuleOp, peer: Peer, samples: Iterable[Values], isolate: bool = False
) -> Report:
    def rerun(module: ModuleOp, inputs: Mapping[str, Array], is_cut_out: bool = False) -> Array:
        with peer:
            return _result(peer, peer.hand_over(module, is_cut_out), inputs)

    def whole_model() -> tuple[PeerModel, dict[str, Array]]:
        values = tally.witness[1] if tally.witness else whole.wrong_on or {}
        return peer.hand_over(module).plain, _named(entry(module), values)

    whole = WholeModel(is_judged=not isolate)
    tally = Tally(whole, lowered_ops(module))
    with peer:
        subject = Isolated(module, peer) if isolate else Runtime(module, peer, whole, tally.lowered)
        check(subject, samples, tally)
        with np.errstate(all="ignore"):
            subject.direct(tally)
            tally.culprit = subject.culprit(tally)
    ways = [] if isolate else [Way(rerun, peer.flags, peer.format)]
    if tally.first_wrong is None or tally.first_wrong.merged <= 1:  # A window would be cut again.
        ways.append(Way(partial(rerun, is_cut_out=True), [*peer.flags, "--isolate"], peer.format))
    is_wrong = tally.witness or (whole.is_judged and whole.wrong_on is not None)
    return Report.of(
        [peer.name],
        tally,
        ways=ways,
        borrowed=borrowed_ops(module),
        whole_model=whole_model if is_wrong else None,
    )


def _named(function: FuncOp, values: Values) -> dict[str, Array]:
    return {port.name: values[port.value] for port in input_ports(function)}


def _run(
    peer: Peer, handover: Handover, inputs: Mapping[str, Array], disabled: Sequence[str] = ()
) -> dict[str, Array]:
    """A failure is the peer's fault only on the user's own model, or on a sound export."""
    try:
        return peer.run(handover.plain, inputs, disabled)
    except Failed:
        if excuse := handover.excuse(peer.run):
            raise CannotAsk(excuse) from None
        raise


def _result(
    peer: Peer, handover: Handover, inputs: Mapping[str, Array], disabled: Sequence[str] = ()
) -> Array:
    return next(iter(_run(peer, handover, inputs, disabled).values()))


def _is_right(judgement: Judgement) -> bool:
    return judgement.verdict in ("exact", "rounding")


def _impartial(attempt: Attempt, peer: Peer, layer: Layer, written: Values) -> Attempt:
    def judge(got: Array) -> tuple[Judgement, Array]:
        judgement, expected = attempt.judge(got)
        return unless_lent_by(peer.name, layer.source, written, judgement), expected

    return replace(attempt, judge=judge)


class Isolated(Subject):
    """Each layer is a model of its own, and is fed the reference's inputs."""

    def __init__(self, module: ModuleOp, peer: Peer) -> None:
        super().__init__(entry(module), peer.allowances)
        layers = layers_between(self.function, layer_ends(self.function))
        self._peer, self._layers = peer, [layer for layer in layers if layer.source.ops]
        self.handover = peer.hand_over(module)

    def run_whole(self, values: Values) -> list[Array]:
        outputs = _run(self._peer, self.handover, _named(self.function, values))
        return [outputs[port.name] for port in output_ports(self.function)]

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        return walk(self._layers, values, own_results)

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        def run(values: Values) -> Array:
            module, inputs = cut_out(layer.source, values)
            return _result(self._peer, self._peer.hand_over(module, is_cut_out=True), inputs)

        attempt = Attempt(0, run, partial(judge_layer, layer, written, allowances=self.allowances))
        yield _impartial(attempt, self._peer, layer, written)

    def direct(self, tally: Tally) -> None:
        direct_layers(self, tally)

    def culprit(self, tally: Tally) -> Culprit | None:
        if (evidence := tally.evidence) is None or self._peer.backend.switch is None:
            return None
        handover = self._peer.hand_over(evidence.module, is_cut_out=True)

        def is_right(disabled: Sequence[str]) -> bool:
            got = _result(self._peer, handover, evidence.inputs, disabled)
            judgement, _ = judge_module(evidence.module, evidence.inputs, got, self.allowances)
            return _is_right(judgement)

        return find_culprit(self._peer, handover.plain, is_right)


class _Watched(InPlace):
    """One sample, with the peer's own results. It needs the peer no more."""

    is_parallel = True

    def __init__(self, function: FuncOp, watched: list[tuple[Layer, Array]], peer: Peer) -> None:
        super().__init__(function, peer.allowances)
        self._watched, self._peer = watched, peer

    def watch(self, values: Values) -> list[tuple[Layer, Array]]:
        return self._watched

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        return (_impartial(x, self._peer, layer, written) for x in super().attempts(layer, written))


class Runtime(Subject):
    """Where the peer fails on the model or cannot be watched, its layers are cut out instead."""

    def __init__(self, module: ModuleOp, peer: Peer, whole: WholeModel, lowered: set[Op]) -> None:
        """The ops that qopt lowers on each path are added to `lowered`."""
        super().__init__(entry(module), peer.allowances)
        self._peer, self._whole, self._isolated = peer, whole, Isolated(module, peer)
        self._root = self._path = Path(self._isolated.handover, peer)
        self._paths, self._lowered = set[Path](), lowered
        self._outputs: dict[str, Array] | None = None
        self._is_watched, self._unwatched = False, ""
        self._known_windows: tuple[object, list[Layer]] = None, []
        self._models: list[tuple[Path, PeerModel] | None] = []
        """For each sample so far, what was watched."""

    def run_whole(self, values: Values) -> list[Array]:
        self._outputs = None
        outputs = self._isolated.run_whole(values)
        names = (port.name for port in output_ports(self.function))
        self._outputs = dict(zip(names, outputs, strict=True))
        return outputs

    def for_sample(self, values: Values) -> tuple[Subject, Values]:
        seen, self._unwatched = None, ""
        if self._outputs is not None:
            self._path = self._root.taken_by(values)
            try:
                seen = self._path.exposer.watch(_named(self.function, values), self._outputs)
            except CannotWatch as reason:
                self._unwatched = str(reason)
        self._is_watched = seen is not None
        if seen is None:
            self._models.append(None)
            return self, values
        path, values = self._path, self._path.own(values)
        if path not in self._paths:
            self._paths.add(path)
            self._lowered |= lowered_ops(path.module) if path is not self._root else set()
            seen = self._look_into_windows(values, seen)
        self._models.append((path, path.exposer.model))
        return _Watched(path.function, self._with_results(seen), self._peer), values

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        if self._unwatched and self._outputs is not None:
            self._judge_as_one_window(values, self._outputs, self._unwatched)
        return self._isolated.layers(values, own_results)

    def _with_results(self, seen: Values) -> list[tuple[Layer, Array]]:
        return [(layer, seen[layer.source.output]) for layer in self._windows(seen)]

    def _windows(self, cuts: Iterable[SSAValue]) -> list[Layer]:
        def counted(layer: Layer) -> Layer:
            merged = sum(any(x in self._path.ends for x in op.results) for op in layer.source.ops)
            return replace(layer, merged=merged)

        if self._known_windows[0] != (key := (self._path, set(cuts))):
            layers = layers_between(self._path.function, cuts)
            self._known_windows = key, list(map(counted, layers))
        return self._known_windows[1]

    def _look_into_windows(self, values: Values, seen: Values) -> Values:
        """Where a window is not right, watch more of it, so that the blame falls on fewer ops."""
        inside: set[SSAValue] = set()
        for layer in self._windows(seen):
            with suppress(Error):
                if layer.merged > 1 and not _is_right(
                    judgement := self._judge(layer, seen | values)
                ):
                    inside.update(result for op in layer.source.ops for result in op.results)
                    if judgement.verdict == "wrong":
                        break
        unseen = [x for x in self._path.exposer.candidates if x in inside and x not in seen]
        return self._path.exposer.add(unseen)

    def _judge_as_one_window(self, values: Values, outputs: dict[str, Array], why: str) -> None:
        seen = {port.value: outputs[port.name] for port in output_ports(self.function)} | values
        self._whole.unwatched = why
        for layer in layers_between(self.function, ()):
            with suppress(Error):  # It reads another output, which is wrong.
                judgement = self._judge(layer, seen)
                judgement = unless_lent_by(self._peer.name, layer.source, seen, judgement)
                self._whole.add_judgement(judgement, values)

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        return self._isolated.attempts(layer, written)

    def direct(self, tally: Tally) -> None:
        """In the way that the last sample was judged."""
        if not self._is_watched:
            self._isolated.direct(tally)
        elif self._path is self._root:
            direct_model(self.function, self._watch_again, tally)

    def _watch_again(self, values: Values) -> list[tuple[Layer, Array]]:
        """One run, of the model that the samples have shown to be watchable."""
        return self._with_results(self._seen(self._root.exposer.model, values))

    def _seen(self, model: PeerModel, values: Values, disabled: Sequence[str] = ()) -> Values:
        got = self._peer.run(model, _named(self.function, values), disabled)
        return {value: got[name] for name, value in model.outputs.items()}

    def culprit(self, tally: Tally) -> Culprit | None:
        peer, handover = self._peer, self._isolated.handover
        if self._whole.failure:
            inputs = _named(self.function, self._whole.wrong_on or {})
            return find_culprit(
                peer, handover.plain, lambda off: bool(peer.run(handover.plain, inputs, off))
            )
        if tally.first_wrong is None or tally.witness is None:
            return None
        if (watched := self._models[tally.first_wrong.sample]) is None:
            return self._isolated.culprit(tally)
        (path, model), (layer, sample) = watched, tally.witness

        def is_right(disabled: Sequence[str]) -> bool:
            seen = self._seen(model, sample, disabled) | path.own(sample)
            return _is_right(self._judge(layer, seen))

        return find_culprit(peer, model, is_right)

    def _judge(self, layer: Layer, seen: Values) -> Judgement:
        written, got = layer.source.trace(seen), seen[layer.source.output]
        return attempt_in_place(layer, written, got, seen, self.allowances).judge(got)[0]
