"""Sections as text, as a page, and in a notebook."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qopt
from qopt.reports.html import as_fragment, as_page
from qopt.reports.plots import Figure, Label, Rect
from qopt.reports.sections import Card, Chapter, Prose, Span, Table
from qopt.reports.text import as_text
from support.browser import in_browser

EXAMPLE = Path(__file__).parents[2] / "examples/residual-cnn.mlir"
NAME = "\"'></pre></title><img src=x>{{ 7 * 7 }}"


def everywhere(name):
    span = Span(name, "wrong", link=name, tip=[name])
    shapes = [Rect(0, 0, 9, 9, "wrong", name)], [Label(0, 0, name)]
    figure = Figure(name, 99, [("wrong", name)], *shapes)
    prose = [Prose([name, (span, name)]), Prose([name], "small"), Prose([name], "verbatim")]
    tables = [
        Table([name, name], [(name, span)], footer=[name], style=x) for x in ("prose", "matrix")
    ]
    return name, (span,), [Chapter(name, [Card(name, name, name, prose, [figure]), *tables])]


def test_text_aligns_columns_and_leaves_out_what_is_empty():
    sections = [
        Prose(["", ("a ", Span("b", "wrong"))]),
        Chapter("empty", [Prose([""]), Table(["x"], [])]),
        Chapter(
            "Sizes", [Table(["op", "n", ""], [("Conv", 7, ""), ("Add", 120, "!")], ["n"], ["end"])]
        ),
        Card("id", "title", "subtitle", [Prose(["why"])]),
        Figure("caption", 99),
    ]
    assert as_text(sections) == (
        "a b\n\nSizes\nop      n\nConv    7\nAdd   120  !\nend\n\ntitle: subtitle\nwhy\n\ncaption"
    )


def test_a_name_is_text_wherever_it_stands():
    escaped = "&#34;&#39;&gt;&lt;/pre&gt;&lt;/title&gt;&lt;img src=x&gt;{{ 7 * 7 }}"
    assert as_page(*everywhere(NAME)) == as_page(*everywhere("NAME")).replace("NAME", escaped)


def test_each_result_shows_as_its_page_in_a_notebook():
    module = qopt.load(EXAMPLE)
    data = [[np.ones((1, 3, 16, 16), np.float32)]]
    results = {
        "check": qopt.check(module, quiet=True),
        "prove": qopt.prove(module, quiet=True),
        "compare": qopt.compare(module, module, data, quiet=True),
    }
    for command, result in results.items():
        shown = re.sub(r"qopt-[0-9a-f]{8}-", "", result._repr_html_())
        assert f"<h1>qopt {command}" in shown and "<body" not in shown
        assert shown in result.to_html(f"qopt {command}")


@pytest.mark.slow
def test_reports_leave_a_notebook_and_each_other_alone(peer_command, tmp_path):
    own = '<h1 class="wrong">a</h1><p>b</p><section><table><tr><th>c<td>d</table></section>'
    probe = """({
      styles: [document.documentElement, document.body, ...document.querySelectorAll("#own *")].map(
        x => ["color", "font", "margin", "padding", "border", "background", "color-scheme"].map(
          name => getComputedStyle(x).getPropertyValue(name))),
      links: [...document.links].map(
        x => document.querySelector(x.hash).closest(".qopt") == x.closest(".qopt")),
    })"""
    found = []
    for count in (0, 2):
        reports = "".join(as_fragment(*everywhere("layer1")) for _ in range(count))
        page = tmp_path / "notebook.html"
        page.write_text(f'<!DOCTYPE html><body><div id="own">{own}</div>{reports}</body>', "utf-8")
        found.append(in_browser(peer_command("chromium"), page, probe))
    assert found[1]["styles"] == found[0]["styles"]
    assert found[1]["links"] and all(found[1]["links"])


@pytest.mark.slow
def test_text_needs_no_template_library():
    script = "import sys, qopt; str(qopt.check(qopt.load(sys.argv[1]))); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, EXAMPLE], text=True).split()
    assert "qopt.reports.text" in loaded and "jinja2" not in loaded
