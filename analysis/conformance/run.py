"""A whole conformance run: the fixed suite, random graphs, reproducers, and the arithmetic."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile

from ...errors import Error
from ...formats.files import write_text
from ...progress import counter, progress
from ...text import printable
from ..identification import identify
from .batches import Peers, try_cases
from .bug_report import versions, write_finding
from .cases.suite import Case, fixed_cases, random_cases
from .findings import Baseline, group
from .report import Conformance

_SECONDS = 20.0
_ARITHMETIC = "arithmetic"
_SECONDS_TO_IDENTIFY = 600


def conform(
    peers: Peers,
    out: str | os.PathLike[str] | None,
    seconds: float | None,
    baseline: str | os.PathLike[str] | None,
    only: Sequence[str],
    quiet: bool,
) -> Conformance:
    seconds = (0 if only else _SECONDS) if seconds is None else seconds
    if not 0 <= seconds <= 1e6:
        raise Error(f"the seconds for random graphs must be from 0 to a million: {seconds}")
    cases, known = _selected(only), None if baseline is None else Baseline.read(baseline)
    folder = None if out is None else _writable(os.fspath(out))

    peer = peers.first
    results = list(progress(try_cases(peers, cases), "fixed suite", "cases", quiet, len(cases)))
    if seconds:
        drawn = _random_until(time.monotonic() + seconds, peers)
        results += progress(try_cases(peers, drawn), "random graphs", "cases", quiet)
    findings, is_cut_short = group(results, known), peers.is_given_up
    if folder is not None:
        for finding in progress(findings, "reducing", "findings", quiet):
            peer.forget_time_outs()
            if write_finding(peer, finding, Path(folder, finding.id)):
                finding.reproducer = os.path.join(folder, finding.id)
    arithmetic = None
    if not only or _ARITHMETIC in only:
        with counter("identifying", "", quiet) as shown:
            shown.bar_format = "{desc}"
            shown.refresh()
            arithmetic = identify(peer, time.monotonic() + _SECONDS_TO_IDENTIFY)
        if folder is not None:
            _write_target(Path(folder, "target.toml"), arithmetic.toml)
    found = results, findings, arithmetic
    return Conformance(peer.name, versions(peer), *found, known is not None, folder, is_cut_short)


def _random_until(deadline: float, peers: Peers) -> Iterator[Case]:
    for case in random_cases(bool(peers.first.litert)):
        yield case
        if time.monotonic() >= deadline or peers.is_given_up:
            return


def _write_target(path: Path, toml: str | None) -> None:
    """An earlier run's target must not pass for this one's."""
    if toml:
        with write_text(path) as stream:
            stream.write(toml)
    elif path.is_file() and path.read_bytes().startswith(b"# Identified from probes"):
        path.unlink()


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
