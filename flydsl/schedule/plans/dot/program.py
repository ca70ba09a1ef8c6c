"""The tile program of `BlockTile` and `MmaTile`."""

from __future__ import annotations

import math

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.ir.tile_ops import Level
from flydsl.schedule.ir.tiles import TileProgram
from flydsl.schedule.plans.contractions import Accumulators, accumulating
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.records import BlockTile, DotPlan
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.targets import Target


def dot_program(kernel: Kernel, target: Target) -> TileProgram | None:
    """None for a launch that several products share."""
    if not isinstance(plan := kernel.plan, DotPlan) or kernel.parts:
        return None
    problem, fields, (bm, bn, bk) = Problem.of(kernel.region), plan.pinned(), plan.tile
    if isinstance(plan, BlockTile):
        threads, units = bm // fields["tm"] * (bn // fields["tn"]), "the vector units"
    else:
        warps = math.prod(fields.get(name, 1) for name in ("warps_m", "warps_n", "warps_k", "turns"))
        threads, units = (
            (warps + fields["producer_warps"]) * target.wave,
            f"the matrix units, in {list(fields['atom'])}",
        )
    staged: dict[Expr, Level] = {}
    for operand in problem.operands:
        cache = fields.get("cache_a" if operand is problem.a else "cache_b")
        staged[operand.expr] = "registers" if cache == "registers" or "warps_k" in fields else "shared"
    batch, m, n, k = problem.extents
    tiles, steps = batch * ceil_div(m, bm) * ceil_div(n, bn) * fields["splits"], ceil_div(k, bk * fields["splits"])
    body = accumulating(kernel, Accumulators((bm, bn), units), tiles, steps, staged)
    return TileProgram(fields.get("blocks", tiles), threads, body=[body], cluster=fields.get("cluster", 1))
