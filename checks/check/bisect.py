"""Searching another compiler's dumps for the first that is wrong. See docs/other-files.md.

Every dump is interpreted as it stands. Finishing it with that compiler would run later passes too.
"""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from io import StringIO

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.printer import Printer

from ...analysis.judging.verdicts import Verdict
from ...analysis.layers.lowered import lowered_ops
from ...analysis.layers.split import Slice, Values
from ...dialects.onnx.constant import ConstantOp
from ...dialects.program import all_ops
from ...errors import Error
from ...formats.mlir.pass_logs import CutShort, Dump, fingerprint, resources_of
from ...formats.mlir.reader import parse_text
from ...progress import counter
from .dump_search import DumpSearch
from .excerpts import excerpt, shortened
from .other_model import OtherModel, Unreadable, file_report
from .report import Report
from .tally import Tally
from .whole_model import WholeModel

_MOST_FAILURES = 64
"""After so many dumps that cannot be judged, the range of passes is left as it is."""
_BELOW_TENSORS = re.compile(
    r"flow\.dispatch|stream\.(tensor|async|cmd|executable)|hal\.executable(?!\.target)|vm\.(module|func)"
    r"|llvm\.func|memref\.(alloc|load)"
)
_BELOW = "it is below the level of tensors"


@dataclass(frozen=True)
class _Judged:
    verdict: Verdict
    tally: Tally
    counterparts: dict[SSAValue, Slice]


def check_dumps(
    module: ModuleOp,
    dumps: Sequence[Dump],
    name: str,
    samples: Callable[[], Iterable[Values]],
    quiet: bool,
) -> Report:
    with counter("searching", "dumps", quiet or not sys.stderr.isatty()) as shown:
        tally = _Search(module, dumps, name, samples, shown.update).run()
    return file_report(module, name, tally)


