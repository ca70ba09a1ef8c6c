"""Lets a kernel run from the end of its tensor, where the kernel before it stopped and the cache still holds data."""

from __future__ import annotations

from dataclasses import replace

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
    groups = []
    for group in scheduled.groups:
        kernels = []
        for kernel in group.kernels:
            touched = {scheduled.memory(buffer) for buffer in (*kernel.reads, *kernel.writes)}
            turns = any(scheduled.memory(buffer) in recent for buffer in kernel.reads) and _can_turn(kernel)
            if sum(buffer.nbytes for buffer in touched) > FINISHING_BYTES:
                recent = {buffer for buffer in touched if buffer.nbytes > CACHED_BYTES and not turns}
            kernels.append(replace(kernel, backwards=True) if turns else kernel)
        groups.append(replace(group, kernels=tuple(kernels)))
    return scheduled if scheduled.persistent else replace(scheduled, groups=tuple(groups))
