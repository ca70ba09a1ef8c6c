"""Keeps a forked child from inheriting a lock whose holder it does not have.

MLIR keeps a cache for each thread in the shared context. A thread locks that to remove its cache as it exits, which is
after `join` has returned. So a fork waits for such threads to be gone, and lets no other begin to exit.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from typing import Any

_PATIENCE_SECONDS = 2.0  # a thread that C started can drop its Python state and live on

_gate = threading.RLock()
_exiting: set[int] = set()
_this_thread = threading.local()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_alive(thread: int) -> bool:
    return os.path.exists(f"/proc/self/task/{thread}")


class _Presence:
    """Dies with its thread's Python state."""


def _leave(thread: int) -> None:
    with _gate:
        _exiting.intersection_update([each for each in _exiting if _is_alive(each)])
        _exiting.add(thread)


def note_thread() -> None:
    """This thread uses the shared context."""
    if not hasattr(_this_thread, "presence"):
        _this_thread.presence = _Presence()
        weakref.finalize(_this_thread.presence, _leave, threading.get_native_id()).atexit = False


def new_lock() -> Any:
    """A reentrant lock, which is free in a child if another thread held it."""
    _locks.add(lock := threading.RLock())
    return lock


def _before() -> None:
    _gate.acquire()
    _this_thread.has_company = threading.active_count() > 1
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(map(_is_alive, _exiting)) and time.monotonic() < deadline:
        time.sleep(0.001)
    _exiting.clear()


def _in_child() -> None:
    _exiting.clear()
    _gate.release()
    for lock in (*_locks, *_locks_of_cached_properties()) if _this_thread.has_company else ():
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


def _locks_of_cached_properties() -> list[Any]:
    """Python 3.11 computes each under a lock."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("flydsl.") and module]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    members = (member for kind in classes for member in vars(kind).values())
    return [each.lock for each in members if type(each) is functools.cached_property and hasattr(each, "lock")]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)
