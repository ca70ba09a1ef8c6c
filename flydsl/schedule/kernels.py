"""Turns a fused region and its pins into kernels: one, or two when a reduction is finished in a second."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from flydsl.errors import Location
from flydsl.graph.ir import Number
from flydsl.schedule.buffers import Buffer
from flydsl.schedule.choose_elementwise import THREADS, choose_elementwise
from flydsl.schedule.choose_rows import choose_rows
from flydsl.schedule.geometry import Geometry
from flydsl.schedule.limits import check_threads
from flydsl.schedule.pins import Pins
from flydsl.schedule.plans import ElementwiseRank2, ElementwiseVector, Generic, Plan, ReductionAtomic, ReductionTree
from flydsl.schedule.region import Region, Store
from flydsl.schedule.rewrites import Sinks, cut, direct_sinks
from flydsl.schedule.scalar import COL, ROW, Expr, Load, in_order
from flydsl.targets import Target


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. The reductions in `sinks` end elsewhere, and so do the stores that wait for them."""

    region: Region
    plan: Plan
    reason: str
    pinned: dict[str, Location | None] = field(default_factory=dict)
    sinks: Sinks = field(default_factory=dict)

    @cached_property
    def stores(self) -> list[Store]:
        deferred = {"row" if reduction.over == COL else "column" for reduction in self.sinks}
        return [store for store in self.region.stores if store.placement not in deferred]

    @cached_property
    def exprs(self) -> list[Expr]:
        return in_order([*(store.value for store in self.stores), *self.sinks])

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(e.buffer for e in self.exprs if isinstance(e, Load)))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        sunk = (sink.buffer for sinks in self.sinks.values() for sink in sinks)
        return (*(store.buffer for store in self.stores), *sunk)

    @property
    def fills(self) -> tuple[tuple[Buffer, Number], ...]:
        if not isinstance(self.plan, ReductionAtomic):
            return ()
        return tuple((s.buffer, r.combiner.identity[0]) for r, (s,) in self.sinks.items() if r.combiner != "online")


def plan_kernels(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    """Raises ScheduleError if no plan runs the region as pinned."""
    if pins.kind is Generic:
        return [Kernel(region, _generic(region, target, pins), "", pins.lines)]
    if pins.kind and (pins.kind in (ElementwiseVector, ElementwiseRank2)) != region.is_elementwise:
        message = "has none" if region.is_elementwise else "has one"
        needs = "needs a reduction" if region.is_elementwise else "cannot hold a reduction"
        raise pins.refusal(f"{pins.kind.__name__} {needs}, and this stage's kernel {message}", "no plan", "plan")
    if region.is_elementwise:
        return [Kernel(region, *choose_elementwise(region, target, pins), pins.lines)]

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
    final_plan, final, _ = choose_rows(final, target, Pins(ReductionTree, {"blocks": 1}))
    return [replace(first, sinks=sinks), Kernel(final, final_plan, "it joins the parts that the last kernel left")]


def _generic(region: Region, target: Target, pins: Pins) -> Plan:
    if extra := sorted(pins.values.keys() - {"threads"}):
        raise pins.refusal(f"Generic has no layout to pin, such as {extra[0]}", "no plan", extra[0])
    if region.column_reductions:
        raise pins.refusal("Generic reduces rows or columns, not both", "no plan", "plan")
    check_threads(threads := pins.get("threads", THREADS), target, pins)
    return Generic(threads=threads)
