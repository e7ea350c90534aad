"""A module as a .tflite file: the user's own if there is one, and else qopt's export."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects.program import entry, input_ports, output_ports
from ..errors import Error
from ..formats.tflite.places import File, Place
from ..numerics.arrays import Array
from .models import Handover, PeerModel
from .process import CannotAsk, Peer

if TYPE_CHECKING:
    from ..formats.tflite.origin import Activation


class TfliteHandover:
    """A module that has no such file raises `CannotAsk` once it is asked for."""

    def __init__(self, module: ModuleOp, lists_watched: bool, is_cut_out: bool = False) -> None:
        """With `lists_watched`, watched tensors become outputs. Otherwise the file is unchanged."""
        self._module, self._lists_watched = module, lists_watched
        self._is_cut_out = is_cut_out
        self._inputs = {port.name: port.value for port in input_ports(entry(module))}
        self._outputs = {port.name: port.value for port in output_ports(entry(module))}

    @cached_property
    def _file(self) -> File:
        from ..formats.tflite.origin import original

        if found := original(self._module):
            if found.subgraph:
                raise CannotAsk("a peer is only asked to run a file's first subgraph")
            return self._placed(found.data, found.activations)
        from ..formats.tflite.writer import export_tflite

        try:
            return export_tflite(self._module, keeps_layout=not self._is_cut_out)
        except Error as error:
            raise CannotAsk(f"qopt cannot write it as .tflite: {error}") from None

    def _placed(self, data: bytes, activations: "Mapping[int, Activation]") -> File:
        """Where a value is several tensors, a port is the one that the subgraph lists."""
        from ..formats.tflite.graph import schema

        places = {x.value: Place(index, x.order) for index, x in activations.items()}
        graph = schema.Model.GetRootAs(data, 0).Subgraphs(0)
        for ports, listed in ((self._outputs, graph.Outputs), (self._inputs, graph.Inputs)):
            places |= {value: Place(listed(i)) for i, value in enumerate(ports.values())}
        return File(data, places)

    @cached_property
    def names(self) -> dict[SSAValue, str]:
        """Several values may be one tensor. No name is a port's."""
        prefix = "#" * max(map(len, [*self._inputs, *self._outputs]))
        return {value: f"{prefix}{number}" for number, value in enumerate(self._file.places)}

    @cached_property
    def plain(self) -> PeerModel:
        return self.watching(())

    def watching(self, values: Sequence[SSAValue]) -> PeerModel:
        """The model with these values, which must be among `names`, as further outputs."""
        data, added = self._file.data, {self.names[value]: value for value in values}
        outputs = self._outputs | added
        ports = (*self._inputs.values(), *outputs.values())
        places = {value: self._file.places[value] for value in ports}
        if added and self._lists_watched:
            from ..formats.tflite.graph import with_outputs

            data = with_outputs(data, [places[value].tensor for value in values])
        return PeerModel(data, self._inputs, outputs, tuple(added), places=places)


def in_stored_sizes(module: ModuleOp, inputs: dict[str, Array]) -> dict[str, Array]:
    """Made-up inputs, in the sizes that the module's file was made with. Not every peer resizes."""
    from ..formats.tflite.graph import input_shapes
    from ..formats.tflite.origin import original

    if (found := original(module)) is None or found.subgraph:
        return inputs
    shapes = input_shapes(found.data).values()
    return {
        name: np.resize(inputs[name], shape) for name, shape in zip(inputs, shapes, strict=True)
    }


def hand_over(module: ModuleOp, peer: Peer, is_cut_out: bool = False) -> Handover | TfliteHandover:
    """In the format that the peer reads."""
    if peer.litert:
        return TfliteHandover(module, not peer.keeps_tensors, is_cut_out)
    return Handover(module, is_cut_out)
