"""Text from files, and text for messages."""

import json
from collections.abc import Sequence
from io import BytesIO, TextIOWrapper


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with any line ends. A stray byte is harmless in a comment."""
    return TextIOWrapper(BytesIO(data), json.detect_encoding(data), errors="replace").read()


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def first_few(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Such as `a, b and 3 more`."""
    shown = separator.join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def printable(name: str, most: int = 200) -> str:
    """A name from a model, fit for one line of a terminal."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name[:most])
    return text + "..." * (len(name) > most)
