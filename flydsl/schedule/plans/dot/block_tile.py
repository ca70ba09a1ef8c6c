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
THIN_SIDE, THIN_UNROLLED, MAX_STEP = 32, 512, 32  # a tile with a side this short gets a step to suit its loads
HELD_REGISTERS = 36  # in which a thread's loads of a step wait
STAGING_INSTRUCTIONS, STEP_INSTRUCTIONS = 3, 20  # for each element that a thread stages, and for each step
READ_INSTRUCTIONS = 5  # that a unit issues while shared memory gives each lane two words
EXPOSED = 0.25  # of the shorter of the loop and the memory traffic
INSTRUCTION_BYTES = 3500  # a lone warp issues an instruction in the time that memory takes for so many
MOST_STEP_SUMS = 16  # words of a thread, up to which a step has sums of its own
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


def _spread(tile: tuple[int, int], each: tuple[int, int], threads: int) -> tuple[int, int]:
    """A thread's tile, halved until the block has so many threads, since one that was cut to fit has lost some."""
    tm, tn = each
    while tile[0] // tm * (tile[1] // tn) < threads and tm * tn > 1:
        tm, tn = (tm // 2, tn) if tm > tn else (tm, tn // 2)
    return tm, tn


def _step(problem: Problem, tile: tuple[int, int], each: tuple[int, int], bk: int) -> int:
    """As many terms as a thread's registers hold the loads of, for a tile whose time is that of its loads."""
    count, threads = len(problem.bs), max(tile[0] // each[0] * (tile[1] // each[1]), 1)
    held = (tile[0] + count * tile[1]) * problem.accumulator.itemsize / (4 * threads)
    while bk > 1 and bk * held > HELD_REGISTERS:
        bk //= 2
    while 2 * bk * held <= HELD_REGISTERS and 2 * bk <= MAX_STEP and 2 * bk * count * math.prod(each) <= THIN_UNROLLED:
        bk *= 2
    return bk


def _shapes(problem: Problem, target: Target, pins: Pins) -> Iterator[tuple[int, ...]]:
    is_tight = target.matrix == "wmma" and target.max_registers <= 256  # where LLVM spills the first shape's sums
    for height, width, bk, down, across in _SHAPES[problem.accumulator != dtypes.float32 or is_tight :]:
        bm, tm = _side(pins, ("bm", "tm"), problem.m, height, down)
        bn, tn = _side(pins, ("bn", "tn"), problem.n, width, across)
        if pins.values.keys() & {"bm", "bn", "tm", "tn"} or min(bm, bn) > THIN_SIDE:
            yield bm, bn, bk, tm, tn
            continue
        for threads in (target.wave, 2 * target.wave, 4 * target.wave):
            each = _spread((bm, bn), (min(tm, 4), min(tn, 4)), threads)
            yield bm, bn, _step(problem, (bm, bn), each, bk), *each


def _candidates(problem: Problem, target: Target, pins: Pins) -> Iterator[BlockTile]:
    for bm, bn, bk, tm, tn in dict.fromkeys(_shapes(problem, target, pins)):
        tile = (bm, bn, step_for(problem, pins, bk, 1))
        for splits in split_choices(problem, target, pins, tile):
            chosen: dict[str, Any] = {"bm": bm, "bn": bn, "bk": tile[2], "tm": tm, "tn": tn}
            chosen.update(stages=2, splits=splits)
            yield BlockTile(**(chosen | block_order(problem, pins, tile, splits) | pins.values))


def _needs(problem: Problem, target: Target, plan: BlockTile) -> Needs:
    (bm, bn, bk), fields, count, size = plan.tile, plan.pinned(), len(problem.bs), problem.accumulator.itemsize
    threads, elements = math.prod(thread_counts(plan)), (bm + count * bn) * bk
    skews = (1 + count) * (4 * target.banks + 16 * bk)
    tm, tn = fields["tm"], count * fields["tn"]
    sums = tm * tn * (2 if tm * tn * size <= 4 * MOST_STEP_SUMS else 1)
    registers = (sums + 2 * (tm + tn) + ceil_div(elements, threads)) * size // 4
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
    fields, (bm, bn, bk) = plan.pinned(), plan.tile
    tm, tn = fields["tm"], fields["tn"] * len(problem.bs)
    needs = _needs(problem, target, plan)
    # A thread's instructions in a step: reads from shared memory and staging take the place of multiply-adds.
    staged = (bm + len(problem.bs) * bn) * bk / needs.threads
    reading = READ_INSTRUCTIONS * (ceil_div(tm, 2) + ceil_div(tn, 2))
    issued = bk * max(tm * tn + 1.5 * (tm + tn), reading) + STAGING_INSTRUCTIONS * staged + STEP_INSTRUCTIONS
    busy = min(needs.threads / target.wave, 1)
    rate = RATE * 1.35 * bk * tm * tn / issued * busy * 4 / problem.accumulator.itemsize
    options: dict[str, Any] = {"ahead": 1, "resident": needs.resident(target), "alone": issued * INSTRUCTION_BYTES}
    return estimate(problem, target, plan.tile, fields["splits"], rate, exposed=EXPOSED, **options)


def _offer(problem: Problem, target: Target, pins: Pins) -> Offer:
    plans = Search(partial(_candidates, problem, target), partial(_flaw, problem, target)).fitting(pins)
    plan = min(splittable(problem, pins, plans), key=partial(_cost, problem, target))
    bm, bn, _ = plan.tile
    down, across = (count // math.gcd(count, near) for count, near in zip(thread_counts(plan), NEAR, strict=True))
    parts = problem.parts(bm, bn, down, across)
    return Offer(plan, _cost(problem, target, plan), "the vector units suit this dot best", parts)


ENGINE = Engine("block_tile", BlockTile, _offer)
