"""The wgmma engine scales each step's sums. Where it cannot run, the operands are scaled."""

from __future__ import annotations

import functools
from dataclasses import replace

from flydsl import dtypes
from flydsl.graph.ir.scaled_nodes import STEP
from flydsl.schedule.fusion.splitting import rewritten
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import Apply, Expr, Product, Rewriter, in_order
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.planning import dot_cost, plan_dot
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.rewrites import cast
from flydsl.schedule.plans.dot.tma import operand_view
from flydsl.schedule.plans.dot.wgmma_shape import GROUP_WARPS
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.targets import Target

BUSY_SHARE = 0.7  # of the compute units; with fewer tiles, narrower ones are better
_FIXED = {"bk": STEP, "splits": 1, "resident": 0, "producer_warps": GROUP_WARPS}
_COLUMNS = (STEP, STEP // 2, STEP // 4)  # a tile lies within one block of the second operand


def _scales_sums(region: Region, pins: Pins) -> bool:
    if len(region.products) > 1 or pins.kind not in (None, MmaTile) or pins.get("bn", STEP) not in _COLUMNS:
        return False
    problem, agrees = Problem.of(region), all(pins.get(name, value) == value for name, value in _FIXED.items())
    return agrees and all(map(operand_view, problem.operands))


@functools.lru_cache(maxsize=4)
def _dequantized(region: Region) -> Region:
    @functools.cache
    def scaled(x: Expr, scale: Expr) -> Expr:
        wide = Apply(dtype=dtypes.float32, operands=(cast(x, dtypes.float32), scale), function="mul")
        return cast(wide, dtypes.bfloat16)

    plain: dict[Expr, Expr] = {e: e for p in region.products for e in in_order(p.operands)}
    for p in region.products:
        operands = tuple(map(scaled, p.operands[:2], p.operands[2:]))
        plain[p] = Product(dtype=p.dtype, operands=operands, shape=p.shape, tf32=False)
    return rewritten(region, region.space, Rewriter(plain))


def plan_scaled(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    if not _scales_sums(region, pins):
        return plan_dot(_dequantized(region), target, pins)
    problem = Problem.of(region)
    busy = (bn for bn in _COLUMNS if ceil_div(problem.m, STEP) * ceil_div(problem.n, bn) >= BUSY_SHARE * target.units)
    values = _FIXED | {"bn": next(busy, _COLUMNS[-1])} | pins.values
    return plan_dot(region, target, replace(pins, kind=MmaTile, values=values))


def scaled_cost(region: Region, target: Target) -> float:
    return dot_cost(region if _scales_sums(region, Pins()) else _dequantized(region), target)
