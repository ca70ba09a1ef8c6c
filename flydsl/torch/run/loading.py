"""Generates and loads kernels on other threads, while the next programs are planned.

LLVM works in processes of its own and the driver releases the interpreter, so these threads do run side by side.
"""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch

from flydsl.errors import TargetError
from flydsl.runtime import placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.program.program import Program

MOST_THREADS = 8  # each keeps an LLVM process, and one planner cannot feed more


class Loader:
    """Its `with` block ends when all are loaded. A kernel that fails here fails again, and says why, at its launch."""

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "flydsl-load")
        self._started: set[Kernel] = set()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._pool.shutdown(cancel_futures=failure is not None)

    def start(self, program: Program, device: torch.device) -> None:
        if device.type == "meta" or not program.kernels:
            return
        with contextlib.suppress(TargetError):
            gpu = placement.place([arrays.view(torch.empty(1, device=device), "device")], program.target).gpu
            for kernel in (launched.kernel for launched in program.kernels):
                if gpu is not None and kernel not in self._started:
                    self._started.add(kernel)
                    self._pool.submit(kernel.on, gpu)
