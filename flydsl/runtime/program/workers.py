"""Traces kernels and generates their code in other processes, while this one goes on planning.

A worker leaves its results in the disk cache. Whatever is not there when it is needed, this process makes itself. So a
worker that is late or fails costs only time, and an error is raised where it would be without workers.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from flydsl.dsl import forks
from flydsl.errors import ArgumentError
from flydsl.runtime import environment
from flydsl.runtime.launch.launcher import Launcher
from flydsl.schedule.plans.memo import sharing_plans

MOST_WORKERS = 8  # one planner cannot feed more
BACKLOG = 4  # kernels that wait, for each worker that starts; starting takes as long as tracing that many
IDLE_SECONDS = 20  # long enough for a backward pass to find the forward pass's workers


def most_workers() -> int:
    text = os.environ.get("FLYDSL_COMPILE_WORKERS", "").strip()
    if text and not re.fullmatch("[0-9]{1,3}", text):
        raise ArgumentError(f"FLYDSL_COMPILE_WORKERS: {text!r} is not a count of processes")
    if not environment.flag("FLYDSL_RUNTIME_ENABLE_CACHE", default=True) or not sys.executable:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(text) if text else min(cores - 1, MOST_WORKERS)


class PendingLauncher(Launcher):
    """Is made when it is first used. `make` finds it in the disk cache, if a worker has run `job` by then."""

    def __init__(self, make: Callable[[], Launcher], job: Callable[[], object]) -> None:
        self._make, self._job, self._lock = make, job, forks.new_lock()
        self._settings = {name: value for name, value in os.environ.items() if name.startswith("FLYDSL_")}
        self._listeners: list[Callable[[], object]] = []
        self.is_made = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self.is_made:
            raise AttributeError(name)
        self.finish()
        return getattr(self, name)

    def when_made(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)
        if self.is_made:
            self._notify()

    def finish(self, worker: _Worker | None = None) -> None:
        with self._lock:
            if not self.is_made:
                if worker:
                    worker.run(self._job, self._settings)
                vars(self).update(vars(self._make()))
                self.is_made = True
        self._notify()

    def _notify(self) -> None:
        while True:
            try:
                listener = self._listeners.pop()
            except IndexError:
                return
            listener()


class _Worker:
    def __init__(self) -> None:
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "flydsl.runtime.program.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=variables | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._wait()

    def run(self, job: Callable[[], object], settings: dict[str, str]) -> None:
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((job, settings), self.process.stdin)
            self.process.stdin.flush()
        self._wait()

    def _wait(self) -> None:
        self.is_ready = bool(self.process.stdout.read(1))

    def close(self) -> None:
        self.process.terminate()
        with contextlib.suppress(OSError):
            self.process.__exit__(None, None, None)


class _Pool:
    """A thread drives each worker. A worker ends when it has been idle for a while, or when this process ends."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[PendingLauncher] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def offer(self, launchers: list[PendingLauncher]) -> None:
        """The last of a batch's launchers is new."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        wanted = min(sum(not launcher.is_made for launcher in launchers) // BACKLOG, most_workers())
        for launcher in launchers[-1:] if self._threads else launchers if wanted else ():
            self._waiting.put(launcher)
        if len(self._threads) < wanted:
            self._threads.append(threading.Thread(target=self._serve, name="flydsl-compile", daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        with contextlib.suppress(OSError, queue.Empty), contextlib.closing(_Worker()) as worker:
            while worker.is_ready:
                launcher = self._waiting.get(timeout=IDLE_SECONDS)
                with contextlib.suppress(Exception):  # it is raised again for whoever uses the launcher
                    launcher.finish(worker)


@dataclass
class Batch:
    """What is compiled together. `binaries` says whether those will be wanted, even without a GPU."""

    binaries: bool
    launchers: list[PendingLauncher] = field(default_factory=list)
    afterwards: list[Callable[[], object]] = field(default_factory=list)

    def put_off(self, make: Callable[[], Launcher], job: Callable[[], object]) -> Launcher:
        """`job` is pickled."""
        if not most_workers():
            return make()
        self.launchers.append(PendingLauncher(make, job))
        _pool.offer(self.launchers)
        return self.launchers[-1]


_pool = _Pool()
_batch: ContextVar[Batch | None] = ContextVar("batch", default=None)
current_batch = _batch.get
os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


@contextlib.contextmanager
def batch(binaries: bool = False) -> Iterator[Batch]:
    """Its programs share plans. When the outermost such block ends, launchers are made and actions have run."""
    if outer := _batch.get():
        yield outer
        return
    token = _batch.set(mine := Batch(binaries))
    try:
        with sharing_plans():
            yield mine
    finally:
        _batch.reset(token)
    for launcher in reversed(mine.launchers):  # the workers take them from the other end
        launcher.finish()
    for action in mine.afterwards:
        action()


def afterwards(action: Callable[[], object]) -> None:
    """Runs what needs launchers: at the end of the batch if that has any to wait for, and else at once."""
    if (mine := _batch.get()) and mine.launchers:
        mine.afterwards.append(action)
    else:
        action()
