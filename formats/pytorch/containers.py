"""TorchScript's nodes on lists, tuples and dictionaries."""

from collections.abc import Sequence
from typing import Any, cast


def on_containers(kind: str, overload: str, args: list[Any]) -> Sequence[Any] | None:
    """The results of a node that Python cannot call as an op, or whose op would copy a list."""
    match kind:
        case "prim::ListConstruct" | "prim::TupleConstruct":
            return [args]
        case "prim::DictConstruct":
            return [dict(zip(args[::2], args[1::2], strict=True))]
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return args[0]
        case "prim::TupleIndex" | "aten::__getitem__":
            return [args[0][args[1]]]
        case "aten::slice" if overload == "t":
            return [args[0][slice(*args[1:])]]
        case "aten::add" if overload == "t":
            return [args[0] + args[1]]
        case "aten::append":
            args[0].append(args[1])
            return args[:1]
        case "aten::extend" | "aten::add_" if overload == "t":
            args[0].extend(args[1])
            return args[:1] if kind == "aten::add_" else []
        case "aten::_set_item":
            args[0][args[1]] = args[2]
            return args[:1] if overload == "t" else []
        case "aten::values" if isinstance(args[0], dict):
            return [list(cast(dict[Any, Any], args[0]).values())]
        case "aten::keys":
            return [list(args[0])]
        case "aten::__contains__" if isinstance(args[0], dict):
            return [args[1] in args[0]]
        case "aten::list":
            return [list(args[0])]
        case "aten::len":
            return [len(args[0])]
        case "aten::__is__" | "aten::__isnot__":
            return [(args[0] is args[1]) == (kind == "aten::__is__")]
        case "aten::format":
            return [args[0].format(*args[1:])]
        case "prim::unchecked_cast":
            return args
        case "prim::Uninitialized":
            return [None]
        case "aten::warn":
            return []
        case _:
            return None
