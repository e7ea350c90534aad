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

from ... import formats
from ...dialects.locations import printable
from ...dialects.onnx.constant import ConstantOp
from ...dialects.program import Port, build_function
from ...dialects.tensors import tensor_type
from ...errors import Error
from ...formats.output import write_bytes, write_text
from ...formats.tensor_files import write_npz
from ...numerics.arrays import Array
from ..check.runtime import judge_module
from ..layers.extract import Evidence
from ..peers.process import PeerFailure
from .causes import Cause, find_cause, result_of, with_cause, wrong_elements
from .crop import Box, Cropper

Rerun: TypeAlias = Callable[[ModuleOp, dict[str, Array]], Array]
"""Runs the judged side on a layer."""

_MOST_RERUNS = 40
_SCRIPT = "reproduce.sh"
_HEADER = "#!/bin/sh\n# Written by qopt check --reduce. Exits with 1 while the fault is there.\n"


class _Search:
    """Holds the smallest layer so far that fails in the same way."""

    def __init__(self, evidence: Evidence, cause: Cause | None, rerun: Rerun | None) -> None:
        self._evidence, self._cause, self._rerun = evidence, cause, rerun
        self._cropper = Cropper(evidence.module, evidence.inputs)
        self._tried, self._reruns = set[Box](), 0

    def run(self) -> Evidence:
        whole = self._cropper.whole
        start = next(filter(self._accepts, self._guesses()), whole)
        _descend(start, range(len(whole)), self._accepts)
        return self._evidence

    def _guesses(self) -> Iterator[Box]:
        """The first wrong element and the one furthest off, first with as few terms as may do."""
        evidence, wrong = self._evidence, wrong_elements(self._evidence)
        distance = np.abs(evidence.got.astype(np.float64) - evidence.expected.astype(np.float64))
        summed = range(self._cropper.first_summed, len(self._cropper.whole))
        for measure in (wrong, np.where(wrong, distance, 0)):
            # One channel is per-tensor, so a fault of per-channel layers needs two.
            boxes = [self._cropper.around(int(measure.argmax()), count, 1) for count in (1, 2)]
            yield from (_descend(box, summed, self._predicted) for box in boxes)
            yield from boxes

    def _predicted(self, box: Box) -> Evidence | None:
        """The failure that the cause predicts. It costs the judged side no run."""
        with suppress(Error):
            module, inputs = self._cropper.crop(box)
            if self._cause and (faulty := with_cause(self._cause, module, inputs)):
                return _if_wrong(module, inputs, result_of(faulty, inputs))
        return None

    def _accepts(self, box: Box) -> bool:
        if box in self._tried or self._reruns == _MOST_RERUNS:
            return False
        self._tried.add(box)
        if not (small := self._cause and self._predicted(box)) and self._cause:
            return False
        if self._rerun:
            try:
                module, inputs = self._cropper.crop(box)
                self._reruns += 1
                small = _if_wrong(module, inputs, self._rerun(module, inputs))
            except (Error, PeerFailure):
                return False
        if not small or (self._cause and getattr(find_cause(small), "id", "") != self._cause.id):
            return False
        self._evidence = small
        return True


def _descend(box: Box, axes: range, fails: Callable[[Box], object]) -> Box:
    """Cut these axes down, until no cut leaves a box that `fails`."""
    before = None
    while box != before:
        before = box
        for axis in axes:
            while smaller := next(filter(fails, _cuts(box, axis)), None):
                box = smaller
    return box


def _if_wrong(module: ModuleOp, inputs: dict[str, Array], got: Array) -> Evidence | None:
    judgement, expected = judge_module(module, inputs, got)
    return Evidence(module, inputs, got, expected) if judgement.verdict == "wrong" else None


def _cuts(box: Box, axis: int) -> Iterator[Box]:
    """Either half, then ever less cut from either end. Even cuts keep neighbours paired."""
    span = box[axis]
    for cut in dict.fromkeys([*(len(span) // parts // 2 * 2 for parts in (2, 4, 8)), 2, 1]):
        for rest in (span[:-cut], span[cut:]) if 0 < cut < len(span) else ():
            yield (*box[:axis], rest, *box[axis + 1 :])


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
