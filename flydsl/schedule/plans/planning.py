"""Turns a fused region and its pins into kernels: one, or two when a reduction is finished in a second."""

from __future__ import annotations

from dataclasses import replace

from flydsl.schedule.fusion.rewrites import cut, direct_sinks
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.elementwise import THREADS, choose_elementwise
from flydsl.schedule.plans.families import hook
from flydsl.schedule.plans.limits import check_threads
from flydsl.schedule.plans.records import (
    ElementwisePack,
    ElementwiseRank2,
    ElementwiseVector,
    Generic,
    KernelCall,
    Plan,
    ReductionAtomic,
    Scan,
)
from flydsl.schedule.plans.rows.choose_rows import choose_rows, finishing_kernel
from flydsl.schedule.plans.rows.choose_scan import choose_scan
from flydsl.schedule.plans.rows.geometry import Geometry
from flydsl.targets import Target


def plan_kernels(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    """Raises ScheduleError if no plan runs the region as pinned."""
    if pins.kind in (ElementwisePack, KernelCall):
        raise pins.refusal(f"{pins.kind.__name__} describes what flydsl chose, and cannot be pinned", "illegal", "plan")
    if len({contraction.family for contraction in region.contractions}) > 1:
        raise pins.refusal("no plan has both a dot and attention", "no plan")
    if region.family:
        return hook(region.family, "plan_{}")(region, target, pins)
    if pins.kind and pins.kind.__module__ != Generic.__module__:
        raise pins.refusal(f"{pins.kind.__name__} is for matrix products, and this kernel has none", "no plan", "plan")
    if pins.kind is Generic:
        return [Kernel(region, _generic(region, target, pins), "", pins.lines)]
    if pins.kind and (pins.kind in (ElementwiseVector, ElementwiseRank2)) != region.is_elementwise:
        message = "has none" if region.is_elementwise else "has one"
        needs = "needs a reduction" if region.is_elementwise else "cannot hold a reduction"
        raise pins.refusal(f"{pins.kind.__name__} {needs}, and this stage's kernel {message}", "no plan", "plan")
    if region.is_elementwise:
        return [Kernel(region, *choose_elementwise(region, target, pins), pins.lines)]
    if region.scans and (kernel := choose_scan(region, target, pins)):
        return [kernel]
    if pins.kind is Scan:
        raise pins.refusal("Scan needs a scan, and this stage's kernel has none", "no plan", "plan")

    plan, region, reason = choose_rows(region, target, pins)
    geometry, first = Geometry.of(plan, region), Kernel(region, plan, reason, pins.lines)
    if geometry.resident:
        sinks, final = cut(region, ROW, geometry.resident * geometry.rows, parts_fastest=False)
    elif isinstance(plan, ReductionAtomic):
        if direct := direct_sinks(region):
            return [replace(first, sinks=direct)]
        sinks, final = cut(region, COL, 1, parts_fastest=False)
    elif geometry.parts > 1:
        sinks, final = cut(region, COL, geometry.parts, parts_fastest=not geometry.strided)
    else:
        return [first]
    return [replace(first, sinks=sinks), finishing_kernel(final, target)]


def _generic(region: Region, target: Target, pins: Pins) -> Plan:
    if extra := sorted(pins.values.keys() - {"threads"}):
        raise pins.refusal(f"Generic has no layout to pin, such as {extra[0]}", "no plan", extra[0])
    if region.column_reductions:
        raise pins.refusal("Generic reduces rows or columns, not both", "no plan", "plan")
    check_threads(threads := pins.get("threads", THREADS), target, pins)
    return Generic(threads=threads)
