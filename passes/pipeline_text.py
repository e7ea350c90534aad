"""Reading a pipeline in xDSL's spelling, `a,b{x=1}`, or MLIR's, `builtin.module(a,b{x=1})`."""

import re

from xdsl.utils.arg_spec import ArgSpec, parse_spec
from xdsl.utils.exceptions import ArgSpecParseError

QUOTING = 'put a value with spaces, commas or braces in double quotes: {target="my dir/a.toml"}'

_QUOTED = r""""(?:\\.|[^"\\])*+"|'[^']*+'|\{[^{}]*+\}"""
_ITEM = re.compile(rf"""{_QUOTED}|[^\s,{{}}"']++""")
_OPTION = re.compile(rf"\s*+([\w-]++)(?:=((?:{_ITEM.pattern})(?:,(?:{_ITEM.pattern}))*+))?(?!\S)")
_ELEMENT = re.compile(rf"""\s*+([\w.-]++)\s*+(?:(\()|\{{((?:{_QUOTED}|[^{{}}"'])*+)\}})?\s*+""")
_PLAIN = re.compile(r"[A-Za-z_][\w-]*|[-+]?[0-9]+(\.[0-9]*([eE][-+]?[0-9]+)?)?", re.ASCII)


def read_specs(text: str) -> list[ArgSpec]:
    """The passes in order, or a `ValueError`. A module holds only functions, so nests flatten."""
    specs: list[ArgSpec] = []
    anchors: list[str] = []
    rest = text.strip()
    while rest:
        if not (match := _ELEMENT.match(rest)):
            raise ValueError(f"expected a pass's name at '{rest}'")
        name, opens, options = match.groups()
        rest = rest[match.end() :]
        if opens:
            _check_anchor(name, anchors)
            anchors.append(name)
            if not rest.startswith(")"):
                continue
        else:
            specs.append(_spec(name, options or ""))
        while anchors and rest.startswith(")"):
            anchors.pop()
            rest = rest[1:].lstrip()
        if rest.startswith("{"):
            raise ValueError(f"a brace or a quote after '{name}' is not closed")
        if rest and not rest.startswith(","):
            raise ValueError(f"expected a comma at '{rest}'")
        rest = rest[1:]
    if anchors:
        raise ValueError(f"'{anchors[-1]}(' is not closed")
    return specs


def _check_anchor(name: str, outer: list[str]) -> None:
    """MLIR would run the passes of any other nest on nothing."""
    allowed = [("builtin.module", "func.func", "any"), ("func.func", "any")]
    if len(outer) >= len(allowed) or name not in allowed[len(outer)] or "func.func" in outer:
        raise ValueError(f"there is no '{name}' to run on; nest as builtin.module(func.func(...))")


def _spec(name: str, options: str) -> ArgSpec:
    """xDSL gives the values their types, but wants every path in double quotes."""
    written: list[str] = []
    while options.strip():
        if not (match := _OPTION.match(options)):
            raise ValueError(f"expected option=value at '{options.strip()}'; {QUOTING}")
        values = ",".join(map(_quoted, _ITEM.findall(match[2] or "")))
        written.append(f"{match[1]}={values}" if values else match[1])
        options = options[match.end() :]
    try:
        return ArgSpec(name, parse_spec(f"pass{{{' '.join(written)}}}").parameters)
    except ArgSpecParseError:
        raise ValueError(f"the options of '{name}' have a bad character or escape") from None


def _quoted(value: str) -> str:
    if value.startswith('"') or _PLAIN.fullmatch(value):
        return value
    bare = value[1:-1] if value[0] in "'{" else value
    return '"' + bare.replace("\\", "\\\\").replace('"', '\\"') + '"'