class _Search:
    def __init__(
        self,
        module: ModuleOp,
        dumps: Sequence[Dump],
        name: str,
        samples: Callable[[], Iterable[Values]],
        count_one: Callable[[], object],
    ) -> None:
        self._module, self._dumps, self._name = module, dumps, name
        self._samples, self._count_one = samples, count_one
        self._lowered = lowered_ops(module)
        self._by_content: dict[bytes, _Judged | str] = {}
        self._outcomes: dict[int, _Judged | str] = {}
        """For each dump that was tried, its judgement or the reason for having none."""
        self._refusals: dict[int, Error] = {}
        self._resources: str | None = None

    def run(self) -> Tally:
        last = self._first_decided(reversed(range(len(self._dumps))))
        result = DumpSearch(len(self._dumps))
        if last is not None and self._judged(last).verdict == "wrong":
            tally = self._blame(*self._bisect(-1, last), result)
        else:
            tally = self._no_blame(last, result)
        result.judged = sum(isinstance(x, _Judged) for x in self._by_content.values())
        for index, outcome in sorted(self._outcomes.items()):
            if not isinstance(outcome, _Judged) or outcome.verdict == "unjudged":
                reason = outcome if isinstance(outcome, str) else "some of its layers are unjudged"
                result.skipped.append((self._dumps[index].name, reason))
        tally.dumps = result
        return tally

    def _bisect(self, right: int, wrong: int) -> tuple[int, int]:
        """-1 stands for the model itself."""
        while True:
            middle = (right + wrong) / 2
            found = self._first_decided(
                sorted(range(right + 1, wrong), key=lambda i: abs(i - middle))
            )
            if found is None:
                return right, wrong
            right, wrong = (
                (right, found) if self._judged(found).verdict == "wrong" else (found, wrong)
            )

    def _blame(self, right: int, wrong: int, result: DumpSearch) -> Tally:
        found, other = self._judge(self._text(wrong), wrong, finds_causes=True)
        first = found.tally.first_wrong
        if right < 0 and not (first and first.cause) and _shares_no_weights(self._module, other):
            raise Error(
                f"{self._name}: it has none of the model's weights; is it of another model?"
            )
        previous = fingerprint(self._text(right)) if right >= 0 else b""
        for index in range(right + 1, wrong + 1):
            current = b"" if index in self._refusals else fingerprint(self._text(index))
            if not current or current != previous:  # Otherwise the pass changed nothing.
                result.suspects.append(self._dumps[index].name)
            previous = current
        result.suspects = list(dict.fromkeys(result.suspects))
        if found.tally.witness:
            layer = found.tally.witness[0].source
            inside = [value for op in layer.ops for value in op.results]

            def shown(index: int, counterparts: dict[SSAValue, Slice]) -> str:
                pieces = (counterparts[value] for value in inside if value in counterparts)
                return excerpt(self._text(index), [op for piece in pieces for op in piece.ops])

            result.after = shown(wrong, found.counterparts)
            result.before = shown(right, self._judged(right).counterparts) if right >= 0 else ""
            result.before = result.before or _printed(layer)
        return found.tally

    def _no_blame(self, last: int | None, result: DumpSearch) -> Tally:
        later = range(-1 if last is None else last, len(self._dumps))[1:]
        refusals = [self._refusals[index] for index in later if index in self._refusals]
        if refusals:
            raise refusals[0]
        judged = sorted(
            (i for i, x in self._outcomes.items() if isinstance(x, _Judged)), reverse=True
        )
        if not judged:
            reason = self._outcome(0)
            raise Error(f"{self._name}: none of its dumps can be run; the first: {reason}")
        if unrun := range(judged[0] + 1, len(self._dumps)):
            result.through = self._dumps[judged[0]].name
            result.is_incomplete = self._outcomes.get(unrun[0]) != _BELOW
        return self._judged(judged[0]).tally

    def _first_decided(self, order: Iterable[int]) -> int | None:
        """The first of these dumps that is either right or wrong."""
        for index in order:
            failures = sum(isinstance(x, str) and x != _BELOW for x in self._by_content.values())
            if failures >= _MOST_FAILURES and index not in self._outcomes:
                return None
            outcome = self._outcome(index)
            if isinstance(outcome, _Judged) and outcome.verdict != "unjudged":
                return index
        return None

    def _judged(self, index: int) -> _Judged:
        outcome = self._outcomes[index]
        assert isinstance(outcome, _Judged)
        return outcome

    def _outcome(self, index: int) -> _Judged | str:
        if index not in self._outcomes:
            try:
                text = self._text(index)
                if (key := fingerprint(text)) not in self._by_content:
                    self._by_content[key] = self._try(text, index)
                self._outcomes[index] = self._by_content[key]
            except CutShort as error:
                self._refusals[index], self._outcomes[index] = error, "it is cut short"
        return self._outcomes[index]

    def _try(self, text: str, index: int) -> _Judged | str:
        if _BELOW_TENSORS.search(text):
            return _BELOW
        self._count_one()
        place = self._dumps[index].place
        try:
            return self._judge(text, index, finds_causes=False)[0]
        except Unreadable as error:
            return re.sub(rf"{re.escape(place)}(:\d+)*(: )?", "", str(error))

    def _judge(self, text: str, index: int, finds_causes: bool) -> tuple[_Judged, ModuleOp]:
        place = self._dumps[index].place
        subject = OtherModel(self._module, lambda x: parse_text(text, place, shapes=x), place)
        tally = subject.check(self._samples(), Tally(WholeModel(), self._lowered, finds_causes))
        assert subject.module
        verdict = Report.of([], tally, ways=[]).verdict
        return _Judged(verdict, tally, subject.counterparts), subject.module

    def _text(self, index: int) -> str:
        """A function's dump has no weights of its own, but names those of the module."""
        text = self._dumps[index].text()
        if "dense_resource<" in text and not resources_of(text):
            if self._resources is None:
                self._resources = next(
                    filter(None, (resources_of(x.read()) for x in self._dumps)), ""
                )
            text += self._resources
        return text


def _shares_no_weights(module: ModuleOp, other: ModuleOp) -> bool:
    """Passes move and retype weights, but seldom change how many there are or what they sum to."""

    def weights(module: ModuleOp) -> set[tuple[int, float]]:
        arrays = (op.value for op in all_ops(module) if isinstance(op, ConstantOp))
        large = (x.view(np.uint8) if x.itemsize == 1 else x for x in arrays if x.size >= 8)
        return {(x.size, float(np.sort(x, None).sum(dtype=np.float64))) for x in large}

    ours = weights(module)
    return bool(ours) and ours.isdisjoint(weights(other))


def _printed(piece: Slice) -> str:
    """The source's own ops, where no dump before is right."""
    printer = Printer(stream := StringIO())
    for op in piece.ops:
        if not isinstance(op, ConstantOp) or op.value.size <= 100:
            printer.print_op(op)
            printer.print_string("\n")
    return shortened(stream.getvalue().splitlines())
