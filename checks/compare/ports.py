"""Pairing the two models' inputs and outputs."""

from collections.abc import Sequence

import numpy as np

from ...analysis.alignment import WAYS, Channels, arrange
from ...analysis.layers.split import Values
from ...dialects.program import Port, input_ports, output_ports
from ...errors import Error
from ...numerics.arrays import compatible, format_shape, is_float
from ...text import printable
from .graph import Graph, grid_of
from .links import Link, unlikeness


class UnrelatedError(Error):
    """Says why one model is not a quantized form of the other."""


def _rivals(port: Port, theirs: Sequence[Port], ours: Sequence[Port]) -> list[Port]:
    """The port of the same name, or else those whose names say nothing."""
    names = {x.name for x in ours}
    return [x for x in theirs if x.name == port.name] or [x for x in theirs if x.name not in names]


def _link(ours: Port, theirs: Port, channels: Channels) -> Link:
    grid = grid_of(theirs.value) if is_float(ours.dtype) else None
    if is_float(ours.dtype) != is_float(theirs.dtype) and not grid:
        raise UnrelatedError(f"'{printable(theirs.name)}' is {theirs.dtype}, not {ours.dtype}")
    return Link(ours.value, theirs.value, channels, grid)


def input_links(ours: Graph, theirs: Graph, sample: Values) -> list[Link]:
    ports, free = input_ports(ours.function), input_ports(theirs.function)
    if len(ports) != len(free):
        raise UnrelatedError(f"it has {len(free)} inputs, not {len(ports)}")
    links: list[Link] = []
    for port in ports:
        array = sample[port.value]
        fitting: list[tuple[Port, Channels]] = [
            (other, way)
            for other in _rivals(port, free, ports)
            for way in (WAYS if array.ndim > 2 else WAYS[:1])
            if compatible(arrange(array, way).shape, other.shape)
        ]
        if not fitting:
            shape = format_shape(array.shape)
            raise UnrelatedError(f"it has no input like '{printable(port.name)}', of shape {shape}")
        free.remove(fitting[0][0])
        links.append(_link(port, *fitting[0]))
    return links


def their_inputs(links: Sequence[Link], sample: Values) -> Values:
    return {
        x.theirs: x.encode(sample[x.ours], np.shape(arrange(sample[x.ours], x.channels)))
        for x in links
    }


def output_links(ours: Graph, theirs: Graph, real: Values, held: Values) -> dict[str, Link]:
    """For each float output that depends on the inputs."""
    ports = output_ports(ours.function)
    free = [port for port in output_ports(theirs.function) if port.value in held]
    links: dict[str, Link] = {}
    for port in ports:
        if not is_float(port.dtype) or port.value not in real:
            continue
        array = real[port.value]
        rivals = [x for x in _rivals(port, free, ports) if held[x.value].size == array.size]
        if not rivals:
            shape = format_shape(array.shape)
            raise UnrelatedError(
                f"it has no output like '{printable(port.name)}', of shape {shape}"
            )
        other = min(rivals, key=lambda x: unlikeness(array, held[x.value]).gap)
        free.remove(other)
        got = held[other.value]
        way = unlikeness(array, got).channels
        # In a ruined result, the values cannot tell the layout.
        fitting: list[Channels] = [
            x for x in (way, *WAYS) if array.ndim > 2 and arrange(array, x).shape == got.shape
        ]
        links[port.name] = _link(port, other, fitting[0] if fitting else way)
    if not links:
        raise Error("the float model has no float output to measure")
    return links
