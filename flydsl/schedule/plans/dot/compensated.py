"""Plans `MmaTile` for a float32 dot on Hopper, as six products of its operands' bfloat16 parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from flydsl import dtypes
from flydsl.schedule.fusion.cost import LAUNCH_BYTES, accesses, bytes_moved
from flydsl.schedule.ir.scalar import COL, K
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.engine import (
    Engine,
    Offer,
    adding_cost,
    block_order,
    instructions,
    split_choices,
    splittable,
)
from flydsl.schedule.plans.dot.fitting import Flaw, Search, resource_flaw
from flydsl.schedule.plans.dot.problem import Operand, Problem
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.wgmma_shape import BARRIER_BYTES, GROUP_WARPS, ROWS
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import gcd
from flydsl.targets import Target

WIDTH = 4  # of a producer's vectors
PRODUCER_WARPS, PARTS, DEPTH, STEP = 8, 3, 16, 32
MAX_ROWS, MAX_COLUMNS, MAX_STAGES = 128, 128, 4
HELD_REGISTERS = 48  # in which a producer's loads wait
FIXED_BYTES = 2 * BARRIER_BYTES  # of shared memory: the barriers, and the alignment of the tiles
_COLUMNS = (16, 32, 64, 96, 128)
_OTHERS = {"turns", "sweep", "resident", "warps_k", "input_stages"}

# Microseconds of one unit, as measured. Shared memory bounds a step, so its users' times add up.
STEP_TIME, SUM_TIME = 0.09, 4e-5  # of a step of 32, and for each sum in it
ROW_TIME, COLUMN_TIME, NARROW_TIME = 2.7e-3, 1.8e-3, 2.5e-3  # for each line of A and of B; more if it is not aligned
INSTRUCTION_TIME = 4.5e-6  # in one thread
STORE_TIME, NARROW_STORES = 2.7e-5, 2.3  # for each byte of the epilogue; its factor if rows are not aligned
START_TIME = 1.5
BYTES_PER_MICROSECOND = 4.2e6
EXPOSED = 0.25  # of the shorter of the steps and the memory traffic


def _is_aligned(operand: Operand) -> bool:
    """Whether a vector is one access to each matrix that it reads."""
    matrices = [(load.dtype, operand.strided(load)) for load in operand.loads if {operand.row, K} <= load.free]
    return all(x is None or x.alignment(operand.along) >= WIDTH * dtype.itemsize for dtype, x in matrices)


def _words(operand: Operand) -> float:
    """The registers that the loads of one element take."""
    return sum(load.dtype.itemsize for load in operand.loads if len(load.free) > 1) / 4


def _held(problem: Problem, tile: tuple[int, int, int]) -> float:
    """A producer's registers for one step, if all of them share it."""
    bm, bn, bk = tile
    return (bm * _words(problem.a) + bn * sum(map(_words, problem.bs))) * bk / (PRODUCER_WARPS * 32)


def teams_for(problem: Problem, tile: tuple[int, int, int], stages: int) -> int:
    """As many steps are loaded at once as the producers' registers hold."""
    return max(n for n in (1, 2, 4) if n == 1 or (n <= stages and n * _held(problem, tile) <= HELD_REGISTERS))


def _applies(problem: Problem, target: Target, pins: Pins) -> bool:
    if target.matrix != "wgmma" or problem.tf32 or problem.is_convolution or pins.values.keys() & _OTHERS:
        return False
    if any(x.dtype != dtypes.float32 for x in problem.operands) or problem.accumulator != dtypes.float32:
        return False
    usual = {"producer_warps": PRODUCER_WARPS, "warps_n": 1, "cluster": 1, "cache_a": "swizzled", "cache_b": "swizzled"}
    return all(pins.get(name, value) == value for name, value in usual.items()) and (
        len({b.along for b in problem.bs}) == 1
    )


def _stage_bytes(problem: Problem, tile: tuple[int, int, int]) -> int:
    return (tile[0] + len(problem.bs) * tile[1]) * tile[2] * PARTS * dtypes.bfloat16.itemsize


def _candidates(problem: Problem, target: Target, pins: Pins) -> Iterator[MmaTile]:
    heights = [pins.get("warps_m") * ROWS // GROUP_WARPS] if "warps_m" in pins.values else (ROWS, MAX_ROWS)
    for bm, bn in itertools.product(heights, _COLUMNS):
        tile = pins.get("bm", bm), pins.get("bn", bn), pins.get("bk", STEP)
        for splits in split_choices(problem, target, pins, tile):
            places = problem.batch * ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1]) * splits
            chosen: dict[str, Any] = dict(zip(("bm", "bn", "bk"), tile, strict=True))
            chosen |= block_order(problem, pins, tile, splits)
            chosen.update(splits=splits, blocks=min(places, target.units), cluster=1, producer_warps=PRODUCER_WARPS)
            chosen.update(warps_m=ceil_div(tile[0], ROWS) * GROUP_WARPS, warps_n=1)
            chosen["atom"] = ROWS, tile[1] * len(problem.bs), DEPTH
            fit = (target.shared_bytes - FIXED_BYTES) // _stage_bytes(problem, tile)
            chosen["stages"] = min(max(fit, 1), MAX_STAGES)
            yield MmaTile(**(chosen | pins.values))


