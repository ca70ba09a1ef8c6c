"""Compiles many cases side by side, while whatever is timed has the GPU to itself."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import math
import os
import queue
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.isolation import JobFailed, Worker
from flydsl.backend.devices import replay

CORES = len(os.sched_getaffinity(0))
JOBS = min(max(CORES - 2, 1), 14)  # more could fill the GPU's memory

_is_alone = False


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Waits until no other benchmark of this user is in such a block. Blocks may nest."""
    global _is_alone
    if _is_alone:
        yield
        return
    with Path(tempfile.gettempdir(), f"flydsl-benchmarks-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _is_alone = True
        try:
            yield
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        finally:
            _is_alone = False
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a forked process has the file too


@functools.cache
def _let_tuners_time_alone() -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    for owner, name in ((benchmarker, "benchmark_gpu"), (replay, "time_replays")):
        setattr(owner, name, alone()(getattr(owner, name)))


def _run(function: Callable[..., Any], arguments: Sequence[Any], has_company: bool) -> Any:
    if torch.cuda.is_available():
        _let_tuners_time_alone()
        if has_company:  # there is a worker for each core already
            torch._inductor.config.compile_threads = 1
    try:
        return function(*arguments)
    finally:
        torch.cuda.empty_cache()


def side_by_side(
    function: Callable[..., Any],
    cases: Mapping[str, Sequence[Any]],
    jobs: int,
    seconds: float,
    all_seconds: float = math.inf,
    is_spoiled: Callable[[Any], bool] = lambda result: False,
) -> Iterator[tuple[str, Any]]:
    """Calls `function` with each case's arguments in worker processes, and gives each result or `JobFailed` as it ends.

    A worker is replaced after a failure, and after a result that `is_spoiled`.
    """
    workers, idle, deadline = [Worker() for _ in range(jobs)], queue.LifoQueue[Worker](), time.monotonic() + all_seconds
    for worker in workers:
        idle.put(worker)

    def call(arguments: Sequence[Any]) -> Any:
        worker, left = idle.get(), round(min(seconds, deadline - time.monotonic()), 1)
        try:
            if left <= 0:
                raise JobFailed("no time was left")
            if is_spoiled(result := worker.call(_run, function, arguments, jobs > 1, seconds=left)):
                worker.close()
            return result
        except JobFailed as failure:
            return failure
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(call, arguments): name for name, arguments in cases.items()}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


def positive(text: str) -> int:
    """The type of a command's `--jobs`."""
    if (count := int(text)) < 1:
        raise ValueError(text)
    return count
