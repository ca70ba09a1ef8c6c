"""Plans `BlockTile`, which runs every dot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from flydsl import dtypes
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.engine import Engine, Offer, block_order, estimate, split_choices, splittable, step_for
from flydsl.schedule.plans.dot.fitting import Flaw, Needs, Search, resource_flaw
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.records import BlockTile
from flydsl.schedule.plans.limits import register_room
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.targets import Target

RATE = 6.0  # float32 multiply-adds in the time that memory takes for a byte
MAX_UNROLLED = 4096  # multiply-adds in one thread's step
NEAR = (2, 8)  # threads down and across that share rows and columns by shuffles

# bm, bn, bk, tm, tn. The first is only for float32: wider sums do not fit, and integer ones compile slowly.
_SHAPES = (
    (256, 128, 16, 16, 8),
    (128, 128, 8, 8, 8),
    (128, 64, 16, 8, 4),
    (64, 64, 16, 4, 4),
    (16, 128, 32, 4, 4),
    (128, 16, 32, 4, 4),
    (32, 32, 32, 2, 4),
    (16, 16, 16, 2, 2),
    (8, 8, 8, 1, 1),
)


def thread_counts(plan: BlockTile) -> tuple[int, int]:
    fields = plan.pinned()
    return fields["bm"] // fields["tm"], fields["bn"] // fields["tn"]


def _side(pins: Pins, names: tuple[str, str], extent: int, size: int, each: int) -> tuple[int, int]:
    """A block's and a thread's extent along one axis."""
    fitted = min(size, power_above(extent))
    if (mine := pins.get(names[1])) is not None:
        return pins.get(names[0], mine * min(size // each, power_above(ceil_div(extent, mine)))), mine
    block = pins.get(names[0], fitted)
    return block, math.gcd(block, each)


def _candidates(problem: Problem, target: Target, pins: Pins) -> Iterator[BlockTile]:
    is_tight = target.matrix == "wmma" and target.max_registers <= 256  # where LLVM spills the first shape's sums
    for bm, bn, bk, tm, tn in _SHAPES[problem.accumulator != dtypes.float32 or is_tight :]:
        bm, tm = _side(pins, ("bm", "tm"), problem.m, bm, tm)
        bn, tn = _side(pins, ("bn", "tn"), problem.n, bn, tn)
        tile = (bm, bn, step_for(problem, pins, bk, 1))
        for splits in split_choices(problem, target, pins, tile):
            chosen: dict[str, Any] = {
                "bm": bm,
                "bn": bn,
                "bk": tile[2],
                "tm": tm,
                "tn": tn,
                "stages": 2,
                "splits": splits,
            }
            yield BlockTile(**(chosen | block_order(problem, pins, tile, splits) | pins.values))


def _needs(problem: Problem, target: Target, plan: BlockTile) -> Needs:
    (bm, bn, bk), fields, count, size = plan.tile, plan.pinned(), len(problem.bs), problem.accumulator.itemsize
    threads, elements = math.prod(thread_counts(plan)), (bm + count * bn) * bk
    skews = (1 + count) * (4 * target.banks + 16 * bk)
    tm, tn = fields["tm"], count * fields["tn"]
    registers = (tm * tn + 2 * (tm + tn) + ceil_div(elements, threads)) * size // 4
    return Needs(threads, fields["stages"] * (elements * size + skews), registers)


def _flaw(problem: Problem, target: Target, plan: BlockTile) -> Flaw | None:
    (bm, bn, bk), fields = plan.tile, plan.pinned()
    tm, tn, count = fields["tm"], fields["tn"], len(problem.bs)
    if bm % tm or bn % tn:
        return Flaw(f"threads of {tm} x {tn} do not divide a tile of {bm} x {bn}", "illegal", ("tm", "tn"))
    if "registers" in (plan.cache_a, plan.cache_b):
        return Flaw("BlockTile stages both operands in shared memory", "no plan", ("cache_a", "cache_b"))
    needs = _needs(problem, target, plan)
    if flaw := resource_flaw(target, *needs, register_room(min(needs.threads, target.max_threads), target)):
        return flaw
    if count * tm * tn * bk > MAX_UNROLLED:
        message = f"a step of {bk} unrolls into {count * tm * tn * bk:,} multiply-adds; {MAX_UNROLLED:,} is the most"
        return Flaw(message, "too big", ("bk", "tm", "tn"))
    return None


def _cost(problem: Problem, target: Target, plan: BlockTile) -> float:
    fields = plan.pinned()
    tm, tn = fields["tm"], fields["tn"] * len(problem.bs)
    needs = _needs(problem, target, plan)
    # Reads from shared memory take the place of multiply-adds, and a block of few threads leaves lanes idle.
    useful = tm * tn / (tm * tn + 2 * (tm + tn)) * 1.4
    busy = min(needs.threads / target.wave, 1) * (1 if needs.threads >= 128 else 0.8)
    rate = RATE * useful * busy * 4 / problem.accumulator.itemsize
    return estimate(problem, target, plan.tile, fields["splits"], rate, ahead=1, resident=needs.resident(target))


def _offer(problem: Problem, target: Target, pins: Pins) -> Offer:
    plans = Search(partial(_candidates, problem, target), partial(_flaw, problem, target)).fitting(pins)
    plan = min(splittable(problem, pins, plans), key=partial(_cost, problem, target))
    bm, bn, _ = plan.tile
    down, across = (count // math.gcd(count, near) for count, near in zip(thread_counts(plan), NEAR, strict=True))
    parts = problem.parts(bm, bn, down, across)
    return Offer(plan, _cost(problem, target, plan), "the vector units suit this dot best", parts)


ENGINE = Engine("block_tile", BlockTile, _offer)
