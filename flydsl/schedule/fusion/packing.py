"""Packs small elementwise kernels that do not depend on each other into one launch, as an optimiser's step needs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from flydsl.schedule.fusion.cost import LAUNCH_BYTES, bytes_moved
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Packed
from flydsl.schedule.pipeline import Fused, Scheduled
from flydsl.schedule.plans.elementwise.bins import on_chip
from flydsl.schedule.plans.elementwise.planning import THREADS
from flydsl.schedule.plans.records import ElementwisePack, ElementwiseVector
from flydsl.schedule.validate import MAX_ARGUMENTS

MAX_BYTES = 32 * LAUNCH_BYTES  # beside a larger kernel, a launch costs next to nothing
MAX_MEMBERS = 48
LOOK_BACK = 8  # packs that a kernel tries to join


def pack(scheduled: Scheduled) -> Scheduled:
    """Moves a kernel up to an earlier pack if nothing in between touches its memory."""
    launches: list[list[Fused]] = []
    packs: list[int] = []
    last_read: dict[Buffer, int] = defaultdict(lambda: -1)
    last_written: dict[Buffer, int] = defaultdict(lambda: -1)
    for group in scheduled.groups:
        reads = [scheduled.memory(buffer) for kernel in group.kernels for buffer in kernel.reads]
        writes = [scheduled.memory(buffer) for kernel in group.kernels for buffer in kernel.writes]
        after = max([-1, *(last_written[b] for b in reads + writes), *(last_read[b] for b in writes)])
        place = len(launches)
        if _is_small(group) and not on_chip(group.kernels[0], scheduled.target):
            # Moving up would keep a large temporary alive for longer.
            stays = any(buffer.role == "temporary" and buffer.nbytes > LAUNCH_BYTES for buffer in writes)
            near = (at for at in packs[-LOOK_BACK:] if at > after and (not stays or at == len(launches) - 1))
            place = next((at for at in near if _can_share([*launches[at], group])), place)
            # A pinned kernel counts too, or pinning one that is alone would change what the others join.
            packs += [place] * (place == len(launches))
        launches += [[]] * (place == len(launches))
        launches[place].append(group)
        last_read.update({buffer: max(last_read[buffer], place) for buffer in reads})
        last_written.update(dict.fromkeys(writes, place))
    return replace(scheduled, groups=tuple(groups[0] if len(groups) == 1 else _join(groups) for groups in launches))


def _is_small(group: Fused) -> bool:
    kernel, *others = group.kernels
    return not others and isinstance(kernel.plan, ElementwiseVector) and bytes_moved(kernel.region) <= MAX_BYTES


def _can_share(groups: list[Fused]) -> bool:
    arguments = sum(len(group.kernels[0].reads) + len(group.kernels[0].writes) for group in groups)
    is_pinned = any(group.kernels[0].pinned for group in groups)
    return not is_pinned and len(groups) <= MAX_MEMBERS and arguments <= MAX_ARGUMENTS


def _join(groups: list[Fused]) -> Fused:
    parts = tuple(group.kernels[0] for group in groups)
    plan = ElementwisePack(threads=THREADS, parts=len(parts))
    kernel = Packed(parts[0].region, plan, "small kernels that are independent share a launch", parts=parts)
    boundaries = {value: reason for group in groups for value, reason in group.boundaries.items()}
    return Fused(tuple(value for group in groups for value in group.members), (kernel,), boundaries)
