"""ONNX models as text: ONNX's own syntax, protobuf's text format, and JSON."""

import re
from itertools import accumulate

from google.protobuf import json_format, text_format
from onnx import ModelProto, parser

from ...errors import Error
from ...text import printable

_MOST_DEPTH = 50
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_PARTS = re.compile(_STRING + r"|#.*+|([({\[])|([)}\]])")


def parse_text_model(text: str, syntax: str, name: str) -> ModelProto:
    # The parsers recurse, and ONNX's would overflow the stack.
    steps = (bool(part[1]) - bool(part[2]) for part in _PARTS.finditer(text))
    if max(accumulate(steps), default=0) > _MOST_DEPTH:
        raise Error(f"{name}: brackets nest more than {_MOST_DEPTH} deep")
    if "\0" in text:  # ONNX's parser would take it for the end.
        raise Error(f"{name}: the text holds a null character")
    if "\xa0" in text:  # Web pages indent with no-break spaces.
        text = re.sub(rf"({_STRING}|#.*+)|\xa0", lambda found: found[1] or " ", text)
    try:
        if syntax == "json":
            return json_format.Parse(text, ModelProto())
        if syntax == "textproto":
            return text_format.Parse(text, ModelProto())
        return parser.parse_model(text)
    except (
        parser.ParseError,
        text_format.ParseError,
        json_format.ParseError,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        raise Error(name + _place_and_cause(error)) from None


def _place_and_cause(error: Exception) -> str:
    detail = error.args[0] if error.args else ""
    message = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
    if found := re.match(r"(?s).*?line: (\d+) column: (\d+).*\n(.+)|(\d+):(\d+) : (.+)", message):
        line, column, cause = filter(None, found.groups())
        return f":{line}:{column}: {printable(cause)}"
    first_line = message.partition("\n")[0]
    return f": this is not an ONNX model: {printable(first_line)}"
