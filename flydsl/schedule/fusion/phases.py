"""Gives a program's kernels blocks of one size, so that `Schedule.persistent` can make them the phases of one."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.pipeline import PHASE_THREADS, Fused, Scheduled, main_kernel
from flydsl.schedule.plans.attention.records import FlashAttention, MaskSurvey
from flydsl.schedule.plans.dot.records import BlockTile, MmaTile
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.records import ElementwiseVector, Generic
from flydsl.targets import Target


def with_equal_blocks(scheduled: Scheduled) -> Scheduled:
    """A kernel whose plan is pinned, or has no such block, stays as it is; printing then refuses it."""
    if not scheduled.persistent:
        return scheduled
    groups = tuple(_planned_again(group, scheduled.target) for group in scheduled.groups)
    return replace(scheduled, groups=groups, fused=groups)


def _choices(kernel: Kernel, target: Target) -> list[dict[str, int]]:
    """Fields that give its kind of plan such a block."""
    warps, plan = PHASE_THREADS // target.wave, kernel.plan
    if isinstance(plan, FlashAttention):
        return [{"warps": warps} | ({"share_keys": True} if plan.share_keys else {})]
    if isinstance(plan, MmaTile) and plan.warps_k:
        return [{"warps_n": n, "warps_k": warps // n} for n in (min(plan.warps_n or 1, warps), 1)]
    if isinstance(plan, MmaTile):
        return [{"warps_m": m, "warps_n": warps // m} for m in (2, 1, 4, 8) if m <= warps]
    if isinstance(plan, BlockTile):
        tm = 4 if (plan.bm or 0) > 16 else 1
        return [{"bm": 16 * tm, "bn": 64, "tm": tm, "tn": 4}]
    return [{"threads": PHASE_THREADS}]


def _planned_again(group: Fused, target: Target) -> Fused:
    kernels = list(group.kernels)
    for fields in _choices(group.main, target) if group.region else ():
        with contextlib.suppress(ScheduleError):
            pins = replace(group.pins, values=fields | group.pins.values)
            kernels = plan_kernels(group.region, target, pins)  # type: ignore[arg-type]
            break
    main = main_kernel(kernels)
    return replace(group, kernels=tuple(each if each is main else resized(each, target) for each in kernels))


def resized(kernel: Kernel, target: Target) -> Kernel:
    """For a kernel that prepares for a main one, finishes its work, or copies its result."""
    if isinstance(kernel.plan, ElementwiseVector | Generic | MaskSurvey):
        return replace(kernel, plan=replace(kernel.plan, threads=PHASE_THREADS))
    with contextlib.suppress(ScheduleError):
        fields = {"threads": PHASE_THREADS} | ({"blocks": 1} if "blocks" in kernel.plan.pinned() else {})
        first, *others = plan_kernels(kernel.region, target, Pins(type(kernel.plan), fields))
        if not others and not kernel.partials:
            return first
    return kernel
