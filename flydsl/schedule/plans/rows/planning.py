"""Turns a region with reductions or scans into kernels: one, or two when a reduction is finished in a second."""

from __future__ import annotations

from dataclasses import replace

from flydsl.schedule.fusion.splitting import cut, direct_partials
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.records import (
    SWEEPING,
    ReductionAtomic,
    ReductionTree,
    Scan,
)
from flydsl.schedule.plans.rows.choose_rows import choose_rows, finishing_kernel
from flydsl.schedule.plans.rows.choose_scan import choose_scan
from flydsl.schedule.plans.rows.choose_sort import check_sort, with_threads
from flydsl.schedule.plans.rows.geometry import Geometry
from flydsl.targets import Target

MOST_PARTS_IN_A_BLOCK = 8192  # short rows leave more, which are then joined in two steps


def plan_rows(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    if region.scans and (kernel := choose_scan(region, target, pins)):
        return [kernel]
    if pins.kind is Scan:
        raise pins.refusal("Scan needs a scan, and this stage's kernel has none", "no plan", "plan")

    plan, region, reason = choose_rows(region, target, with_threads(region, target, pins))
    check_sort(plan, region, pins)
    geometry, first = Geometry.of(plan, region), Kernel(region, plan, reason, pins.lines)
    if geometry.resident:
        partials, final = cut(region, ROW, geometry.resident * geometry.rows, parts_fastest=False)
        if final.cols > MOST_PARTS_IN_A_BLOCK:
            return [replace(first, partials=partials), *plan_rows(final, target, Pins(ReductionTree))]
    elif isinstance(plan, ReductionAtomic):
        if direct := direct_partials(region):
            return [replace(first, partials=direct)]
        partials, final = cut(region, COL, 1, parts_fastest=False)
    elif geometry.parts > 1:
        partials, final = cut(region, COL, geometry.parts, parts_fastest=not geometry.strided)
    else:
        return [first]
    return [replace(first, partials=partials), finishing_kernel(final, target)]


def check_rows(kernel: Kernel, target: Target) -> list[str]:
    plan, problems = kernel.plan, []
    if isinstance(plan, SWEEPING):
        geometry = Geometry.of(plan, kernel.region)
        if geometry.threads > target.max_threads or geometry.shared_bytes(target) > target.shared_bytes:
            problems.append(f"needs more threads or shared memory than {target} has")
    if isinstance(plan, ReductionAtomic) and len(kernel.fills) != len(kernel.region.reductions):
        problems.append("adds into memory that nothing fills")
    return problems
