"""What an engine tells the planner, and the estimates and checks that the engines share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.schedule.fusion.cost import BYTES_PER_INSTRUCTION, CALL_INSTRUCTIONS, LAUNCH_BYTES, accesses, bytes_moved
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT
from flydsl.schedule.ir.images import WindowLoad
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import COL, Apply, Call, Expr, K, Load
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.problem import Operand, Problem, gap
from flydsl.schedule.plans.dot.records import DotPlan
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent
from flydsl.targets import Target

MAX_SPLITS = 4096
MIN_SPLIT_STEPS = 4  # a shorter run of steps is mostly the filling of the pipeline
GROUP = 8
CACHE_SPEEDUP = 2.5  # of reads from L2, over those from memory
LINE_BYTES = 128  # memory is slower if a step takes less than this from a row
CACHE_BYTES = 16 << 20
NARROW_PASSES = {0: 4, 1: 10, 2: 10, 4: 4, 8: 3}  # as measured for 16-bit elements, by the alignment of their lines
WINDOW_INSTRUCTIONS, MASK_INSTRUCTIONS = 16, 2  # for an address in a window: in general, and in the same pixel again
LATENCY_BYTES = 2 << 20  # a load takes about as long to arrive as moving this much

P = TypeVar("P", bound=DotPlan)


@dataclass(frozen=True)
class Offer:
    """A complete plan, and its cost in the cost model's bytes, with the kernel that adds up any splits.

    `parts` counts the partial results that it leaves for each row of a row reduction, and for each column of a
    column reduction.
    """

    plan: DotPlan
    cost: float
    reason: str
    parts: tuple[Extent, Extent]


class Engine(NamedTuple):
    """`offer` gives None if the problem, the target or the pins are not its kind, and else honours every pin or raises
    ScheduleError. `name` is also that of the module of `flydsl.lower.dot` that prints its kernels."""

    name: str
    record: type[DotPlan]
    offer: Callable[[Problem, Target, Pins], Offer | None]

    def takes(self, pins: Pins) -> bool:
        return pins.kind in (None, self.record) and pins.values.keys() <= {f.name for f in fields(self.record)}


@dataclass(frozen=True, eq=False, kw_only=True)
class DotKernel(Kernel):
    """If the plan splits K, the region only stores each product, at an offset that uses the variable `SPLIT`."""

    engine: str


def instructions(exprs: Iterable[Expr]) -> float:
    """For one element."""

    def count(e: Expr) -> float:
        if isinstance(e, Apply):
            return FUNCTIONS[e.function].cost
        return CALL_INSTRUCTIONS if isinstance(e, Call) else 1

    return sum(count(e) for e in exprs if isinstance(e, Apply | Call) and e.free)


def fetch_cost(operand: Operand) -> float:
    """Of bringing one element to a block, from the cache."""
    loads = [load for load in operand.loads if len(load.free) > 1] or operand.loads[:1]
    name = operand.row if operand.along == "rows" else "k"

    def nbytes(load: Load) -> int:
        gaps = min(max(gap(load, name), 1), 4)
        memory = operand.strided(load)
        # Narrow accesses each pass over the same lines of the cache.
        alignment = memory.alignment(operand.along) if memory and gaps == 1 else ALLOCATION_ALIGNMENT
        passes = NARROW_PASSES.get(alignment, 1) if load.dtype.itemsize <= 2 else 8 // max(alignment, 2)
        return load.dtype.itemsize * max(gaps, passes)

    return sum(map(nbytes, loads)) / CACHE_SPEEDUP


def prologue_instructions(operand: Operand) -> float:
    """The instructions for one element, beside its load."""
    if not isinstance(load := operand.expr, WindowLoad) or operand.direct:
        return instructions(operand.exprs)
    is_masked = operand.window_vectors and load.pixel != K
    vector = ALLOCATION_ALIGNMENT // load.dtype.itemsize if operand.window_vectors else 1
    return (MASK_INSTRUCTIONS if is_masked else WINDOW_INSTRUCTIONS) / vector


def estimate(
    problem: Problem,
    target: Target,
    tile: tuple[int, int, int],
    splits: int,
    rate: float,
    *,
    overlapped: bool = False,
    ahead: int = 4,
    resident: int = 1,
    alone: float = 0,
    exposed: float = 0,
) -> float:
    """The cost of a plan whose main loops make `rate` multiply-adds in the time that memory takes for a byte.

    The epilogue is `overlapped` if other warps multiply meanwhile. A block loads `ahead` steps at once, and a unit
    holds `resident` blocks. A block that had its unit to itself would still take `alone` for a step.
    Of the shorter of the loop and the traffic, the share `exposed` does not hide behind the longer.
    """
    (bm, bn, bk), region, count = tile, problem.region, len(problem.bs)
    tiles = problem.batch * ceil_div(problem.m, bm) * ceil_div(problem.n, bn)
    padded = ceil_div(tiles * splits, target.units) * target.units  # idle units count as if they worked
    depth: float = (ceil_div(ceil_div(problem.k, bk), splits) + 1) * bk
    depth *= problem.used_share(bn, bk) if splits == 1 else 1
    staged = [(problem.a, bm), *((b, bn) for b in problem.bs)]
    prologue = sum(prologue_instructions(operand) * rows for operand, rows in staged) * BYTES_PER_INSTRUCTION
    fetches = sum(fetch_cost(operand) * rows for operand, rows in staged)
    loop = padded * depth * max(bm * bn * count / rate + prologue, fetches)
    rounds = ceil_div(tiles * splits, target.units * resident)
    loop = max(loop, rounds * (depth // bk) * (LATENCY_BYTES / ahead + alone / 2) + loop / 8)

    points = problem.points
    epilogue = points * instructions(problem.epilogue) * BYTES_PER_INSTRUCTION
    scattered = sum(access.waste(COL) for access in accesses(region) if access.count == region.rows * region.cols)
    line = min(bk * problem.a.dtype.itemsize if bk < problem.k else LINE_BYTES, LINE_BYTES)
    moved = bytes_moved(region) * (1 + (LINE_BYTES / line - 1) / 8) + scattered
    loop, moved = (max(loop, moved) + exposed * min(loop, moved), moved) if exposed else (loop, moved)
    if splits == 1:
        return LAUNCH_BYTES + max(max(loop, epilogue) if overlapped else loop + epilogue, moved) + scattered
    return LAUNCH_BYTES + max(loop, moved) + scattered + adding_cost(problem, splits)


def adding_cost(problem: Problem, splits: int) -> float:
    """Of the splits' parts in memory, and of the kernel that adds them and runs the epilogue."""
    if splits == 1:
        return 0
    partials = 2 * splits * len(problem.bs) * problem.points * problem.accumulator.itemsize
    cached = min(partials, CACHE_BYTES) * (1 - 1 / CACHE_SPEEDUP)
    return LAUNCH_BYTES + problem.points * instructions(problem.epilogue) * BYTES_PER_INSTRUCTION + partials - cached


