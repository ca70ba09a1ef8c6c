"""Chooses a loop's tile and block size: the fastest by estimate whose tile program fits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from flydsl.errors import ScheduleError
from flydsl.graph.ir.core import Node
from flydsl.graph.passes.partition import CUTTABLE
from flydsl.schedule.fusion import cost
from flydsl.schedule.fusion.builder import Unfusable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.recurrence import Recurrence
from flydsl.schedule.ir.tiles import TileProgram
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.limits import check_threads, register_room
from flydsl.schedule.plans.loop.estimate import estimate
from flydsl.schedule.plans.loop.grid import Grid, Tilings, Unfit
from flydsl.schedule.plans.loop.layouts import log2
from flydsl.schedule.plans.loop.program import tile_program
from flydsl.schedule.plans.loop.records import StateLoop
from flydsl.targets import Target

MOST_TRIALS = 5  # tile programs that are built in full
MOST_SIDES = 8  # that are tried along one axis
MOST_THREADS = 512
SPILLING = 1.5  # times the registers that a thread has: up to this, spills cost less than a launch for each stage
CLOSE_ENOUGH = 1.05
MARGIN = 0.9
LARGEST_TILE = 1 << 16


class TooLarge(ScheduleError):
    """No block holds the loop, and no directive is to blame."""


class _Candidate(NamedTuple):
    plan: StateLoop
    grid: Grid
    size: int  # of its tile
    clocks: float
    registers: float  # the share of its registers that a thread needs, by estimate

    def with_shared(self, node: Node, density: float, target: Target) -> _Candidate:
        """Estimated again, once it is known how many bytes of shared memory an element of a tile takes."""
        return self._replace(
            clocks=estimate(node, self.grid, self.plan.threads or 0, target, int(density * self.size)).clocks
        )

    def time(self, error: float) -> float:
        """`error` is how many times the estimated registers the last tile program took."""
        return self.clocks * _slowdown(self.registers * error) * (1 + 100 * (self.registers * error > SPILLING))


def pin_loop(pins: Pins, region: Recurrence, stages: Sequence[Stage], target: Target) -> None:
    for stage in stages:
        if stage.pins_plan and not stage.records:
            pins.lines.setdefault("plan", stage.location)
            raise pins.refusal(
                f"{stage.name} comes from a loop, whose only directive is plan(StateLoop(...))", "no plan"
            )


def plan_loop(region: Recurrence, target: Target, pins: Pins, margin: bool = False) -> list[Kernel]:
    """With `margin`, it leaves room for what other memory orders of the operands could take."""
    threads = pins.get("threads", target.wave)
    check_threads(threads, target, pins)
    if threads != 1 << log2(threads) or threads < target.wave:
        raise pins.refusal(
            f"threads={threads}: a loop takes a power of two, from {target.wave} on", "illegal", "threads"
        )
    try:
        plan = _best(region, target, pins, MARGIN if margin else 1)
    except Unfit as problem:
        if not pins.lines:
            raise TooLarge(str(problem), kind="too big") from None
        raise pins.refusal(
            str(problem), "too big" if "threads" in problem.fields else "no plan", *problem.fields
        ) from None
    why = (
        "each tile of its state stays on the chip for all the steps"
        if region.node.attrs["carried"]
        else "its steps are independent"
    )
    return [Kernel(region, plan, why, pins.lines)]


def program_of(region: Recurrence, plan: StateLoop, target: Target, grid: Grid | None = None) -> TileProgram:
    if (plan, target) not in region.programs:
        region.programs[plan, target] = tile_program(
            region, grid or Tilings(region.node).grid(plan.tile or ()), plan, target
        )
    program: TileProgram = region.programs[plan, target]
    return program


def loop_cost(region: Recurrence, target: Target) -> float:
    return cost.LAUNCH_BYTES + sum(
        buffer.nbytes for buffer in (*region.reads, *(store.buffer for store in region.stores))
    )


def _best(region: Recurrence, target: Target, pins: Pins, share: float) -> StateLoop:
    for node in (node for node in region.node.attrs["body"].nodes if node.op not in CUTTABLE):
        raise Unfit(f"a block cannot run the {node.op} in its body")
    problem, best = Unfit("no tile of its state is small enough for a block", "tile", "threads"), None
    candidates, error = _candidates(region, target, pins), 1.0
    for _ in range(MOST_TRIALS):
        trial = min(candidates, key=partial(_Candidate.time, error=error), default=None)
        if not trial or (best and best[0] <= trial.time(error) * CLOSE_ENOUGH):
            break
        candidates.remove(trial)
        try:
            program = program_of(region, trial.plan, target, trial.grid)
            error = max(program.registers / register_room(program.threads, target) / max(trial.registers, 0.25), 1)
            if shared_bytes(program) > target.shared_bytes * share:
                candidates = [each for each in candidates if each.size < trial.size]
            density = shared_bytes(program) / trial.size
            trial, *candidates = (each.with_shared(region.node, density, target) for each in (trial, *candidates))
            clocks = trial.clocks * _slowdown(_fitting(program, trial.plan, target, share))
        except (Unfit, Unfusable) as refusal:
            problem = refusal if isinstance(refusal, Unfit) else Unfit(str(refusal))
            continue
        best = best if best and best[0] <= clocks else (clocks, trial.plan)
    if not best:
        raise problem
    return best[1]


def _fitting(program: TileProgram, plan: StateLoop, target: Target, share: float) -> float:
    """The share of its registers that a thread needs. Raises `Unfit` for far too many, or too much shared memory."""
    shared, room = shared_bytes(program), register_room(program.threads, target)
    if shared > target.shared_bytes * share:
        problem = f"{shared:,} B of shared memory; {target} has {target.shared_bytes:,} B"
    elif program.registers > room * SPILLING * share:
        problem = f"{program.registers} registers a thread; {plan.threads} threads have {room}"
    else:
        return program.registers / room
    raise Unfit(f"tiles of {plan.tile} need {problem}", "tile", "threads")


def _slowdown(registers: float) -> float:
    """By spills, for the share of its registers that a thread needs."""
    return 1 + 2 * max(registers - 1.1, 0)


def shared_bytes(program: TileProgram) -> int:
    return sum(-(-size * dtype.itemsize // 1024) * 1024 for dtype, size in program.shared.items())


def _candidates(region: Recurrence, target: Target, pins: Pins) -> list[_Candidate]:
    node, tilings, found = region.node, Tilings(region.node), []
    sizes = (
        [pins.get("threads")]
        if "threads" in pins.values
        else [1 << k for k in range(log2(target.wave), log2(MOST_THREADS) + 1)]
    )
    for tile, grid in _grids(tilings, pins):
        for threads in sizes:
            guess, room = estimate(node, grid, threads, target), register_room(threads, target)
            prefetch = pins.get("prefetch", bool(node.attrs["carried"]) and guess.prefetched <= room // 2)
            if guess.registers <= 2 * room or (len(sizes) == 1 and "tile" in pins.values):
                plan = StateLoop(threads=threads, tile=tile, prefetch=prefetch)
                found.append(_Candidate(plan, grid, math.prod(tile), guess.clocks, guess.registers / room))
    return found


def _grids(tilings: Tilings, pins: Pins) -> Iterator[tuple[tuple[int, ...], Grid]]:
    """Each side along each axis, with the least sides before it, and the least or the largest ones after it."""
    if "tile" in pins.values:
        yield pins.get("tile"), tilings.grid(pins.get("tile"))
        return
    sides = [tilings.sides(axis) for axis in range(len(tilings.lead.shape))]
    for axis in (axis for axis, each in enumerate(sides) if not each):
        raise Unfit(f"axis {axis} of {list(tilings.lead.shape)} is dynamic or too long, and cannot be cut", "tile")
    tiles = {tuple(each[0] for each in sides): None}
    for axis, each in enumerate(sides):
        spaced = each if len(each) <= MOST_SIDES else list({log2(side): side for side in each}.values())
        tiles |= {(*(e[0] for e in sides[:axis]), side, *(e[-1] for e in sides[axis + 1 :])): None for side in spaced}
        tiles |= {(*(e[0] for e in sides[:axis]), side, *(e[0] for e in sides[axis + 1 :])): None for side in spaced}
    for tile in (tile for tile in tiles if math.prod(tile) <= LARGEST_TILE):
        try:
            yield tile, tilings.grid(tile)
        except Unfit:
            continue
