"""Checking another compiler's version of the model, which qopt's interpreter runs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects.onnx.constant import ConstantOp
from ...dialects.program import Port, body_ops, entry, input_ports, output_ports, values_of
from ...dialects.shared import Windowed
from ...dialects.tensors import dtype_of
from ...dialects.traits import Product
from ...errors import Error
from ...numerics.arrays import Array, compatible
from ...text import printable
from ..diagnosis.reproduction import Way
from ..judging.layer import judge_layer
from ..judging.verdicts import Failed, Judgement
from ..layers.lowered import lowered_ops
from ..layers.split import Layer, Slice, Slicer, Values
from ..report.borrowed import borrowed_ops
from ..report.results import Tally
from ..report.text import Report
from ..report.whole_model import WholeModel
from .file_values import FileValues
from .in_place import InPlace
from .loop import Attempt, check
from .matching import Match, Matcher, Pairs
from .pairing import Source, is_codes, kinds
from .views import is_signless, takes_sign

_OTHER = "; is it of another model?"


def check_file(module: ModuleOp, other: ModuleOp, name: str, samples: Iterable[Values]) -> Report:
    tally = OtherModel(module, other, name).check(samples, Tally(WholeModel(), lowered_ops(module)))
    return file_report(module, name, tally)


def file_report(module: ModuleOp, name: str, tally: Tally) -> Report:
    ways = [Way(None, ["--against", name])]
    return Report([name], tally, ways=ways, borrowed=borrowed_ops(module))


class OtherModel(InPlace):
    """Layers merge where `other` has no value that stands for the result between them."""

    def __init__(self, module: ModuleOp, other: ModuleOp, name: str) -> None:
        super().__init__(entry(module))
        ours, self._other = self.function, entry(other)
        self._arguments = _pair_ports(input_ports(ours), input_ports(self._other), name, "input")
        self._results = _pair_ports(output_ports(ours), output_ports(self._other), name, "output")
        self._source = Source(ours)
        # Elsewhere, a value with moved axes would only hide a wrong or a dropped Transpose.
        self._moves_axes = any(isinstance(op, Windowed) for op in body_ops(ours)) or any(
            map(is_signless, values_of(self._other))
        )
        self._file: FileValues | None = None
        self._failing: tuple[Layer, Values, str] | None = None
        """The layer at which the file failed, with its values and the reason."""
        self._spoiled = set[SSAValue]()
        """Wrong layers' results, and what keeps their grid."""
        self._merged: dict[SSAValue, int] = {}
        self.counterparts: dict[SSAValue, Slice] = {}
        """For each layer's result, the file's ops that computed it on the latest sample."""

    def check(self, samples: Iterable[Values], tally: Tally) -> Tally:
        check(self, samples, tally)
        for output, count in self._merged.items():
            tally.layers[output].merged = count
        return tally

    def run_whole(self, values: Values) -> list[Array]:
        given = {theirs: values[ours].view(dtype_of(theirs)) for ours, theirs in self._arguments}
        self._file = FileValues(self._other, given, self._moves_axes)
        if self._file.failure:
            raise Failed(self._file.failure[1])
        return [self._file.arrays[theirs].view(dtype_of(ours)) for ours, theirs in self._results]

    def watch(self, values: Values) -> Sequence[tuple[Layer, Array]]:
        file, self._file = self._file, None
        assert file
        matcher = Matcher(self._source, file, self._arguments, self._results)
        matches = matcher.matches()
        self._spoiled.clear()
        self._record(matches)
        self._failing = None
        if file.failure and (stranded := matcher.stranded()):
            op, reason = file.failure
            alike = (x for x in stranded if op.name in kinds(self._source.ops(x)))
            layer = matcher.pairing.window(next(alike, stranded[0]).source.output)
            with suppress(Error):
                self._failing = layer, layer.source.trace(matcher.pairing.seen), reason
        return [(match.layer, match.got) for match in matches]

    def layers(self, values: Values, own_results: Values) -> Iterator[tuple[Layer, Values]]:
        yield from super().layers(values, own_results)
        if self._failing and not self._spoiled:  # Otherwise a wrong layer may be why it fails.
            yield self._failing[:2]

    def _record(self, matches: list[Match]) -> None:
        cuts = {theirs: ours for ours, theirs in self._arguments}
        slicer, known = Slicer(self._other, cuts), set(cuts.values())
        for match in matches:
            output = match.layer.source.output
            self.counterparts[output] = slicer.slice(match.theirs, known)
            cuts.setdefault(match.theirs, output)
            known.add(output)
            ends = (set(op.results) & self._source.layers.keys() for op in match.layer.source.ops)
            if (count := sum(map(bool, ends))) > 1:
                self._merged[output] = count

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        if self._failing and layer is self._failing[0]:
            yield Attempt(0, partial(_fail, self._failing[2]), partial(judge_layer, layer, written))
            return
        for attempt in super().attempts(layer, written):
            yield replace(attempt, judge=partial(self._judge, layer, attempt))

    def _judge(self, layer: Layer, attempt: Attempt, got: Array) -> tuple[Judgement, Array]:
        """A wrong scale or zero point is one fault, though both a writer and its readers use it."""
        judgement, expected = attempt.judge(got)
        ours, theirs = layer.source, self.counterparts[layer.source.output]
        spoiled = list(filter(is_codes, self._spoiled.intersection(ours.inputs)))
        if judgement.verdict != "wrong":
            if spoiled and not any(op.has_trait(Product) for op in ours.ops):
                self._spoiled.add(ours.output)
        elif any(_reads_on_another_grid(ours, theirs, codes) for codes in spoiled):
            detail = "it reads a wrong layer's codes, with another scale or zero point"
            judgement = replace(
                judgement, verdict="unjudged", index=None, detail=detail, wrong=None
            )
        else:
            self._spoiled.add(ours.output)
        return judgement, expected


def _fail(reason: str, _: Values) -> NoReturn:
    raise Failed(reason)


def _reads_on_another_grid(ours: Slice, theirs: Slice, codes: SSAValue) -> bool:
    """Also if the file's ops do not say which grid, or read a dropped layer's operand."""
    read = [value for value, source in theirs.inputs.items() if source is codes]
    return not read or _grids(ours, codes) != _grids(theirs, read[0])


def _grids(piece: Slice, codes: SSAValue) -> set[bytes]:
    """An op takes the scale and the zero point right after the codes."""
    found = set[bytes]()
    for op in piece.ops:
        if codes in op.operands:
            start = op.operands.index(codes) + 1
            owners = (value.owner for value in op.operands[start : start + 2])
            found.update(x.value.tobytes() for x in owners if isinstance(x, ConstantOp))
    return found


def _pair_ports(ours: list[Port], theirs: list[Port], name: str, role: str) -> Pairs:
    """By name if the names are the same, and otherwise by position."""
    if len(theirs) != len(ours):
        raise Error(f"{name}: it has {len(theirs)} {role}s, but the model has {len(ours)}{_OTHER}")
    if (by_name := {port.name: port for port in theirs}).keys() == {port.name for port in ours}:
        theirs = [by_name[port.name] for port in ours]
    for their, our in zip(theirs, ours, strict=True):
        if not takes_sign(their.value, our.dtype) or not compatible(their.shape, our.shape):
            raise Error(
                f"{name}: {role} '{printable(our.name)}' is {their.value.type} there, "
                f"but {our.value.type} in the model{_OTHER}"
            )
    return [(our.value, their.value) for their, our in zip(theirs, ours, strict=True)]
