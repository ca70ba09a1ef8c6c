"""Lets a kernel run from the end of its tensor, where the kernel before it stopped and the cache still holds data."""

from __future__ import annotations

from dataclasses import replace

from flydsl.schedule.fusion.cost import bytes_moved
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.pipeline import Scheduled
from flydsl.schedule.plans.records import SWEEPING, ElementwiseRank2, ElementwiseVector
from flydsl.schedule.plans.rows.geometry import Geometry

CACHED_BYTES = 16 << 20  # a smaller tensor stays in the last-level cache whole
FINISHING_BYTES = CACHED_BYTES // 4  # a kernel that moves less leaves the cache as it was


def _can_turn(kernel: Kernel) -> bool:
    """Whether its blocks are independent, and each takes one stretch of memory."""
    if isinstance(kernel.plan, SWEEPING):
        g = Geometry.of(kernel.plan, kernel.region)
        return g.blocks == g.groups and not (g.strided or g.resident or getattr(kernel.plan, "prefetch", None))
    is_plain = isinstance(kernel.plan, ElementwiseVector | ElementwiseRank2)
    return is_plain and not any(store.scatters for store in kernel.stores)


def with_directions(scheduled: Scheduled) -> Scheduled:
    recent: set[Buffer] = set()  # the large buffers whose ends were used last
    backwards = set()
    for kernel in () if scheduled.persistent else scheduled.kernels:
        rereads = any(scheduled.memory(buffer) in recent for buffer in kernel.reads)
        if rereads and _can_turn(kernel) and bytes_moved(kernel.region) > CACHED_BYTES:
            backwards.add(kernel)
        touched = {scheduled.memory(buffer) for buffer in (*kernel.reads, *kernel.writes)}
        if sum(buffer.nbytes for buffer in touched) > FINISHING_BYTES:
            recent = {buffer for buffer in touched if buffer.nbytes > CACHED_BYTES and kernel not in backwards}
    return replace(scheduled, backwards=frozenset(backwards))
