"""Hints about timing, which never change a result."""

from __future__ import annotations

from typing import Any

from flydsl import isa
from flydsl.dsl import trace
from flydsl.dsl.numeric import Int32
from flydsl.dsl.pointer import AddressSpace, as_pointer
from flydsl.errors import ArgumentError

_AMD_STEP_NANOSECONDS, _AMD_MOST_STEPS = 32, 127


def prefetch(ptr: Any) -> None:
    """Starts to bring the data at a global pointer into L2, on the targets that can."""
    pointer, target = as_pointer(ptr), trace.current_kernel("prefetch").target
    if pointer.address_space is not AddressSpace.Global:
        raise ArgumentError(f"ptr: prefetch needs a global pointer, not {pointer}")
    if isa.has("prefetch", target):
        trace.instruction("prefetch", pointer.ir_value())


def sleep(nanoseconds: int) -> None:
    """Idles for roughly this long, so that a spinning thread leaves the memory system to others."""
    target = trace.current_kernel("sleep").target
    if type(nanoseconds) is not int or not 0 <= nanoseconds < 1 << 31:
        raise ArgumentError(f"nanoseconds: expected a static, non-negative int, got {nanoseconds!r}")
    amount = min(nanoseconds // _AMD_STEP_NANOSECONDS, _AMD_MOST_STEPS) if target.vendor == "amd" else nanoseconds
    trace.instruction("sleep", Int32(amount).ir_value())
