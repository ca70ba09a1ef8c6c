"""What the simulator says about a program's step, in terms of the graph that the user wrote."""

from __future__ import annotations

import linecache
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.errors import KernelFault, user_location
from flydsl.schedule.plans.records import KernelCall

if TYPE_CHECKING:
    from flydsl.lower.steps import Step
    from flydsl.schedule.ir.buffers import Buffer

_OWN = ("flydsl.kernels.", "flydsl.lower.host_launcher")


def relocate(fault: KernelFault, step: Step) -> None:
    """Moves a fault in generated text to the line of the operation behind it, or else to that of the call."""
    if fault.location and fault.location.file.startswith("<generated"):
        line = linecache.getline(*fault.location)
        fault.message += f"\n    in {fault.location}: {line.strip()}"
        fault.location = next((origin for text, origin in step.origins.items() if text in line), user_location())
        fault.message = fault.message.replace(f"{fault.location}: ", "", 1)  # an assertion's own text names the line


class Coverage:
    """Which bytes of a row-major output have been stored."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._stored = buffer, np.zeros(buffer.size * buffer.dtype.itemsize, np.bool_)

    def __call__(self, offsets: Any, size: int) -> None:
        self._stored[offsets.reshape(-1, 1) + np.arange(size)] = True

    def require_whole(self, step: Step, position: int) -> None:
        if not self._stored.all():
            missing = ~self._stored.reshape(self._buffer.size, -1).all(axis=1)
            first = [int(k) for k in np.unravel_index(missing.argmax(), self._buffer.shape)]
            raise KernelFault(
                f"undefined value: {step.name} leaves {missing.sum():,} of the {missing.size:,} elements of its output "
                f"{position} unwritten, the first at {first}; an output starts out as garbage, also for atomics",
                kind="undefined value",
                location=step.origins.get(step.name),
            )


def coverages(step: Step) -> dict[Buffer, Coverage]:
    """For the outputs of the user's `fg.kernel_call`. flydsl's own kernels skip padding that nothing goes on to use."""
    launcher = step.captured.get(step.name) if isinstance(step.plan, KernelCall) and step.origins else None
    if launcher is None or str(getattr(launcher, "__module__", "")).startswith(_OWN):
        return {}
    return {buffer: Coverage(buffer) for buffer in step.writes}