def _flaw(problem: Problem, target: Target, plan: MmaTile) -> Flaw | None:
    (bm, bn, bk), fields, count = plan.tile, plan.pinned(), len(problem.bs)
    rules = (
        (bm in (ROWS, MAX_ROWS), f"bm is {ROWS} or {MAX_ROWS}, not {bm}", "bm"),
        (bm * GROUP_WARPS == fields["warps_m"] * ROWS, f"{GROUP_WARPS} warps take {ROWS} rows", "warps_m"),
        (bn % DEPTH == 0, f"bn is a multiple of {DEPTH}, not {bn}", "bn"),
        (bn * count <= MAX_COLUMNS, f"the tiles have {MAX_COLUMNS} columns at most, not {bn * count}", "bn"),
        (bk % DEPTH == 0, f"bk is a multiple of {DEPTH}, not {bk}", "bk"),
        (plan.atom == (ROWS, bn * count, DEPTH), f"atom is {(ROWS, bn * count, DEPTH)}", "atom"),
    )
    for holds, rule, name in rules:
        if not holds:
            return Flaw(f"in full float32, {rule}; BlockTile() runs any dot", "no plan", (name,))
    threads = (PRODUCER_WARPS + fields["warps_m"]) * target.wave
    shared = FIXED_BYTES + fields["stages"] * _stage_bytes(problem, plan.tile)
    return resource_flaw(target, threads, shared, round(_held(problem, plan.tile)), HELD_REGISTERS)


class _Estimates:
    def __init__(self, problem: Problem, target: Target) -> None:
        region, self.problem, self.target = problem.region, problem, target
        whole = [access for access in accesses(region) if access.count == region.rows * region.cols]
        self.scattered = sum(access.waste(COL) for access in whole)
        self.moved = bytes_moved(region) + self.scattered
        self.epilogue = instructions(problem.epilogue) * INSTRUCTION_TIME
        self.element_bytes = sum(access.nbytes for access in whole) / problem.points
        self.store = STORE_TIME * (NARROW_STORES if gcd(problem.extents.n) % 2 else 1)
        self.row, self.column = self._line(problem.a, ROW_TIME), sum(self._line(b, COLUMN_TIME) for b in problem.bs)

    @staticmethod
    def _line(operand: Operand, usual: float) -> float:
        loads = max(_words(operand) - 1, 0) * COLUMN_TIME + NARROW_TIME * (not _is_aligned(operand))
        return usual + loads + STEP * instructions(operand.exprs) * INSTRUCTION_TIME

    def cost(self, plan: MmaTile) -> float:
        problem, (bm, bn, bk), splits = self.problem, plan.tile, plan.splits or 1
        places = problem.batch * ceil_div(problem.m, bm) * ceil_div(problem.n, bn) * splits
        step = STEP_TIME + (SUM_TIME * bm * bn * len(problem.bs) + self.row * bm + self.column * bn) * bk / STEP
        each = self.epilogue + self.element_bytes * self.store if splits == 1 else 4 * len(problem.bs) * self.store
        tile = ceil_div(problem.k, bk * splits) * step + min(bm, problem.m) * bn * each
        busy = ceil_div(places, plan.blocks or self.target.units) * tile * BYTES_PER_MICROSECOND
        total = LAUNCH_BYTES + START_TIME * BYTES_PER_MICROSECOND + self.scattered + adding_cost(problem, splits)
        return total + max(busy, self.moved * (1 + EXPOSED) + EXPOSED * busy)


def _offer(problem: Problem, target: Target, pins: Pins) -> Offer | None:
    if not _applies(problem, target, pins):
        return None
    plans = Search(partial(_candidates, problem, target), partial(_flaw, problem, target)).fitting(pins)
    cost = _Estimates(problem, target).cost
    plan = min(splittable(problem, pins, plans), key=cost)
    bm, bn, _ = plan.tile
    parts = problem.parts(bm, bn, plan.pinned()["warps_m"])
    return Offer(plan, cost(plan), "the tensor cores multiply float32 in three exact parts", parts)


ENGINE = Engine("compensated", MmaTile, _offer)
