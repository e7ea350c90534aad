"""What a model's file says about the model, such as its class names. No pass reads it."""

from dataclasses import asdict, dataclass, field
from typing import Any, cast

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    i64,
)
from xdsl.ir import Attribute

from ..errors import Error

METADATA = "qopt.metadata"


@dataclass(frozen=True)
class Metadata:
    """The fields have ONNX's names."""

    props: dict[str, str] = field(default_factory=dict[str, str])
    doc_string: str = ""
    domain: str = ""
    model_version: int = 0
    graph_props: dict[str, str] = field(default_factory=dict[str, str])
    graph_doc_string: str = ""
    port_doc_strings: dict[str, str] = field(default_factory=dict[str, str])
    """By the names of inputs and outputs."""


def set_metadata(module: ModuleOp, metadata: Metadata) -> None:
    if entries := {name: _attribute(value) for name, value in asdict(metadata).items() if value}:
        module.attributes[METADATA] = DictionaryAttr(entries)


def metadata_of(module: ModuleOp) -> Metadata:
    entries, defaults = module.attributes.get(METADATA, DictionaryAttr({})), asdict(Metadata())
    if not isinstance(entries, DictionaryAttr) or not entries.data.keys() <= defaults.keys():
        raise Error(f"{METADATA} must be a dictionary with some of {', '.join(defaults)}")
    values: dict[str, Any] = {name: _value(entry) for name, entry in entries.data.items()}
    for name, value in values.items():
        if type(value) is not type(defaults[name]):
            raise Error(f"{METADATA} has the wrong kind of value for {name}")
    return Metadata(**values)


def _attribute(value: str | int | dict[str, str]) -> Attribute:
    if isinstance(value, dict):  # A dictionary attribute has no order, and no empty key.
        return ArrayAttr(ArrayAttr(map(StringAttr, pair)) for pair in value.items())
    return StringAttr(value) if isinstance(value, str) else IntegerAttr(value, i64)


def _value(attribute: Attribute) -> object:
    match cast(Any, attribute):
        case StringAttr(data=text):
            return text
        case IntegerAttr(value=number) if -(2**63) <= number.data < 2**63:
            return number.data
        case ArrayAttr():
            pairs = [_pair(item) for item in cast(ArrayAttr[Attribute], attribute)]
            return None if None in pairs else dict(filter(None, pairs))
        case _:
            return None


def _pair(attribute: Any) -> tuple[str, str] | None:
    match getattr(attribute, "data", None):
        case (StringAttr(data=key), StringAttr(data=value)):
            return key, value
        case _:
            return None
