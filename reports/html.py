"""Sections as a page that needs no script and no other file, or as part of a notebook."""

from collections.abc import Sequence
from functools import cache, partial
from uuid import uuid4

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..text import printable
from . import plots
from .sections import Line, Section


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["printable"] = partial(printable, most=1000)
    return templates


def as_page(title: str, verdict: Line, sections: Sequence[Section]) -> str:
    template = _templates().get_template("page.html")
    return template.render(title=title, verdict=verdict, sections=sections, plots=plots, prefix="")


def as_fragment(title: str, verdict: Line, sections: Sequence[Section]) -> str:
    """Its ids are its own, since a notebook may show many reports, or one twice."""
    template, prefix = _templates().get_template("report.html"), f"qopt-{uuid4().hex[:8]}-"
    return template.render(
        title=title, verdict=verdict, sections=sections, plots=plots, prefix=prefix
    )
