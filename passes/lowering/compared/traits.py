"""Marking the layers of a `.tflite` file by the traits that its reader noted."""

from xdsl.dialects.builtin import ModuleOp, StringAttr

from ....dialects.locations import source_name
from ....dialects.program import all_ops, file_traits
from ....numerics.targets import Target
from ...rewriting import UNVERIFIED
from .litert import TRAITS


def mark_uncompared_traits(module: ModuleOp, target: Target) -> None:
    """The mark goes on the layer's last op."""
    if (compared := TRAITS.get(target.base)) is None or not (noted := file_traits(module)):
        return
    last = {source_name(op): op for op in all_ops(module)}
    for name, traits in noted.items():
        if name in last and (new := [trait for trait in traits if trait not in compared]):
            reason = StringAttr(f"{target.name}: {', '.join(new)} was not compared")
            last[name].attributes.setdefault(UNVERIFIED, reason)
