"""Turns a region with attention into kernels: its block mask, attention itself, and the ends of split walks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from flydsl import dtypes
from flydsl.schedule.fusion.cost import BYTES_PER_INSTRUCTION, LAUNCH_BYTES, accesses, bytes_moved
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, Load, in_order
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.attention import few_queries, score_sums
from flydsl.schedule.plans.attention.exprs import FEATURE, OTHER, Weighted
from flydsl.schedule.plans.attention.fitting import choose, registers_of
from flydsl.schedule.plans.attention.limits import Limit, limits_of
from flydsl.schedule.plans.attention.paging import paged
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.attention.split import split_region
from flydsl.schedule.plans.attention.tile_lists import TileLists, tile_lists
from flydsl.schedule.plans.dot.engine import instructions
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

_RATES = {True: 80, False: 30}  # multiply-adds in the time that memory takes for a byte, with TMA and without
_CACHE_SPEEDUP = 2.5


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionKernel(Kernel):
    lists: TileLists | None
    limits: tuple[Limit, ...] | None = None
    tickets: Buffer | None = None  # counts the items that blocks have taken
    of_queries: Buffer | None = None  # where the kernel of the gradients of k and v adds up that of q

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        loaded = dict.fromkeys(e.buffer for e in self.exprs if isinstance(e, Load))
        return (*loaded, *([self.lists.buffer] if self.lists else []))


def plan_attention(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    """Raises ScheduleError if no engine runs the region as pinned."""
    if why := _obstacle(region, pins):
        raise pins.refusal(why, "no plan", "plan")
    if not (problem := Problem.of(region)).summed:
        return [
            AttentionKernel(region, score_sums.choose(problem, target), "it adds up scores", pins.lines, lists=None)
        ]
    if few := few_queries.choose(problem, target, pins):
        return [AttentionKernel(region, few, "with so few queries, the warps share the keys", pins.lines, lists=None)]
    first, *rest = _kernel_for_each_sum(problem, target)
    plan, reason = choose(first, target, pins)
    return [kernel for problem in (first, *rest) for kernel in kernels_of(problem, target, pins, plan, reason)]


def _kernel_for_each_sum(problem: Problem, target: Target) -> list[Problem]:
    """The gradients of k and v part where registers cannot hold both. The larger problem comes first."""
    if len(problem.sums) == 1:
        return [problem]
    usual = choose(problem, target, Pins())[0].pinned()
    if usual["tma"] or not registers_of(problem, target, usual["br"], usual["bc"], usual["warps"]).overflows:
        return [problem]
    region = problem.region
    needs = [[total for total in problem.sums if total in in_order(store.roots)] for store in region.stores]
    if any(len(totals) > 1 for totals in needs):
        return [problem]
    views = [(totals or problem.sums)[-1] for totals in needs]  # a store that needs no sum can go with any
    stores = [tuple(s for s, view in zip(region.stores, views, strict=True) if view is total) for total in problem.sums]
    return sorted((Problem.of(replace(region, stores=some)) for some in stores), key=lambda each: -len(each.own))


def kernels_of(
    problem: Problem, target: Target, pins: Pins, plan: FlashAttention, reason: str, of_queries: Buffer | None = None
) -> list[Kernel]:
    region, fields, later = problem.region, plan.pinned(), []
    if fields["splits"] > 1:
        region, rest = split_region(problem, fields["splits"])
        later = [kernel for each in rest for kernel in plan_kernels(each, target, Pins())]
    keep, tile = problem.keep, (fields["br"], fields["bc"])
    limits = limits_of(keep) if keep and is_dynamic(*problem.space.shape[2:]) else None
    lists = tile_lists(keep, problem.space, tile, target, problem.by_key) if keep and not limits else None
    # Walks of unequal lengths go to whichever block is free.
    items = upper_bound(problem.items(fields["br"], fields["splits"]))
    draws = (lists or limits) and items > fields.get("blocks", items)
    tickets = Buffer("tickets", "temporary", dtypes.int32, (1,), (1,)) if draws else None
    scratch = tuple((buffer, 0) for buffer in (tickets, of_queries) if buffer)
    kernel = AttentionKernel(
        region,
        plan,
        reason,
        pins.lines,
        scratch=scratch,
        lists=lists,
        limits=limits,
        tickets=tickets,
        of_queries=of_queries,
    )
    return [*([lists.survey] if lists and lists.survey else []), kernel, *later]


def _obstacle(region: Region, pins: Pins) -> str | None:
    if pins.kind not in (None, FlashAttention):
        return f"{pins.kind.__name__} cannot hold attention; use FlashAttention"
    if len({e.node for e in region.contractions if isinstance(e, Weighted)}) > 1:
        return "a kernel holds one attention"
    if region.reductions or region.column_reductions or region.scans:
        return "attention's kernel can end only in elementwise work"
    if any(store.scatters or store.placement == "column" for store in region.stores):
        return "attention's kernel stores only its own elements and rows"
    return None


def attention_cost(region: Region, target: Target) -> float:
    """Whatever is computed from other rows is computed again for each tile of own rows."""
    if _obstacle(region, Pins()):
        return math.inf
    problem = Problem.of(region)
    if not problem.summed:
        return score_sums.cost(problem, _RATES[False])
    space, plan = problem.space.largest, choose(problem, target, Pins())[0].pinned()
    own = upper_bound(problem.layers) * space.rows
    scores = upper_bound(problem.items(plan["br"])) * plan["br"] * space.others * space.repeats
    depth = sum(x.cols for x in problem.own) + len(problem.sums) * region.cols
    work = own * sum(instructions(x.exprs) * x.cols for x in problem.own)
    work += (
        scores
        / plan["br"]
        * sum(instructions(x.exprs) * x.cols for x in problem.others if not (plan["tma"] and paged(x)))
    )
    weighing = problem.rule_exprs
    work += scores * instructions(e for e in weighing if OTHER in e.free)
    work += own * region.cols * instructions(in_order((s.value for s in region.stores), problem.sums.__contains__))
    fetched = (
        scores
        / plan["br"]
        * sum(x.cols * e.dtype.itemsize for x in problem.others for e in x.loads if FEATURE in e.free or not paged(x))
    )
    fetched += scores * sum(e.dtype.itemsize for e in weighing if isinstance(e, Load) and OTHER in e.free)
    scattered = sum(access.waste(COL) for access in accesses(region) if access.count == region.rows * region.cols)
    time = scores * depth / _RATES[plan["tma"]] + work * BYTES_PER_INSTRUCTION + fetched / _CACHE_SPEEDUP
    if target.matrix == "wgmma" and not plan["tma"]:
        time += 2 * LAUNCH_BYTES  # however small it is, a kernel that prepares an operand for TMA pays
    return LAUNCH_BYTES + float(time) + bytes_moved(region) + scattered
