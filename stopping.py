"""Stopping work that has peers' processes and temporary files, so that none is left behind."""

import signal
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import Error

_DEFAULTS = {
    "SIGINT": signal.default_int_handler,
    "SIGTERM": signal.SIG_DFL,
    "SIGHUP": signal.SIG_DFL,
}
_is_stoppable = ContextVar("is_stoppable", default=False)
_postponed = ContextVar[list[KeyboardInterrupt] | None]("postponed", default=None)
_stop = threading.Event()
_killers = set[Callable[[], None]]()


class Abort(Exception):
    """The work must end, as on a full disk. `stoppable` makes it an `Error`.

    Until then it is none, since a check takes many an `Error` for a fault of what it judges.
    """


def fatal(message: str) -> Exception:
    """For code that also runs outside `stoppable`, where only an `Error` may reach the user."""
    return Abort(message) if _is_stoppable.get() else Error(message)


class _Terminated(KeyboardInterrupt):
    """Its argument is the signal."""


@contextmanager
def stoppable() -> Generator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then exit with the shell's status.

    A signal that the program handles or ignores, as under `nohup`, is left to it.
    """
    is_main = threading.current_thread() is threading.main_thread()
    defaults = {
        number: default
        for name, default in _DEFAULTS.items()
        if is_main and (number := getattr(signal, name, 0)) and signal.getsignal(number) == default
    }
    token = _is_stoppable.set(True)
    try:
        for number in defaults:
            signal.signal(number, _interrupt)
        yield
    except Abort as reason:
        raise Error(reason) from None
    except _Terminated as stop:
        raise SystemExit(128 + stop.args[0]) from None
    finally:
        _is_stoppable.reset(token)
        for number, default in defaults.items():
            signal.signal(number, default)
        if defaults:
            _stop.clear()


def _interrupt(number: int, _: object) -> None:
    if _stop.is_set() and number != signal.SIGINT:  # A repeat would cut the cleaning short.
        return
    _stop.set()
    kill_children()  # Other threads may be waiting for them.
    interruption = KeyboardInterrupt() if number == signal.SIGINT else _Terminated(number)
    if (postponed := _postponed.get()) is None:
        raise interruption
    postponed.append(interruption)


@contextmanager
def uninterrupted() -> Generator[None]:
    """A signal that comes during the block takes effect at its end."""
    token = _postponed.set(postponed := list[KeyboardInterrupt]())
    try:
        yield
    finally:
        _postponed.reset(token)
        if postponed:
            raise postponed[0]


def kill_children() -> None:
    for kill in list(_killers):
        kill()


def watch_child(kill: Callable[[], None]) -> None:
    """`kill` is called on a signal, or at once if one has come."""
    _killers.add(kill)
    if _stop.is_set():
        kill()


def forget_child(kill: Callable[[], None]) -> None:
    _killers.discard(kill)
