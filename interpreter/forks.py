"""Locks that a fork waits for, so that a child never inherits a run that is half done."""

from __future__ import annotations

import os
from importlib import import_module
from threading import RLock
from weakref import WeakSet

_LOCKS: WeakSet[RLock] = WeakSet()
_REGISTERING = RLock()
_held: list[RLock] = []


def fork_safe_lock() -> RLock:
    with _REGISTERING:
        _LOCKS.add(lock := RLock())
    return lock


def _hold_all() -> None:
    _REGISTERING.acquire()
    for lock in list(_LOCKS):
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _REGISTERING.release()


if hasattr(os, "register_at_fork"):
    # The last hook to be registered runs first. A run needs the lock that the pools' hook takes.
    import_module("concurrent.futures.thread")
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
