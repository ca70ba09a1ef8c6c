"""A worker process that is replaced when it fails, since a GPU fault spoils every later call in its process."""

from __future__ import annotations

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class JobFailed(Exception):
    pass


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _serve(connection: Connection) -> None:
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            traceback.print_exc(limit=-6)
            connection.send((None, describe_error(error)))


class Worker:
    def __init__(self) -> None:
        self._running: tuple[Any, Connection] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> Any:
        if self._running is None:
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._running = process, ours
        connection = self._running[1]
        try:
            connection.send((function, arguments))
            result, problem = connection.recv() if connection.poll(seconds) else (None, f"no result in {seconds} s")
        except (EOFError, OSError):
            result, problem = None, "the process died"
        if problem is not None:
            self.close()
            raise JobFailed(problem)
        return result

    def close(self) -> None:
        if self._running is not None:
            process, connection = self._running
            process.kill()
            process.join()
            connection.close()
            self._running = None
