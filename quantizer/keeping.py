"""The ops that the user wants left in float, by name or by pattern."""

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import cast

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from ..dialects.locations import label
from ..dialects.onnx.constant import ConstantOp
from ..dialects.onnx.normalization import BatchNormalizationOp
from ..dialects.program import body_ops
from ..errors import Error
from ..text import printable
from .marks import is_marked, keep_float
from .weights.tables import table_of

KEPT = "--keep-float names it"


def kept_names(function: FuncOp, patterns: str | Iterable[str]) -> set[str]:
    """The names of the ops that the patterns match. Each pattern must match one."""
    ops = [op for op in body_ops(function) if not isinstance(op, ConstantOp)]
    names = list(dict.fromkeys(map(label, ops)))
    is_many = isinstance(cast(object, patterns), Iterable) and not isinstance(patterns, str)
    kept: set[str] = set()
    for pattern in cast(Iterable[object], patterns if is_many else [patterns]):
        if not isinstance(pattern, str):
            raise Error(f"keep_float takes names or patterns, not {type(pattern).__name__}")
        kept.update(_matches(pattern, names))
    for op in ops:
        # A batch norm is about to become a part of the layer before it.
        if isinstance(op, BatchNormalizationOp) and label(op) in kept:
            layer = op.x.owner
            kept.update([label(layer)] if isinstance(layer, Operation) else [])
    return kept


def keep_named(function: FuncOp, names: set[str]) -> None:
    for op in body_ops(function):
        if (is_marked(op) or table_of(op) is not None) and label(op) in names:
            keep_float(op, KEPT)


def _matches(pattern: str, names: list[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    # In `blocks[0]/*` the brackets are a part of the names, and in `conv[12]` they are a choice.
    for spelling in (pattern.replace("[", "[[]"), pattern):
        if found := [name for name in names if fnmatchcase(name, spelling)]:
            return found
    core = pattern.strip("*").lower()
    near = [name for name in names if core and core in name.lower()]
    near = near or get_close_matches(pattern, names, cutoff=0.5)
    shown = ", ".join(f"'{printable(name)}'" for name in (near or names)[:3])
    hint = f"did you mean {shown}?" if near else f"the first layers are {shown}"
    raise Error(f"--keep-float '{printable(pattern)}' matches no layer" + (shown and f"; {hint}"))
