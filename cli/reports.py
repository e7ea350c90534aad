"""The flags of the commands that give a report, and where each form of it goes."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

from ..errors import Error
from .command import FINE, WRONG, text_output


class _Report(Protocol):
    def to_json(self) -> dict[str, Any]: ...


R = TypeVar("R", bound=_Report)


def add_report(parser: ArgumentParser, strict: str | None = "the verdict is unjudged") -> None:
    add = parser.add_argument_group("the report").add_argument
    add("--json", metavar="FILE", help="also write it as JSON; - is stdout")
    add("--html", metavar="FILE", help="also write it as one self-contained page; - is stdout")
    if strict:
        add("--strict", action="store_true", help=f"also exit with 1 if {strict}")


def publish(
    arguments: Namespace, work: Callable[[], R], page: Callable[[R, str], str], title: str
) -> R:
    """Do the work, and write its report in each form that was asked for."""
    paths: tuple[str | None, ...] = arguments.json, arguments.html
    if None not in paths and arguments.json != os.devnull and _is_one_place(*paths):
        raise Error("--json and --html need a file each")
    with ExitStack() as files:
        # Opened first, so that a path that cannot be written does not cost a whole run.
        as_json, as_html = (
            None if path is None else files.enter_context(text_output(path)) for path in paths
        )
        report = work()
        if as_json:
            print(json.dumps(report.to_json(), indent=2), file=as_json)
        if as_html:
            as_html.write(page(report, title))
    # The files are complete by now, even if the table's reader stops early.
    print(report, file=sys.stderr if "-" in paths else sys.stdout)
    return report


def _is_one_place(*paths: Any) -> bool:
    return len(set(map(os.path.realpath, paths))) == 1


def status(arguments: Namespace, has_failed: bool, is_doubtful: bool) -> int:
    return WRONG if has_failed or (arguments.strict and is_doubtful) else FINE
