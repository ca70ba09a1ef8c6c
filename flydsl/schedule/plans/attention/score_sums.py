"""Plans the sums of scores over a batch or over heads. A block takes one tile of them, in the smallest tiles' shape."""

from __future__ import annotations

from flydsl.schedule.fusion.cost import LAUNCH_BYTES, bytes_moved
from flydsl.schedule.plans.attention.fitting import lines_of
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import upper_bound
from flydsl.targets import Target

_WARPS, _NARROW_BYTES = 4, 256  # the second of a query and its cotangent together


def choose(problem: Problem, target: Target) -> FlashAttention:
    size = problem.dtype.itemsize
    is_narrow = sum(x.cols for x in problem.own) * size <= _NARROW_BYTES and target.isa != "gfx1100"
    br, bc = _WARPS * (lines_of(problem, target) if size == 4 else 16), 64 // size * (1 + is_narrow)
    return FlashAttention(br=br, bc=bc, warps=_WARPS, stages=1, splits=ceil_div(problem.space.others, bc), tma=False)


def cost(problem: Problem, rate: float) -> float:
    scores = upper_bound(problem.region.rows) * problem.region.cols * problem.space.repeats
    return LAUNCH_BYTES + scores * sum(x.cols for x in problem.own) / rate + bytes_moved(problem.region)
