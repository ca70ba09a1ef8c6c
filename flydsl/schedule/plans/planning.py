"""Turns a fused region and its pins into kernels, through the family of plans that can run it."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.sorts import sorts_of
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.elementwise.planning import THREADS
from flydsl.schedule.plans.families import family_of, family_with
from flydsl.schedule.plans.limits import check_threads
from flydsl.schedule.plans.records import (
    ElementwisePack,
    ElementwiseRank2,
    ElementwiseVector,
    Generic,
    KernelCall,
    Plan,
)
from flydsl.targets import Target


def plan_kernels(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    """Raises ScheduleError if no plan runs the region as pinned."""
    if pins.kind in (ElementwisePack, KernelCall):
        raise pins.refusal(f"{pins.kind.__name__} describes what flydsl chose, and cannot be pinned", "illegal", "plan")
    if len({contraction.family for contraction in region.contractions}) > 1:
        raise pins.refusal("no plan has both a dot and attention", "no plan")
    if region.run and (region.family != "dot" or any(r.run != region.run for r in region.column_reductions)):
        raise pins.refusal("only a convolution reduces each of its pictures, and then not all of them too", "no plan")
    family = family_of(region)
    if pins.kind and not issubclass(pins.kind, family.records) and not region.contractions:
        raise pins.refusal(f"{pins.kind.__name__} {_mismatch(pins.kind, region)}", "no plan", "plan")
    if pins.kind is Generic and not region.contractions:
        return [Kernel(region, _generic(region, target, pins), "", pins.lines)]
    return family.complete(region, target, pins)


def _mismatch(kind: type[Plan], region: Region) -> str:
    if region.family == "rows" and kind in (ElementwiseVector, ElementwiseRank2):
        return "cannot hold a reduction, and this stage's kernel has one"
    return f"needs {family_with(kind).needs}, and this stage's kernel has none"


def _generic(region: Region, target: Target, pins: Pins) -> Plan:
    if extra := sorted(pins.values.keys() - {"threads"}):
        raise pins.refusal(f"Generic has no layout to pin, such as {extra[0]}", "no plan", extra[0])
    if sorts_of(region):
        raise pins.refusal("Generic cannot sort; use RowPipeline", "no plan", "plan")
    if region.column_reductions:
        raise pins.refusal("Generic reduces rows or columns, not both", "no plan", "plan")
    check_threads(threads := pins.get("threads", THREADS), target, pins)
    return Generic(threads=threads)
