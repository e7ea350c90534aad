"""What the results of all commands have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

from .sections import Line, Section
from .text import as_text


class Reportable(ABC):
    """It prints as text, and shows as its page in a notebook."""

    command: ClassVar[str]

    @abstractmethod
    def sections(self) -> list[Section]:
        """As much as suits a terminal."""

    def page_sections(self) -> list[Section]:
        """A page has room for every row, and for plots."""
        return self.sections()

    def headline(self) -> Line:
        """The verdict that follows a page's title."""
        return ""

    def __str__(self) -> str:
        return as_text(self.sections())

    def to_html(self, title: str) -> str:
        from .html import as_page  # Only pages need Jinja.

        return as_page(title, self.headline(), self.page_sections())

    def _repr_html_(self) -> str:
        from .html import as_fragment

        return as_fragment(f"qopt {self.command}", self.headline(), self.page_sections())
