"""Wait counts, the bare barrier, scheduling hints and scopes."""

from __future__ import annotations

from typing import Any

from flydsl.dsl import atomics, trace
from flydsl.dsl.numeric import Int16, Int32, Numeric
from flydsl.errors import ArgumentError
from flydsl.isa import has

_MFMA, _VMEM_READ, _DS_READ, _DS_WRITE = 0x8, 0x20, 0x100, 0x200


class SyncScope(atomics.SyncScope):
    """AMD's scopes. A `OneAs` form orders only the address space that the operation touches."""

    Agent, Workgroup, Wavefront = "agent", "workgroup", "wavefront"
    OneAs = SystemOneAs = "one-as"
    AgentOneAs, WorkgroupOneAs = "agent-one-as", "workgroup-one-as"
    WavefrontOneAs, SingleThreadOneAs = "wavefront-one-as", "singlethread-one-as"


def _static(value: Any, argument: str, most: int) -> int:
    if not hasattr(value, "__index__") or not 0 <= int(value) <= most:
        raise ArgumentError(f"{argument}: {value!r} is not a static integer from 0 to {most}")
    return int(value)


def _hint(name: str, dtype: type[Numeric] = Int32, /, **operands: Any) -> None:
    """A hint never changes a result, so a target without it can ignore it."""
    numbers = [_static(value, argument, 2 ** (dtype.width - 1) - 1) for argument, value in operands.items()]
    if has(name, trace.current_kernel(name).target):
        trace.instruction(name, *(dtype(number).ir_value() for number in numbers))


def sched_barrier(mask: int) -> None:
    """Only the kinds of instruction in `mask` may be moved across this point."""
    _hint("sched_barrier", mask=mask)


def sched_group_barrier(mask: int, size: int, group_id: int) -> None:
    """Asks for `size` instructions of the kinds in `mask` next, in the sequence numbered `group_id`."""
    _hint("sched_group_barrier", mask=mask, size=size, group_id=group_id)


def sched_mfma(cnt: int) -> None:
    sched_group_barrier(_MFMA, cnt, 0)


def sched_vmem(cnt: int) -> None:
    sched_group_barrier(_VMEM_READ, cnt, 0)


def sched_dsrd(cnt: int) -> None:
    sched_group_barrier(_DS_READ, cnt, 0)


def sched_dswr(cnt: int) -> None:
    sched_group_barrier(_DS_WRITE, cnt, 0)


def s_waitcnt(
    bitfield: int | None = None, *, vmcnt: int | None = None, lgkmcnt: int | None = None, expcnt: int | None = None
) -> None:
    """Waits until at most that many memory, LDS and export operations are unfinished. None does not wait."""
    target = trace.current_kernel("s_waitcnt").target
    is_cdna = target.matrix == "mfma"
    if bitfield is not None and (vmcnt, lgkmcnt, expcnt) != (None, None, None):
        raise ArgumentError("bitfield: give either it or the named counts")
    limits = (("vmcnt", vmcnt, 63), ("lgkmcnt", lgkmcnt, 15 if is_cdna else 63), ("expcnt", expcnt, 7))
    memory, lds, export = (most if count is None else _static(count, name, most) for name, count, most in limits)
    if has("s_wait_loadcnt", target):
        if bitfield not in (None, 0):
            raise ArgumentError(f"bitfield: {target} has separate counters; name them with vmcnt= and lgkmcnt=")
        for name, count in (("s_wait_loadcnt", vmcnt), ("s_wait_dscnt", lgkmcnt)):
            if count is not None or bitfield == 0:
                trace.instruction(name, Int16(count or 0).ir_value())
        return
    if bitfield is None and is_cdna:
        bitfield = (memory & 15) | export << 4 | lds << 8 | (memory >> 4) << 14
    elif bitfield is None:
        bitfield = export | lds << 4 | memory << 10
    trace.instruction("s_waitcnt", Int32(_static(bitfield, "bitfield", 0xFFFF)).ir_value())


def s_setprio(priority: int) -> None:
    """Raises or lowers this wave's claim on its SIMD. The hardware reads two bits: 0 is the default and 3 the most."""
    _hint("s_setprio", Int16, priority=priority)


def s_nop(count: int) -> None:
    """Idles for `count + 1` wait states."""
    _hint("s_nop", Int16, count=count)


def iglp_opt(variant: int) -> None:
    """Picks one of LLVM's own patterns for interleaving the enclosing loop's MFMA and LDS instructions."""
    _hint("iglp_opt", variant=variant)


def s_barrier() -> None:
    """Waits for the block's waves with no fence, so loads stay in flight. `s_waitcnt` must cover what others read."""
    trace.current_kernel("s_barrier")
    trace.instruction("s_barrier")
