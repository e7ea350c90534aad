"""The flags of the commands that give a report, and where each form of it goes."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

from ..errors import Error
from ..formats.files import check_suffix
from .command import FINE, UNJUDGED, WRONG, printing_to_stderr, text_output

if TYPE_CHECKING:
    from ..reports.reportable import Reportable

_STDOUT = ("-", "/dev/stdout", "/dev/fd/1")
R = TypeVar("R", bound="Reportable")


def add_report(parser: ArgumentParser, strict: str | None = "the verdict is unjudged") -> None:
    add = parser.add_argument_group("the report").add_argument
    add("--json", metavar="FILE", help="also write it as JSON; - is stdout")
    add("--html", metavar="FILE", help="also write it as one self-contained page; - is stdout")
    if strict:
        add("--strict", action="store_true", help=f"exit with 1 if {strict}")


def publish(arguments: Namespace, work: Callable[[], R], title: str) -> R:
    """Do the work, and write its report in each form that was asked for."""
    paths: dict[str, str | None] = {"--json": arguments.json, "--html": arguments.html}
    on_stdout = [flag for flag, path in paths.items() if path in _STDOUT]
    if len(on_stdout) > 1:
        raise Error("--json and --html need a file each")
    check_suffix(arguments.json or "", ".json")
    check_suffix(arguments.html or "", ".html", ".htm")
    with ExitStack() as files:
        # Opened first, so that a path that cannot be written does not cost a whole run.
        as_json, as_html = (
            None if path is None else files.enter_context(text_output(path, flag))
            for flag, path in paths.items()
        )
        with printing_to_stderr():
            report = work()
        if as_json:
            print(json.dumps(report.to_json(), indent=2), file=as_json)
        if as_html:
            as_html.write(report.to_html(title))
    # The files are complete by now, even if the table's reader stops early.
    print(report, file=sys.stderr if on_stdout else sys.stdout)
    return report


def status(arguments: Namespace, has_failed: bool, is_unjudged: bool = False) -> int:
    if has_failed or (is_unjudged and arguments.strict):
        return WRONG
    return UNJUDGED if is_unjudged else FINE
