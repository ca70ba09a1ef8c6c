"""Generates and loads kernels on other threads, while the next programs are planned.

LLVM works in processes of its own and the driver releases the interpreter, so these threads do run side by side.
"""

from __future__ import annotations

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch

from flydsl.errors import TargetError
from flydsl.runtime import placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.program import workers
from flydsl.runtime.program.program import Program

MOST_THREADS = 8  # each keeps an LLVM process, and one planner cannot feed more


class Loader:
    """Its `with` block ends when all are loaded. A kernel that fails here fails again, and says why, at its launch."""

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "flydsl-load")
        self._started: set[Kernel] = set()
        self._blocks = contextlib.ExitStack()
        self._blocks.push(lambda failure, *_: self._pool.shutdown(cancel_futures=failure is not None))
        self._blocks.enter_context(workers.batch())
        return self

    def __exit__(self, *failure: Any) -> None:
        self._blocks.__exit__(*failure)

    def start(self, program: Program, device: torch.device) -> None:
        if device.type == "meta" or not program.buffers.launchers:
            return
        with contextlib.suppress(TargetError):
            gpu = placement.place([arrays.view(torch.empty(1, device=device), "device")], program.target).gpu
            for launcher in program.buffers.launchers if gpu is not None else ():
                launcher.when_made(functools.partial(self._load, launcher, gpu))

    def _load(self, launcher: Launcher, gpu: Any) -> None:
        for kernel in launcher.kernels:
            if kernel not in self._started:
                self._started.add(kernel)
                with contextlib.suppress(RuntimeError):  # the block has ended, and the launch will load it
                    self._pool.submit(kernel.on, gpu)
