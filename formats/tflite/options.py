"""An op's options, kept so that none is passed over: a field that nobody reads must be unset."""

import re
from typing import Any

import numpy as np

from ...errors import Error


class Options:
    """One of the schema's tables of options, which notes the fields that are read."""

    def __init__(self, table: Any) -> None:
        self._table, self._read = table, set[str]()

    def __getattr__(self, field: str) -> Any:
        self._read.add(field)
        return getattr(self._table, field)

    def pass_over(self, *fields: str) -> None:
        """For fields that change nothing in what this op means."""
        self._read.update(fields)

    def require(self, field: str, *allowed: int) -> None:
        """For a field that repeats what the tensors say. Runtimes differ in which they believe."""
        if (value := getattr(self, field)) not in allowed:
            raise Error(f"the option {_in_schema(field)} is {value}, which its tensors contradict")

    def refuse_unread(self) -> None:
        defaults: dict[str, Any] = self._table.__class__().__dict__
        for field, default in defaults.items():
            if field not in self._read and _is_set(getattr(self._table, field), default):
                raise Error(f"the option {_in_schema(field)} is not supported")


def _is_set(value: Any, default: Any) -> bool:
    return value != default if default is not None else value is not None and np.size(value) > 0


def _in_schema(field: str) -> str:
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), field)
