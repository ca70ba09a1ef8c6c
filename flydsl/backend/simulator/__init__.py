"""Runs a kernel's MLIR on the CPU, as its target would, and reports what a GPU would get wrong in silence."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flydsl.abi import KernelIR
from flydsl.backend.simulator.counters import LineCounts
from flydsl.backend.simulator.sessions import Session, sanitize_default, session

if TYPE_CHECKING:
    from flydsl.backend.simulator.kernel import Kernel

__all__ = ["LineCounts", "Session", "load", "sanitize_default", "session"]


def load(kernel: KernelIR) -> Kernel:
    """Translates a kernel, which can then be launched any number of times."""
    from flydsl.backend.simulator.kernel import Kernel

    return Kernel(kernel)
