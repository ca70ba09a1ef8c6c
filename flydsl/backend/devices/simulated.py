"""The simulator, behind the launch interface of a GPU."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flydsl.abi import KernelIR
from flydsl.backend.devices.device import Geometry, check_geometry, discovery_failure
from flydsl.errors import TargetError, user_location

LARGE_JOB_THREADS = 1 << 20
_said_so = False


class Region(NamedTuple):
    """Host memory that a simulated kernel may touch."""

    address: int
    size: int
    writable: bool
    name: str
    on_store: Callable[[Any, int], None] | None = None  # hears the offsets and the size of each plain store


class SimulatedKernel:
    def __init__(self, kernel: KernelIR) -> None:
        from flydsl.backend import simulator

        if kernel.libraries:
            waiting = any(library.post_load for library in kernel.libraries)
            unmet = ", so no module is loaded for its post-load processors" if waiting else ""
            raise TargetError(
                f"{kernel.name} calls LLVM bitcode, which needs a GPU: the simulator cannot run it{unmet}"
            )
        self._kernel = kernel
        self._translated = simulator.load(kernel)

    def launch(
        self,
        memory: Sequence[Region],
        sanitize: bool,
        geometry: Geometry,
        stream: int,
        arguments: Sequence[Any],
        dependent: bool = False,
    ) -> None:
        """Runs to the end, so streams mean nothing here."""
        if not check_geometry(self._kernel, geometry):
            return
        if math.prod(geometry[:6]) >= LARGE_JOB_THREADS:
            _say_once(self._kernel)
        values = [
            value.to_bytes(2, "little", signed=True) if parameter == "bf16" else value
            for parameter, value in zip(self._kernel.parameters, arguments, strict=True)
        ]
        self._translated.launch(geometry[:3], geometry[3:6], geometry[6], values, memory, sanitize, dependent)


def _say_once(kernel: KernelIR) -> None:
    global _said_so
    if not _said_so:
        _said_so = True
        message = f"{kernel.name} is running on flydsl's CPU simulator of {kernel.target}, which is slow at this size"
        for vendor in ("amd", "nvidia"):
            if reason := discovery_failure(vendor):
                message += f". The {vendor.upper()} GPU is out of reach: {reason}"
        file, line = user_location() or ("flydsl", 0)
        warnings.warn_explicit(message, RuntimeWarning, file, line)
