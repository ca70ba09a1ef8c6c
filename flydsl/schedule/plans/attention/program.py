"""The tile program of `FlashAttention`."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.tile_ops import Keep, Level
from flydsl.schedule.ir.tiles import TileProgram
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.contractions import Accumulators, accumulating
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.targets import Target

PRODUCER_THREADS = 128  # with TMA


def attention_program(kernel: Kernel, target: Target) -> TileProgram | None:
    """None for the kernel that builds a block mask. The loop's steps are those of a tile that no mask shortens."""
    if not isinstance(kernel.plan, FlashAttention):
        return None
    problem, plan = Problem.of(kernel.region), kernel.plan.pinned()
    tiles, space = problem.items(plan["br"], plan["splits"]), problem.space
    sharing = plan["warps"] if plan.get("share_keys") else 1
    steps = ceil_div(ceil_div(space.others, plan["bc"]) * space.repeats, plan["splits"] * sharing)
    held = Keep(tuple(x.expr for x in problem.own), "shared" if plan["tma"] else "registers")
    level: Level = "registers" if plan.get("share_keys") else "shared"
    layout = Accumulators((plan["br"], kernel.region.cols), f"{plan['warps']} warps")
    body = accumulating(kernel, layout, tiles, steps, {x.expr: level for x in problem.others}, held)
    threads = plan["warps"] * target.wave + PRODUCER_THREADS * plan["tma"]
    return TileProgram(plan.get("blocks", tiles), threads, body=[body])
