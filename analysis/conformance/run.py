"""A whole conformance run: the fixed suite, random graphs, reproducers, and the arithmetic."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from tqdm import tqdm

from ...errors import Error
from ...formats.files import write_text
from ...text import printable
from ..identification import identify
from ..peers.process import Peer
from .batches import try_cases
from .bug_report import versions, write_finding
from .cases.suite import Case, fixed_cases, random_cases
from .findings import Baseline, group
from .report import Conformance
from .trial import Result

SECONDS = 20.0
_ARITHMETIC = "arithmetic"
_SECONDS_TO_IDENTIFY = 600


def conform(
    peer: Peer,
    out: str | os.PathLike[str] | None,
    seconds: float | None,
    baseline: str | os.PathLike[str] | None,
    only: Sequence[str],
    quiet: bool,
) -> Conformance:
    seconds = (0 if only else SECONDS) if seconds is None else seconds
    if not 0 <= seconds <= 1e6:
        raise Error(f"the seconds for random graphs must be from 0 to a million: {seconds}")
    cases, known = _selected(only), None if baseline is None else Baseline.read(baseline)
    folder = None if out is None else _writable(os.fspath(out))
    progress = partial(tqdm, leave=False, disable=quiet)
    results: list[tuple[Case, Result]] = []
    results += progress(try_cases(peer, cases), "fixed suite", len(cases), unit=" cases")
    deadline = time.monotonic() + seconds
    drawn = try_cases(peer, random_cases()) if seconds and not peer.is_given_up else ()
    for tried in progress(drawn, "random graphs", unit=" graphs", disable=quiet or not drawn):
        results.append(tried)
        if time.monotonic() >= deadline or peer.is_given_up:
            break
    findings = group(results, known)
    if folder is not None:
        for finding in progress(findings, "reducing", unit=" findings"):
            if write_finding(peer, finding, Path(folder, finding.id)):
                finding.reproducer = os.path.join(folder, finding.id)
    arithmetic = None
    if not only or _ARITHMETIC in only:
        with progress(desc="identifying the arithmetic", bar_format="{desc}"):
            arithmetic = identify(peer, time.monotonic() + _SECONDS_TO_IDENTIFY)
    if folder is not None and arithmetic and arithmetic.toml:
        with write_text(Path(folder, "target.toml")) as stream:
            stream.write(arithmetic.toml)
    return Conformance(
        peer.name, versions(peer), results, findings, arithmetic, known is not None, folder
    )


def _selected(only: Sequence[str]) -> list[Case]:
    cases = list(fixed_cases())
    chosen = {part: {case for case in cases if f"/{part}/" in f"/{case.name}/"} for part in only}
    for part, found in chosen.items():
        if not found and part != _ARITHMETIC:
            raise Error(f"no case has '{printable(part)}' in its name, as Conv/bias/float has bias")
    return [case for case in cases if not only or any(case in found for found in chosen.values())]


def _writable(folder: str) -> str:
    """Found out before the run, which may be long."""
    try:
        os.makedirs(folder, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"{printable(folder, 1000)}: cannot write: {reason}") from None
    return folder
