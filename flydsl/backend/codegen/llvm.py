"""LLVM's optimiser and code generators, in worker processes: an error in them ends the process that it is in."""

from __future__ import annotations

import atexit
import base64
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flydsl.errors import CompileError


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    data_layout: str
    emits_objects: bool
    provided: tuple[str, ...] = ()  # functions that the driver defines
    immovable: tuple[str, ...] = ()  # prefixes of intrinsics that LLVM would wrongly sink into a branch
    options: tuple[str, ...] = ()  # LLVM's own; they persist, so a triple's machines must all set the same ones
    loop_head: int = 16  # the most instructions that LLVM copies to move a loop's test to its end


@dataclass(frozen=True)
class Generated:
    optimized: str
    assembly: str
    object: bytes


class _Worker:
    def __init__(self) -> None:
        # An import path that was built at run time must reach the worker too.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("llvm_worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        except OSError as error:
            raise CompileError(f"cannot start the code generator with {sys.executable}: {error}") from error

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        requests: Any = self._process.stdin
        replies: Any = self._process.stdout
        self._log.seek(0, os.SEEK_END)
        start = self._log.tell()
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
        line = replies.readline()
        if line.endswith(b"\n"):
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(start)
        said = self._log.read().decode(errors="replace").strip()
        return {"error": said or f"the code generator ended with status {status}"}

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.__exit__(None, None, None)
        self._log.close()


_idle: list[_Worker] = []  # a worker serves one thread at a time; append and pop are atomic
_inherited: list[_Worker] = []  # the parent's, kept so that a forked child neither uses nor finalises them


def _forget_workers() -> None:
    _inherited.extend(_idle)
    _idle.clear()


@atexit.register
def _close_workers() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def warm_up() -> None:
    """Starts a worker if none is waiting, so that it loads LLVM while the caller gets a kernel ready."""
    if not _idle:
        _idle.append(_Worker())


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while not (worker := _idle.pop()).alive:
            worker.close()
        return worker
    return _Worker()


@functools.cache
def _known_options() -> frozenset[str]:
    """LLVM ignores an option that it does not know. Asked for its list, it prints that and ends the process."""
    with contextlib.closing(_Worker()) as worker:
        listing = worker.ask({"loop_head": 0, "own_options": ["-help-list-hidden"]})["error"]
    return frozenset(re.findall(r"(?m)^ +--?([\w-]+)", listing))


def generate(
    text: str,
    kernel: str,
    machine: Machine,
    libraries: Sequence[bytes],
    keep_optimized: bool,
    listing: bool,
    options: Sequence[str] = (),
) -> Generated:
    """Links `libraries` into the LLVM IR `text`, optimises it and generates code.

    An object's `listing` in assembly takes a second run of the code generator. `options` are this kernel's own.
    """
    for name in (option[1:].partition("=")[0] for option in options):
        if name not in _known_options():
            raise CompileError(f"llvm_options: this LLVM has no option {name!r}")
    request = {
        "text": text,
        "kernel": kernel,
        "triple": machine.triple,
        "cpu": machine.cpu,
        "features": machine.features,
        "object": machine.emits_objects,
        "provided": machine.provided,
        "immovable": machine.immovable,
        "options": machine.options,
        "loop_head": machine.loop_head,
        "own_options": list(options),
        "libraries": [base64.b64encode(library).decode() for library in libraries],
        "keep_optimized": keep_optimized,
        "listing": listing,
    }
    worker = _take_worker()
    try:
        reply = worker.ask(request)
    except BaseException:
        worker.close()  # its late reply would answer the next request
        raise
    if worker.alive and not options:  # LLVM cannot unset an option
        _idle.append(worker)
    else:
        worker.close()
    if "error" in reply:
        reason = "\n".join(reply["error"].strip().splitlines()[:8])[:1500]
        raise CompileError(f"LLVM cannot compile {kernel} for {machine.cpu}: {reason}")
    return Generated(reply["optimized"], reply["assembly"], base64.b64decode(reply["object"]))