def split_choices(problem: Problem, target: Target, pins: Pins, tile: tuple[int, int, int]) -> list[int]:
    """The counts of splits that are worth estimating."""
    if "splits" in pins.values:
        return [pins.get("splits")]
    bm, bn, bk = tile
    tiles, steps = problem.batch * ceil_div(problem.m, bm) * ceil_div(problem.n, bn), ceil_div(problem.k, bk)
    most = min(steps // MIN_SPLIT_STEPS, MAX_SPLITS if tiles < target.units else 1)
    return sorted({1, *(max(min(rounds * target.units // tiles, most), 1) for rounds in (1, 2, 4, 8, 16))})


def check_splits(problem: Problem, pins: Pins, splits: int, bk: int) -> None:
    """Every split needs a step of its own, at the largest K."""
    most = min(ceil_div(problem.k, bk), MAX_SPLITS)
    if splits > most:
        message = f"{splits} splits are too many for {problem.k:,} terms in steps of {bk}; {most} is the most"
        raise pins.refusal(message, "too big", "splits")


def splittable(problem: Problem, pins: Pins, plans: Sequence[P]) -> list[P]:
    """The plans that have a step for each split. Raises ScheduleError if there are none."""
    finest = min(plans, key=lambda plan: plan.tile[2])
    check_splits(problem, pins, pins.get("splits", 1), finest.tile[2])
    return [plan for plan in plans if ceil_div(problem.k, plan.tile[2]) >= plan.pinned()["splits"]]


def step_for(problem: Problem, pins: Pins, usual: int, least: int) -> int:
    """The field `bk`: `usual`, halved while half holds all of K, or until there is a step for each split."""
    bk = usual
    while bk >= 2 * least and (bk >= 2 * problem.k or ceil_div(problem.k, bk) < pins.get("splits", 1)):
        bk //= 2
    return pins.get("bk", bk)


def block_order(problem: Problem, pins: Pins, tile: tuple[int, int, int], splits: int) -> dict[str, Any]:
    """The fields `group` and `blocks`."""
    down, across = ceil_div(problem.m, tile[0]), ceil_div(problem.n, tile[1])
    if math.prod((problem.batch, down, across, splits)) >= 1 << 31:
        raise pins.refusal(f"tiles of {tile[0]} x {tile[1]} need more than 2**31 blocks", "too big", "bm", "bn")
    return {"group": pins.get("group", min(GROUP, down) if across > GROUP else 1), "blocks": pins.get("blocks")}
