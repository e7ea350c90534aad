"""An ONNX model's metadata, on its way into a module and out of one."""

from collections.abc import Iterable

from onnx import ModelProto, StringStringEntryProto
from xdsl.dialects.builtin import ModuleOp

from ...dialects.metadata import Metadata, metadata_of, set_metadata
from .tensors import text


def read_metadata(model: ModelProto, module: ModuleOp) -> None:
    graph = model.graph
    ports = (port for port in (*graph.input, *graph.output) if port.doc_string)
    metadata = Metadata(
        props=_props(model.metadata_props),
        doc_string=text(model.doc_string),
        domain=text(model.domain),
        model_version=model.model_version,
        graph_props=_props(graph.metadata_props),
        graph_doc_string=text(graph.doc_string),
        port_doc_strings={text(port.name): text(port.doc_string) for port in ports},
    )
    set_metadata(module, metadata)


def _props(entries: Iterable[StringStringEntryProto]) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in entries}


def write_metadata(module: ModuleOp, model: ModelProto) -> None:
    metadata, graph = metadata_of(module), model.graph
    for owner, props in ((model, metadata.props), (graph, metadata.graph_props)):
        for key, value in props.items():
            owner.metadata_props.add(key=key, value=value)
    fields = [
        (model, "doc_string", metadata.doc_string),
        (model, "domain", metadata.domain),
        (model, "model_version", metadata.model_version),
        (graph, "doc_string", metadata.graph_doc_string),
    ]
    for owner, name, value in fields:
        if value:
            setattr(owner, name, value)
    for port in (*graph.input, *graph.output):
        if port.name in metadata.port_doc_strings:
            port.doc_string = metadata.port_doc_strings[port.name]
