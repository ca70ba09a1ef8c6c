"""Hints about timing, which never change a result."""

from __future__ import annotations

from typing import Any

from flydsl import isa
from flydsl.dsl import trace
from flydsl.dsl.numeric import Int32
from flydsl.dsl.pointer import AddressSpace, as_pointer
from flydsl.errors import ArgumentError

_AMD_STEP_NANOSECONDS, _AMD_MOST_STEPS = 32, 127
_BULK_BYTES = 16


def prefetch(ptr: Any, nbytes: int | None = None) -> None:
    """Starts to bring the data at a global pointer into L2, on the targets that can.

    With `nbytes`, Hopper fetches that many; they and the address must then be multiples of 16.
    """
    pointer, target = as_pointer(ptr), trace.current_kernel("prefetch").target
    if pointer.address_space is not AddressSpace.Global:
        raise ArgumentError(f"ptr: prefetch needs a global pointer, not {pointer}")
    if nbytes is not None and (type(nbytes) is not int or not 0 < nbytes < 1 << 31 or nbytes % _BULK_BYTES):
        raise ArgumentError(f"nbytes: expected a static, positive multiple of {_BULK_BYTES}, got {nbytes!r}")
    if nbytes and isa.has("prefetch_bulk", target):
        trace.instruction("prefetch_bulk", pointer.ir_value(), Int32(nbytes).ir_value())
    elif isa.has("prefetch", target):
        trace.instruction("prefetch", pointer.ir_value())


def sleep(nanoseconds: int) -> None:
    """Idles for roughly this long, so that a spinning thread leaves the memory system to others."""
    target = trace.current_kernel("sleep").target
    if type(nanoseconds) is not int or not 0 <= nanoseconds < 1 << 31:
        raise ArgumentError(f"nanoseconds: expected a static, non-negative int, got {nanoseconds!r}")
    amount = min(nanoseconds // _AMD_STEP_NANOSECONDS, _AMD_MOST_STEPS) if target.vendor == "amd" else nanoseconds
    trace.instruction("sleep", Int32(amount).ir_value())
