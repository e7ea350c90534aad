"""A module as a peer gets it: the user's own ONNX model if there is one, and else qopt's export."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects.program import entry, input_ports, output_ports
from ..formats.files import temporary_folder
from ..formats.tflite.places import Place
from ..numerics.arrays import Array
from ..text import printable
from .data_file import DATA_NAME, DataFile
from .worker import FILES


@dataclass(frozen=True)
class PeerModel:
    data: bytes
    inputs: dict[str, SSAValue]
    outputs: dict[str, SSAValue]
    watched: tuple[str, ...] = ()
    """The outputs that were added."""
    is_cut_out: bool = False
    external: DataFile | None = None
    """The weights, if `data` cannot hold them."""
    places: Mapping[SSAValue, Place] | None = None
    """Where the inputs and outputs are, if it is a .tflite file."""

    @property
    def file(self) -> str:
        return FILES[0] if self.places is None else "model.tflite"

    def key(self, name: str, value: SSAValue) -> str:
        """What the peer calls an input or output. Names in a .tflite file may repeat or lack."""
        return name if self.places is None else str(self.places[value].tensor)

    def order(self, value: SSAValue) -> tuple[int, ...]:
        """How to transpose the peer's array to give the value, if at all."""
        return () if self.places is None else self.places[value].order

    def feeds(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return dict(inputs) if self.places is None else self.as_given(self.inputs, inputs)

    def as_given(
        self, ports: Mapping[str, SSAValue], arrays: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The ports' arrays under the peer's names, and in its layout."""
        given: dict[str, Array] = {}
        for name, value in ports.items():
            array, order = arrays[name], self.order(value)
            given[self.key(name, value)] = (
                array.transpose(np.argsort(order)).copy() if order else array
            )
        return given

    @property
    def size(self) -> int:
        return len(self.data) + (self.external.size if self.external else 0)

    @contextmanager
    def placed_in(self, folder: Path) -> Generator[Path]:
        """The model's file, with any external data beside it while the block lasts."""
        (path := folder / self.file).write_bytes(self.data)
        with self.external.lent_to(folder) if self.external else nullcontext():
            yield path


class Handover:
    """Raises `Error` for a module that ONNX cannot express."""

    def __init__(self, module: ModuleOp, is_cut_out: bool = False) -> None:
        from ..formats.onnx.external import ExternalData, fits_one_file, inline_tensor
        from ..formats.onnx.origin import original
        from ..formats.onnx.writer import export_with_names

        data = ExternalData(DATA_NAME)
        store = inline_tensor if fits_one_file(module) else data.tensor
        found, function = original(module, store), entry(module)
        self.model, self.names = found or export_with_names(module, store)
        self._external = DataFile(data.write, data.size) if data.size else None
        self.is_export, self._is_cut_out = found is None, is_cut_out
        self._inputs = {port.name: port.value for port in input_ports(function)}
        self._outputs = {port.name: port.value for port in output_ports(function)}

    @cached_property
    def plain(self) -> PeerModel:
        return self.watching(())

    def watching(self, values: Sequence[SSAValue]) -> PeerModel:
        """The model with these values, which must be among `names`, as further outputs."""
        from onnx import helper

        from ..formats.onnx.node_export import type_proto

        added, outputs = {self.names[value]: value for value in values}, self.model.graph.output
        count = len(outputs)
        outputs.extend(helper.make_value_info(name, type_proto(v)) for name, v in added.items())
        data = self.model.SerializeToString()
        del outputs[count:]
        ports = self._inputs, self._outputs | added
        return PeerModel(data, *ports, tuple(added), self._is_cut_out, self._external)

    @property
    def opset(self) -> int:
        standard = (entry for entry in self.model.opset_import if entry.domain in ("", "ai.onnx"))
        return max((entry.version for entry in standard), default=0)

    def flaw(self) -> str | None:
        """What ONNX's own checker has against the model."""
        import onnx

        try:
            with temporary_folder() as folder, self.plain.placed_in(folder) as path:
                cast(Any, onnx.checker).check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return printable(" ".join(str(error).split()))
        return None


def trivial_model(opset: int) -> ModuleOp:
    """What any peer runs, unless it does not know this opset."""
    from onnx import helper, parser

    from ..formats import load

    version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    header = f'<ir_version: {version}, opset_import: ["": {opset}]>'
    return load(parser.parse_model(header + "main (float[1] x0) => (float[1] y) {y = Add(x0, x0)}"))
