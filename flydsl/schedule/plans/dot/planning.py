"""Picks the cheapest engine for a region with products, and adds the kernels that finish its work."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from flydsl.errors import ScheduleError
from flydsl.schedule.fusion.cost import LAUNCH_BYTES, cost
from flydsl.schedule.fusion.rewrites import online_softmax, sums_from_moments
from flydsl.schedule.fusion.splitting import Partials, cut
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, MOMENTS, ONLINE, ROW
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot import block_tile, compensated, few_rows, mma_tile, wgmma
from flydsl.schedule.plans.dot.engine import DotKernel, Engine, Offer
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.records import DotPlan
from flydsl.schedule.plans.dot.repack import copy_kernel, repacked
from flydsl.schedule.plans.dot.split import split_region
from flydsl.schedule.plans.dot.thin import without_products
from flydsl.schedule.plans.memo import remembered
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.rows.choose_rows import finishing_kernel
from flydsl.sizes import upper_bound
from flydsl.targets import Target

# If every engine refuses a schedule, the first to do so explains why.
ENGINES: tuple[Engine, ...] = (wgmma.ENGINE, few_rows.ENGINE, mma_tile.ENGINE, block_tile.ENGINE, compensated.ENGINE)
MAX_PRODUCTS = 4
COPY_MARGIN = 1.1
MOMENTS_APART = 1.3  # for each element: what a kernel that finds only the moments takes, beyond its bytes
UNSTORED_LOGITS = 4.0  # for each element: the worth of needing no memory for it, beyond the bytes that it would move
_ORIENTED = {"bm", "bn", "tm", "tn", "warps_m", "warps_n", "cache_a", "cache_b", "group"}


class _Choice(NamedTuple):
    problem: Problem
    engine: Engine
    offer: Offer
    copies: list[Region]  # that run first, to align operands

    def cost(self, target: Target) -> float:
        # The estimates are rough, and a copy also takes memory.
        return self.offer.cost * (COPY_MARGIN if self.copies else 1) + sum(cost(copy, target) for copy in self.copies)


def plan_dot(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    """Raises ScheduleError if no engine runs the region as pinned."""
    is_ordinary = not issubclass(pins.kind, DotPlan) if pins.kind else not pins.values and _thin_cost(region, target)
    if is_ordinary and (plain := _thin(region)):
        return plan_kernels(plain, target, pins)
    problem, engine, offer, copies = (
        _best(region, target, pins) if pins.kind or pins.values else _unpinned(region, target)
    )
    earlier = [copy_kernel(copy, target) for copy in copies]
    region = problem.region
    later: list[Kernel] = []
    partials: Partials = {}
    if (offer.plan.splits or 1) > 1 and not few_rows.adds_in_cluster(offer.plan):
        region, later = split_region(problem, offer.plan.pinned()["splits"], target)
    for over, parts, reductions in zip(
        (COL, ROW), offer.parts, (region.reductions, region.column_reductions), strict=True
    ):
        if reductions:
            found, final = cut(region, over, parts, parts_fastest=False)
            partials |= found
            later.append(finishing_kernel(final, target))
    return [*earlier, DotKernel(region, offer.plan, offer.reason, pins.lines, partials, engine=engine.name), *later]


def dot_cost(region: Region, target: Target) -> float:
    return _thin_cost(region, target) or _tiled_cost(region, target)


@functools.lru_cache(maxsize=4)
def _thin(region: Region) -> Region | None:
    is_tiled = _obstacle(region, Pins()) or len({store.buffer for store in region.stores}) < len(region.stores)
    return None if is_tiled or any(store.scatters for store in region.stores) else without_products(Problem.of(region))


def _thin_cost(region: Region, target: Target) -> float | None:
    """The cost of running without tiles, if that is better."""
    if (plain := _thin(region)) is None:
        return None
    if few_rows.is_decoding(Problem.of(region).swapped, target):
        return None  # with its operands exchanged, it has few rows
    time, engine = cost(plain, target), _unpinned(region, target).engine
    return time if engine in (block_tile.ENGINE, compensated.ENGINE) or time <= _tiled_cost(region, target) else None


def _tiled_cost(region: Region, target: Target) -> float:
    try:
        choice = _unpinned(region, target)
    except ScheduleError:
        return math.inf
    time, offer, region = choice.cost(target), choice.offer, choice.problem.region
    kinds = (region.reductions, region.column_reductions)
    for reductions, parts, count in zip(kinds, offer.parts, (region.rows, region.cols), strict=True):
        if reductions and offer.plan.splits == 1:
            time += LAUNCH_BYTES + 2 * upper_bound(parts * count) * sum(
                e.dtype.itemsize for r in reductions for e in r.operands
            )
    if any(reduction.combiner is MOMENTS for reduction in region.column_reductions):
        time -= min(MOMENTS_APART * choice.problem.points + 2 * LAUNCH_BYTES, time / 2)
    is_online = any(getattr(r.combiner, "reducer", None) == ONLINE.reducer for r in region.reductions)
    if is_online and all(store.placement == "row" for store in region.stores):
        time -= min(UNSTORED_LOGITS * choice.problem.points, time / 2)
    if any(store.placement == "row" and store.buffer.role == "temporary" for store in region.stores):
        # As in a softmax or a norm, a later kernel will read these rows anyway, and can reduce them as it does.
        time += sum(2 * (s.buffer.nbytes + LAUNCH_BYTES) for s in region.stores if s.placement == "element")
    if choice.engine is few_rows.ENGINE and few_rows.repeats_work(choice.problem):
        time += 2 * LAUNCH_BYTES  # a whole norm can join this launch later, but not one that has been taken apart
    return time


@functools.lru_cache(maxsize=4)
def _unpinned(region: Region, target: Target) -> _Choice:
    return _best(region, target, Pins())


def _best(region: Region, target: Target, pins: Pins) -> _Choice:
    region = sums_from_moments(online_softmax(region))
    if why := _obstacle(region, pins):
        raise pins.refusal(why, "no plan", "plan")
    problem = Problem.of(region)
    forms = [(problem, []), *filter(None, [repacked(problem, target)])]
    engines, is_free = ENGINES, not (pins.kind or pins.values)
    if region.run or (is_free and wgmma.takes_windows(problem, target)):
        engines = (wgmma.ENGINE,)
    elif is_free and few_rows.is_decoding(problem, target):
        engines = (few_rows.ENGINE,)
    elif is_free and len(problem.bs) == 1 and few_rows.is_decoding(problem.swapped, target):
        raise pins.refusal("weights stream faster as the columns", "no plan")
    elif is_free and len(problem.bs) == 1 and wgmma.takes_windows(problem.swapped, target):
        raise pins.refusal("a convolution is faster with its windows as the rows", "no plan")
    elif is_free and any(reduction.combiner is MOMENTS for reduction in region.column_reductions):
        raise pins.refusal("only the wgmma engine finds a variance in its epilogue cheaply", "no plan")
    choices, refusals = [], []
    for (form, copies), engine in itertools.product(forms, engines):
        try:
            if engine.takes(pins) and (offer := _offer(engine, form, target, pins)):
                choices.append(_Choice(form, engine, offer, copies))
        except ScheduleError as error:
            refusals.append(error.with_traceback(None))
    if is_free and problem.is_convolution and problem.points * problem.k >= wgmma.LARGE_PRODUCT:
        # The vector units find windows by branches, which their estimate leaves out.
        choices = [choice for choice in choices if choice.engine is not block_tile.ENGINE] or choices
    if choices:
        return min(choices, key=lambda choice: choice.cost(target))
    if refusals:
        raise refusals.pop(0)
    types = " x ".join(str(operand.dtype) for operand in problem.operands[:2])
    fields = ", ".join(f"{name}={value!r}" for name, value in pins.values.items())
    record = f"{pins.kind.__name__}({fields})" if pins.kind else f"plan with {fields}"
    raise pins.refusal(f"no {record} multiplies {types} on {target}; BlockTile() runs any dot", "no plan", "plan")


def _offer(engine: Engine, problem: Problem, target: Target, pins: Pins) -> Offer | None:
    search = functools.partial(engine.offer, problem, target, pins)
    return search() if pins.kind or pins.values else remembered(search, problem.region, target, engine.name)


def _obstacle(region: Region, pins: Pins) -> str | None:
    """Why no engine can run the region."""
    first, *others = region.products
    if pins.kind and not issubclass(pins.kind, DotPlan):
        return f"{pins.kind.__name__} cannot hold a dot; use BlockTile or MmaTile"
    if pins.values.keys() & _ORIENTED and region.space.col_axes != (2,) and not pins.transposed:
        return "the schedule's m and n are those of the dot as it is written"
    if any(p.operands[0] is not first.operands[0] or p.shape != first.shape for p in others):
        return "dots share a kernel only if they share an operand"
    if (
        any((p.dtype, p.tf32, p.holes) != (first.dtype, first.tf32, first.holes) for p in others)
        or len(others) >= MAX_PRODUCTS
    ):
        return f"a kernel holds at most {MAX_PRODUCTS} dots, all of one precision"
    if region.scans or len(region.passes) > 1:
        return "a tile of a dot does not hold whole rows"
    if not region.commutative:
        return "a dot's tiles do not end in the order that the reduction needs"
    placements = {store.placement for store in region.stores}
    if ("row" in placements) != bool(region.reductions) or ("column" in placements) != bool(region.column_reductions):
        return "a dot's kernel stores a value for each row or column only to end a reduction"
    return None
