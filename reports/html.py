"""Sections as a page that needs no script and no other file, or as part of a notebook."""

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from ..text import printable
from . import plots
from .sections import Line, Section

if TYPE_CHECKING:
    from jinja2 import Template


@cache
def _template(name: str) -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # Only pages need it.

    loader = PackageLoader(__name__.rpartition(".")[0])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.trim_blocks = templates.lstrip_blocks = True
    templates.filters["printable"] = partial(printable, most=1000)
    return templates.get_template(name, globals={"plots": plots})


def as_page(title: str, verdict: Line, sections: Sequence[Section]) -> str:
    return _template("page.html").render(title=title, verdict=verdict, sections=sections, ids="")


def as_fragment(title: str, verdict: Line, sections: Sequence[Section]) -> str:
    """Its ids have a prefix of their own, since a notebook may show many reports, or one twice."""
    ids = f"qopt-{os.urandom(4).hex()}-"
    return _template("report.html").render(title=title, verdict=verdict, sections=sections, ids=ids)
