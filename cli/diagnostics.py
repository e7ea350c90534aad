"""MLIR's `// expected-error @+1 {{text}}` comments, and whether an error is the one they expect."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import Error
from ..text import printable

_COMMENT = re.compile(r'(?:[^"/]++|"(?:[^"\\]++|\\.)*+"|/(?!/))*+//')
_START = re.compile(r"expected-(error|warning|remark|note)(-re)?(?=\s*[@{])")
_REST = re.compile(r"\s*(?:@([+-][0-9]{1,9}|above|below|unknown))?\s*\{\{(.*)\}\}\s*")


@dataclass(frozen=True)
class Expectation:
    place: str
    """Where the comment is."""
    kind: str
    line: int | None
    """Where the diagnostic must be. `None` is for one that names no line of the file."""
    text: str
    pattern: re.Pattern[str]


def read_expectations(text: str, name: str, first_line: int) -> list[Expectation]:
    if "expected-" not in text:
        return []
    starts: dict[int, re.Match[str]] = {}
    for number, line in enumerate(text.split("\n"), first_line):
        if (comment := _COMMENT.match(line)) and (start := _START.search(line, comment.end())):
            starts[number] = start
    found: list[Expectation] = []
    for number, start in starts.items():
        place = f"{name}:{number}"
        if not (rest := _REST.fullmatch(start.string, start.end())):
            raise Error(f"{place}: write this comment as '{start[0]} @+1 {{{{text}}}}'")
        try:
            pattern = _pattern(rest[2], has_regexes=bool(start[2]))
        except re.error as error:
            raise Error(f"{place}: bad regular expression: {error.msg}") from None
        target = None if rest[1] == "unknown" else number
        if target and rest[1] in ("above", "below"):
            while target in starts:
                target += 1 if rest[1] == "below" else -1
        elif target and rest[1]:
            target += int(rest[1])
        found.append(Expectation(place, start[1], target, rest[2], pattern))
    return found


def _pattern(text: str, has_regexes: bool) -> re.Pattern[str]:
    pieces = re.split(r"\{\{(.*?)\}\}(?!\})", text) if has_regexes else [text]
    return re.compile("".join(f"(?:{x})" if i % 2 else re.escape(x) for i, x in enumerate(pieces)))


def mismatches(expected: Sequence[Expectation], error: Error | None, name: str) -> list[str]:
    """A line for an error that no comment expects, and for each comment that nothing meets."""
    unmet, lines = list(expected), list[str]()
    if error is not None:
        place = re.search(rf"(?:^|: ){re.escape(name)}:(\d+):\d+: ", str(error))
        line, message = (int(place[1]), str(error)[place.end() :]) if place else (None, str(error))
        here = (x for x in unmet if x.kind == "error" and x.line == line)
        if met := next((x for x in here if x.pattern.search(message)), None):
            unmet.remove(met)
        else:
            lines.append(f"unexpected error: {error}")
    for x in unmet:
        lines.append(f'{x.place}: expected {x.kind} "{printable(x.text, 200)}" was not produced')
    return lines
