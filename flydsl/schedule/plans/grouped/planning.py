"""Asks the engines of dots for a plan, as if the product were a batch of groups of the usual length."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import cast

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot import block_tile, mma_tile, wgmma
from flydsl.schedule.plans.dot.engine import DotKernel, Engine, Offer
from flydsl.schedule.plans.dot.problem import Operand, Problem
from flydsl.schedule.plans.dot.records import DotPlan
from flydsl.schedule.plans.dot.tma import operand_view
from flydsl.schedule.plans.grouped.exprs import GroupedProduct
from flydsl.sizes import Extent, upper_bound
from flydsl.targets import Target

MAX_PRODUCTS = 2
MAX_TABULATED = 2048  # groups, each with two words in the shared memory of a wgmma kernel
MAX_CLIPPED_STRIDE = 1 << 31
TABLE_SLACK = 64  # bytes
OFF_WGMMA = 1.2  # as measured: the other engines read large weights so much more slowly than TMA
UNEVEN_ROWS = 24  # lengths vary, so a tile that just holds the average group would often need a second
_FIXED = {"splits": 1}
_FIXED_ON_WGMMA = _FIXED | {"sweep": 1, "resident": 0, "input_stages": 0}


def product_of(region: Region) -> GroupedProduct:
    return cast(GroupedProduct, region.products[0])


def cut_axis(product: GroupedProduct, problem: Problem, operand: Operand) -> int | None:
    """Which axis of an operand, as a matrix whose columns are K, the groups cut."""
    return 1 if product.cuts == "terms" else 0 if operand is problem.a else None


def wgmma_target(target: Target, product: GroupedProduct) -> Target:
    """With the shared memory that the table of groups leaves."""
    return replace(target, shared_bytes=target.shared_bytes - 8 * product.groups - TABLE_SLACK)


def _usual(problem: Problem, product: GroupedProduct) -> Problem:
    """As many groups as get anything if each row or term picks one by chance."""
    length, count = (problem.m if product.cuts == "rows" else problem.k), product.groups
    busy = max(round(count * (1 - (1 - 1 / count) ** length)), 1)
    if product.cuts == "terms":
        return replace(problem, k=-(-length // count) + UNEVEN_ROWS)
    return replace(problem, batch=busy, m=min(-(-length // busy) + UNEVEN_ROWS, length))


def _is_near(stride: Extent) -> bool:
    return stride != 0 and upper_bound(stride) < MAX_CLIPPED_STRIDE


def _is_clippable(product: GroupedProduct, problem: Problem, operand: Operand) -> bool:
    """Whether TMA can read it, and end a tile anywhere along the axis that is cut."""
    view, axis = operand_view(operand), cut_axis(product, problem, operand)
    return view is not None and (
        axis is None or (not view.outer and view.contiguous != axis and _is_near(view.strides[axis]))
    )


def _offer(engine: Engine, problem: Problem, target: Target, pins: Pins) -> Offer | None:
    product, fixed = product_of(problem.region), _FIXED
    if engine is wgmma.ENGINE:
        if product.groups > MAX_TABULATED or not all(_is_clippable(product, problem, x) for x in problem.operands):
            return None
        target, fixed = wgmma_target(target, product), _FIXED_ON_WGMMA | {"blocks": pins.get("blocks", target.units)}
    elif "blocks" in pins.values:
        return None
    if wrong := next((name for name, value in fixed.items() if pins.get(name, value) != value), None):
        raise pins.refusal(f"a grouped product has {wrong}={fixed[wrong]}", "no plan", wrong)
    return engine.offer(_usual(problem, product), target, replace(pins, values=pins.values | fixed))


def _obstacle(region: Region, pins: Pins) -> str | None:
    first, *others = (cast(GroupedProduct, product) for product in region.products)
    if pins.kind and not issubclass(pins.kind, DotPlan):
        return f"{pins.kind.__name__} cannot hold a grouped product; use BlockTile or MmaTile"
    shared = [(p.operands[::2], p.shape, p.cuts, p.dtype, p.tf32) for p in (first, *others)]
    if len(set(shared)) > 1 or len(shared) > MAX_PRODUCTS:
        return f"at most {MAX_PRODUCTS} grouped products share a kernel, if they share their first operand and groups"
    is_tiled = all(store.placement == "element" and not store.scatters for store in region.stores)
    if region.reductions or region.column_reductions or region.scans or not is_tiled:
        return "a grouped product's kernel only stores its tiles"
    return None


def _best(region: Region, target: Target, pins: Pins) -> tuple[Engine, Offer]:
    if why := _obstacle(region, pins):
        raise pins.refusal(why, "no plan", "plan")
    problem, offers, refusals = Problem.of(region), [], []
    for engine in (wgmma.ENGINE, mma_tile.ENGINE, block_tile.ENGINE):
        try:
            if engine.takes(pins) and (offer := _offer(engine, problem, target, pins)):
                offers.append((engine, offer))
                if engine is wgmma.ENGINE:
                    break
        except ScheduleError as error:
            refusals.append(error.with_traceback(None))
    if not offers:
        raise refusals[0] if refusals else pins.refusal("no such plan runs this grouped product", "no plan", "plan")
    return min(offers, key=lambda found: found[1].cost)


@functools.lru_cache(maxsize=4)
def _unpinned(region: Region, target: Target) -> tuple[Engine, Offer]:
    return _best(region, target, Pins())


def plan_grouped(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    engine, offer = _best(region, target, pins) if pins.kind or pins.values else _unpinned(region, target)
    return [DotKernel(region, offer.plan, offer.reason, pins.lines, engine=engine.name)]


def grouped_cost(region: Region, target: Target) -> float:
    try:
        engine, offer = _unpinned(region, target)
        return offer.cost * (OFF_WGMMA if target.matrix == "wgmma" and engine is not wgmma.ENGINE else 1)
    except ScheduleError:
        return math.inf
