"""Writing out the inputs on which a layer differs, with the layer as a model of its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ... import formats
from ...errors import Error
from ...formats.data.tensors import write_npz
from ...text import printable
from ..layers.extract import cut_out
from ..layers.split import Slice, Values


@dataclass(frozen=True)
class Witness:
    piece: Slice
    inputs: Values
    steps: float | None
    """The largest difference that running it gave, if the result is codes."""


def write_witnesses(folder: Path, found: Sequence[tuple[int, str, Witness]]) -> list[Path]:
    """Each in a folder named after the layer's position and name."""
    written: list[Path] = []
    for index, name, witness in found:
        written.append(
            path := folder / f"{index:03}-{re.sub(r'[^A-Za-z0-9.]+', '_', name).strip('_.')[-80:]}"
        )
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"{printable(str(path), 1000)}: cannot write: {error.strerror}") from None
        module, inputs = cut_out(witness.piece, witness.inputs)
        write_npz(str(path / "inputs.npz"), inputs)
        try:
            formats.save(module, path / "model.onnx")
        except Error:  # PyTorch's fused ops and most of qint have no spelling in ONNX.
            formats.save(module, path / "model.mlir")
    return written
