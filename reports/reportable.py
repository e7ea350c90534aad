"""What the results of all commands have in common."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, cast

from .html import as_fragment, as_page
from .sections import Line, Section
from .text import as_text


class Reportable(ABC):
    """It prints as text, and shows as its page in a notebook."""

    command: ClassVar[str]

    @abstractmethod
    def sections(self) -> list[Section]:
        """As much as suits a terminal."""

    @abstractmethod
    def page_sections(self) -> list[Section]:
        """A page has room for every row, and for plots."""

    @abstractmethod
    def json_fields(self) -> dict[str, Any]: ...

    def headline(self) -> Line:
        """The verdict that follows a page's title."""
        return ""

    def __str__(self) -> str:
        return as_text(self.sections())

    def to_json(self) -> dict[str, Any]:
        """What `--json` writes. JSON has no NaN and no infinity, so those become null."""
        return heading(self.command) | _finite(self.json_fields())

    def to_html(self, title: str) -> str:
        return as_page(title, self.headline(), self.page_sections())

    def _repr_html_(self) -> str:
        return as_fragment(f"qopt {self.command}", self.headline(), self.page_sections())


def heading(command: str) -> dict[str, Any]:
    return {"format": f"qopt-{command}", "version": 1}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in cast(dict[str, Any], value).items()}
    if isinstance(value, list):
        return [_finite(item) for item in cast(list[Any], value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
