"""Shrinking a wrong layer to the fewest channels and pixels that still fail, and writing it out."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from .. import formats
from ..dialects.locations import printable
from ..dialects.onnx.constant import ConstantOp
from ..dialects.program import Port, build_function
from ..dialects.tensors import tensor_type
from ..errors import Error
from ..formats.output import write_bytes, write_text
from ..formats.tensor_files import write_npz
from ..numerics.arrays import Array
from .against import judge_module
from .causes import Cause, find_cause, result_of, with_cause, wrong_elements
from .evidence import Evidence
from .peers import PeerFailure
from .reduce_crop import Box, Cropper

Rerun: TypeAlias = Callable[[ModuleOp, dict[str, Array]], Array]
"""Runs the judged side on a layer."""

_MOST_RERUNS = 40
_SCRIPT = "reproduce.sh"
_HEADER = "#!/bin/sh\n# Written by qopt check --reduce. Exits with 1 while the fault is there.\n"


class _Search:
    """Holds the smallest box so far that fails in the same way."""

    def __init__(self, evidence: Evidence, cause: Cause | None, rerun: Rerun | None) -> None:
        self.evidence, self._cause, self._rerun = evidence, cause, rerun
        self._cropper = Cropper(evidence.module, evidence.inputs)
        self._box = self._cropper.whole
        self._tried, self._reruns = {self._box}, 0

    def run(self) -> Evidence:
        anchors = self._anchors()
        # One channel is per-tensor, so a fault of per-channel layers needs two.
        for width in (1, 2):
            if any(self._accepts(self._around(anchor, width)) for anchor in anchors):
                break
        while sum(self._shrink(axis) for axis in range(len(self._box))):
            pass
        return self.evidence

    def _anchors(self) -> list[tuple[int, ...]]:
        """The first wrong element, and the one that is furthest off."""
        evidence, wrong = self.evidence, wrong_elements(self.evidence)
        distance = np.abs(evidence.got.astype(np.float64) - evidence.expected.astype(np.float64))
        measures = wrong, np.where(wrong, distance, 0)
        return [self._cropper.place(int(measure.argmax())) for measure in measures]

    def _around(self, place: tuple[int, ...], width: int) -> Box:
        spans = zip(self._box, place, strict=False)
        near = [span[max(min(at, len(span) - width), 0) :][:width] for span, at in spans]
        return (*near, *self._box[len(place) :])

    def _shrink(self, axis: int) -> bool:
        before = self._box
        while any(
            self._accepts((*self._box[:axis], span, *self._box[axis + 1 :]))
            for span in _smaller(self._box[axis])
        ):
            pass
        return self._box != before

    def _accepts(self, box: Box) -> bool:
        if box in self._tried or self._reruns == _MOST_RERUNS:
            return False
        self._tried.add(box)
        with suppress(Error, PeerFailure):
            if small := self._failure(*self._cropper.crop(box)):
                self._box, self.evidence = box, small
                return True
        return False

    def _failure(self, module: ModuleOp, inputs: dict[str, Array]) -> Evidence | None:
        small = None
        if self._cause:  # Its imitation rules most boxes out, at no cost to the judged side.
            faulty = with_cause(self._cause, module, inputs)
            if not (faulty and (small := _if_wrong(module, inputs, result_of(faulty, inputs)))):
                return None
        if self._rerun:
            self._reruns += 1
            small = _if_wrong(module, inputs, self._rerun(module, inputs))
        if small and self._cause and getattr(find_cause(small), "id", None) != self._cause.id:
            return None
        return small


def _if_wrong(module: ModuleOp, inputs: dict[str, Array], got: Array) -> Evidence | None:
    judgement, expected = judge_module(module, inputs, got)
    return Evidence(module, inputs, got, expected) if judgement.verdict == "wrong" else None


def _smaller(span: range) -> Iterator[range]:
    """Either half, then ever less cut from either end. Even cuts keep neighbours paired."""
    size = len(span)
    cuts = [size // parts // 2 * 2 for parts in (2, 4, 8)]
    for cut in dict.fromkeys([*cuts, 2, 1]):
        if 0 < cut < size:
            yield from (span[:-cut], span[cut:])


def shrink(evidence: Evidence, rerun: Rerun | None) -> Evidence:
    """The smallest layer found that is wrong for the same cause, or else `evidence` itself."""
    cause = find_cause(evidence)
    if not (cause or rerun) or evidence.got.shape != evidence.expected.shape:
        return evidence
    with np.errstate(all="ignore"):
        return _Search(evidence, cause, rerun).run()


def write_reproducer(
    evidence: Evidence, rerun: Rerun | None, flags: Sequence[str], folder: str | os.PathLike[str]
) -> str:
    """Shrink the layer and write it to `folder`. Gives the command that shows the fault.

    `flags` select the side that `rerun` runs. Without `rerun`, a module stands in for that side:
    the layer with its cause put in, or else the recorded output.
    """
    small = shrink(evidence, rerun)
    cause = find_cause(small)
    try:
        model, modules = "model.onnx", {"model.onnx": _serialized(small.module, "onnx")}
    except Error:  # PyTorch's fused ops have no spelling in ONNX.
        model, modules = "model.mlir", {"model.mlir": _serialized(small.module, "mlir")}
    arguments: list[str | Path] = [Path(model), "--input", Path("inputs.npz")]
    if rerun:
        arguments += flags
    else:
        faulty = cause and with_cause(cause, small.module, small.inputs)
        name = "faulty.mlir" if faulty else "recorded.mlir"
        modules[name] = _serialized(faulty or _returning(small.got, small.inputs), "mlir")
        arguments += ["--against", Path(name)]
    tensors = {"inputs.npz": small.inputs, "expected.npz": {"y": small.expected}}
    tensors["got.npz"] = {"y": small.got}

    folder, names = Path(folder), [*modules, *tensors, _SCRIPT]
    _claim(folder, names)
    words = [f'"$here"/{a}' if isinstance(a, Path) else shlex.quote(a) for a in arguments]
    why = f"{cause.id}: {cause.explanation}" if cause else "unknown"
    with write_text(folder / _SCRIPT) as script:
        script.write(f"{_HEADER}# Files: {' '.join(names)}\n# Cause: {printable(why, 400)}\n")
        script.write(f'here=$(dirname -- "$0")\nexec qopt check {" ".join(words)} "$@"\n')
    for name, data in modules.items():
        with write_bytes(folder / name) as stream:
            stream.write(data)
    for name, arrays in tensors.items():
        write_npz(str(folder / name), arrays)
    prefix = os.path.join(os.curdir, folder) if str(folder).startswith("-") else str(folder)
    paths = [os.path.join(prefix, a) if isinstance(a, Path) else a for a in arguments]
    return shlex.join(["qopt", "check", *paths])


def _serialized(module: ModuleOp, format: str) -> bytes:
    formats.write(module, stream := BytesIO(), format)
    return stream.getvalue()


def _returning(result: Array, inputs: dict[str, Array]) -> ModuleOp:
    constant = ConstantOp.of([], value=result)
    body = Block([constant], arg_types=[tensor_type(x.shape, x.dtype) for x in inputs.values()])
    ports = [Port(*port) for port in zip(inputs, body.args, strict=True)]
    return ModuleOp([build_function("main", body, ports, [Port("y", constant.result)])])


def _claim(folder: Path, names: list[str]) -> None:
    """Only the files that an earlier reproducer lists as its own may be replaced."""
    shown = printable(str(folder), 1000)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        script = folder / _SCRIPT
        text = script.read_text("utf-8", "replace") if script.is_file() else ""
    except OSError as error:
        raise Error(f"{shown}: cannot write: {error.strerror}") from None
    listed = text.removeprefix(_HEADER).partition("\n")[0] if text.startswith(_HEADER) else ""
    for name in names:
        if os.path.lexists(folder / name) and name not in listed.split():
            raise Error(f"{shown}: {name} is there already, and is no part of a reproducer")
