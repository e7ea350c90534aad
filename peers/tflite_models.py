"""A module as a .tflite file: the user's own if there is one, and else qopt's export."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.inputs import sample_inputs
from ..dialects.program import varying_values
from ..errors import Error
from ..formats import read
from ..formats.tflite.places import File, Place
from ..numerics.arrays import Array
from .models import CannotAsk, Handover, PeerModel

if TYPE_CHECKING:
    from ..formats.tflite.origin import Activation


class TfliteHandover(Handover):
    """A module that has no such file raises `CannotAsk` once it is asked for."""

    NAME, KEEPS_TO_INT8 = "tflite", True

    @cached_property
    def _file(self) -> File:
        from ..formats.tflite.origin import original

        if found := original(self.module):
            if found.subgraph:
                raise CannotAsk("a peer is only asked to run a file's first subgraph")
            return self._placed(found.data, found.activations)
        from ..formats.tflite.writer import export_tflite

        try:
            return export_tflite(self.module, keeps_layout=not self._is_cut_out)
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
    def names(self) -> Mapping[SSAValue, str]:
        """Several values may be one tensor. No name is a port's."""
        prefix = "#" * max(map(len, [*self._inputs, *self._outputs]))
        return {value: f"{prefix}{number}" for number, value in enumerate(self._file.places)}

    def layer_ends(self) -> list[SSAValue]:
        """Each operator is a layer, whatever ops qopt has read it as."""
        computed = varying_values(self.function)[len(self.function.args) :]
        return [value for value in computed if value in self.names]

    def _with_outputs(self, outputs: dict[str, SSAValue], watched: tuple[str, ...]) -> PeerModel:
        data, ports = self._file.data, (*self._inputs.values(), *outputs.values())
        places = {value: self._file.places[value] for value in ports}
        if watched and not self._keeps_tensors:
            from ..formats.tflite.graph import with_outputs

            data = with_outputs(data, [places[outputs[name]].tensor for name in watched])
        return PeerModel("model.tflite", data, self._inputs, outputs, watched, places=places)

    def prefix(self, value: SSAValue, prunes: bool = True) -> PeerModel:
        from ..formats.tflite.graph import cut_off

        model = self._with_outputs({self.names[value]: value}, ())
        return replace(model, data=cut_off(model.data, self._file.places[value].tensor, prunes))

    @classmethod
    def as_read(cls, module: ModuleOp) -> ModuleOp:
        with suppress(CannotAsk):  # A run will say so.
            return read(cls(module).plain.data, "model.tflite")
        return module

    @staticmethod
    def made_up_inputs(module: ModuleOp) -> dict[str, Array]:
        """In the sizes that the module's file was made with. Not every peer resizes."""
        from ..formats.tflite.graph import input_shapes
        from ..formats.tflite.origin import original

        inputs = sample_inputs(module)
        if (found := original(module)) is None or found.subgraph:
            return inputs
        shapes = zip(inputs, input_shapes(found.data).values(), strict=True)
        return {name: np.resize(inputs[name], shape) for name, shape in shapes}

    @staticmethod
    def check_sizes(model: PeerModel, feeds: Mapping[str, Array]) -> None:
        from ..formats.tflite.graph import input_shapes

        for index, shape in input_shapes(model.data).items():
            if (given := feeds[str(index)].shape) != shape:
                raise CannotAsk(f"it takes only the file's shape {list(shape)}, not {list(given)}")
