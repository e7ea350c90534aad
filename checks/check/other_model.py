"""Checking another compiler's version of the model, which qopt's interpreter runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.judging.allowances import USUAL, Allowances
from ...analysis.judging.layer import judge_layer
from ...analysis.judging.verdicts import Failed, Judgement, Meaningless
from ...analysis.layers.lowered import lowered_ops
from ...analysis.layers.split import Layer, Slice, Slicer, Values
from ...dialects.interfaces import HasGrids, Product
from ...dialects.locations import position, source_name
from ...dialects.onnx.constant import ConstantOp
from ...dialects.program import (
    FROM_TFLITE,
    Port,
    body_ops,
    entry,
    input_ports,
    output_ports,
    values_of,
)
from ...dialects.shared import Windowed
from ...dialects.tensors import dtype_of, is_signless, shape_of, takes_sign
from ...errors import Error
from ...formats.mlir.undefined import reads_undefined
from ...numerics.arrays import Array, compatible
from ...reports.borrowed import borrowed_ops
from ...text import printable
from ..diagnosis.reproduction import Way
from .directed import direct_layers, direct_model
from .file_bodies import file_logs
from .file_layers import FileLayers
from .file_values import FileValues
from .in_place import InPlace
from .loop import Attempt, check
from .matching import Match, Matcher, Pairs
from .pairing import Source, is_codes, kinds
from .report import Report
from .tally import Tally
from .whole_model import WholeModel

_OTHER = "; is it of another model?"


Load: TypeAlias = Callable[[Sequence[tuple[int, ...]]], ModuleOp]
"""Reads the other model for inputs of these shapes. Loops need sizes that are known."""


class Unreadable(Error):
    """The other model could not be read."""


def source_allowances(module: ModuleOp) -> Allowances:
    """A .tflite model may be computed in a file as it may in LiteRT."""
    if FROM_TFLITE not in module.attributes:
        return USUAL
    from ...analysis.litert_allowances import XNNPACK  # It imports every lowering.

    return XNNPACK


def check_file(
    module: ModuleOp,
    other: Load,
    name: str,
    samples: Iterable[Values],
    allowances: Allowances | None = None,
) -> Report:
    subject = OtherModel(module, other, name, allowances)
    tally = subject.check(samples, Tally(WholeModel(), lowered_ops(module)))
    subject.direct(tally)
    return file_report(module, name, tally)


def file_report(module: ModuleOp, name: str, tally: Tally) -> Report:
    ways = [Way(None, ["--against", name])]
    return Report.of([name], tally, ways=ways, borrowed=borrowed_ops(module))


class OtherModel(InPlace):
    """Layers merge where `other` has no value that stands for the result between them."""

    def __init__(
        self, module: ModuleOp, load: Load, name: str, allowances: Allowances | None = None
    ) -> None:
        super().__init__(entry(module), allowances or source_allowances(module))
        self._load, self._name = load, name
        self._source = Source(self.function, self.allowances)
        self.module: ModuleOp | None = None
        """The other model, as it was read for the latest sample."""
        self._file: FileValues | None = None
        self._failing: tuple[Layer, Values, str] | None = None
        """The layer at which the file failed, with its values and the reason."""
        self._spoiled = set[SSAValue]()
        """Wrong layers' results, and what keeps their grid."""
        self._alone: Callable[[], FileLayers] | None = None
        """The layers of the latest of the user's samples."""
        self.counterparts: dict[SSAValue, Slice] = {}
        """For each layer's result, the file's ops that computed it on the latest sample."""

    def check(self, samples: Iterable[Values], tally: Tally) -> Tally:
        if tally.whole:
            tally.whole.trace = "file"
        check(self, samples, tally)
        return tally

    def direct(self, tally: Tally) -> None:
        def watch(values: Values) -> Sequence[tuple[Layer, Array]]:
            self.run_whole(values)
            return self.watch(values)

        alone = self._alone and self._alone()
        direct_model(self.function, watch, tally)
        if alone and not tally.first_wrong:
            direct_layers(alone, tally, alone.vectors)

    def _read(self, values: Values) -> None:
        ours, name = self.function, self._name
        try:
            self.module = self._load([values[argument].shape for argument in ours.args])
            self._other = entry(self.module)
        except Error as error:
            raise Unreadable(*error.args) from None
        self._arguments = _pair_ports(input_ports(ours), input_ports(self._other), name, "input")
        self._results = _pair_ports(output_ports(ours), output_ports(self._other), name, "output")
        # Elsewhere, a value with moved axes would only hide a wrong or a dropped Transpose.
        self._moves_axes = any(isinstance(op, Windowed) for op in body_ops(ours)) or any(
            map(is_signless, values_of(self._other))
        )

    def _fits(self, values: Values) -> bool:
        return all(compatible(values[x].shape, shape_of(theirs)) for x, theirs in self._arguments)

    def run_whole(self, values: Values) -> list[Array]:
        if not self.is_on_made_up_input:
            self._alone = None  # It holds all the values of a run.
        if self.module is None or not self._fits(values):
            self._read(values)
        if not self._fits(values):
            raise Error(f"{self._name}: its inputs have fixed shapes, which a sample's do not fit")
        given = {theirs: values[ours].view(dtype_of(theirs)) for ours, theirs in self._arguments}
        self._file = FileValues(self._other, given, self._moves_axes)
        if self._file.failure:
            op, reason = self._file.failure
            if reads_undefined(op):
                raise Meaningless(f"{position(op)}: {source_name(op)}")
            raise Failed(reason)
        return [self._file.arrays[theirs].view(dtype_of(ours)) for ours, theirs in self._results]

    def watch(self, values: Values) -> Sequence[tuple[Layer, Array]]:
        file, self._file = self._file, None
        assert file
        matcher = Matcher(self._source, file, self._arguments, self._results)
        matches = matcher.matches()
        self._spoiled.clear()
        self._record(matches)
        pairs = ((x.layer.source, self.counterparts[x.layer.source.output]) for x in matches)
        self.logs = file_logs(pairs, matcher.pairing.seen, file.arrays)
        if not self.is_on_made_up_input:
            self._alone = partial(FileLayers, self.function, self._other, matcher.pairing, matches)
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

    def attempts(self, layer: Layer, written: Values) -> Iterator[Attempt]:
        if self._failing and layer is self._failing[0]:
            yield Attempt(0, partial(_fail, self._failing[2]), partial(judge_layer, layer, written))
            return
        for attempt in super().attempts(layer, written):
            yield replace(attempt, judge=partial(self._judge, layer, attempt))

    def _judge(self, layer: Layer, attempt: Attempt, got: Array) -> tuple[Judgement, Array]:
        """A wrong scale or zero point is one fault, though both a writer and its readers use it."""
        judgement, expected = attempt.judge(got)
        if layer.source.output not in self.counterparts:  # It lies in a body.
            return judgement, expected
        ours, theirs = layer.source, self.counterparts[layer.source.output]
        spoiled = list(filter(is_codes, self._spoiled.intersection(ours.inputs)))
        if judgement.verdict != "wrong":
            if spoiled and not any(isinstance(op, Product) for op in ours.ops):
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
    """The constants that the slice's ops take as the scale or the zero point of `codes`."""
    grids = (grid for op in piece.ops if isinstance(op, HasGrids) for grid in op.grids().values())
    owners = (
        x.owner for grid in grids if grid.codes and grid.tensor is codes for x in grid.operands
    )
    return {op.value.tobytes() for op in owners if isinstance(op, ConstantOp)}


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
