"""Plans `MmaTile` on Hopper's TMA and `wgmma`, by estimating the cycles that each likely geometry takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from flydsl.graph.passes.patches import TMA_COSTS
from flydsl.schedule.fusion.cost import LAUNCH_BYTES, Access, accesses, bytes_moved
from flydsl.schedule.ir.images import WindowLoad
from flydsl.schedule.ir.scalar import COL, MOMENTS, ROW
from flydsl.schedule.ir.sorts import Smallest
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.engine import Engine, Offer, check_splits, estimate, instructions, split_choices
from flydsl.schedule.plans.dot.fitting import Flaw, Search, resource_flaw
from flydsl.schedule.plans.dot.problem import Operand, Problem
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.tma import operand_view, window_load
from flydsl.schedule.plans.dot.wgmma_shape import (
    COLUMN_STEP,
    GROUP_WARPS,
    MAX_COLUMNS,
    REGISTERS,
    ROWS,
    SHORT_STEPS,
    WARPGROUP,
    Shape,
    adds_steps,
    keeps_totals,
    stageable_bytes,
    wants_totals,
)
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import gcd, is_dynamic, upper_bound
from flydsl.targets import Target

DEPTH_BYTES, LINE_BYTES = 32, 128  # along K: of one instruction, and of a step unless it is pinned
MAX_STAGES, MAX_INPUT_STAGES, MAX_DEPTH, MAX_ROWS = 8, 4, 256, 256
MAX_STAGED_STEPS = 16  # of the main loop; at twice as many, staging the inputs gains nothing, and beyond it loses
FEW_INPUT_REGISTERS = 8  # so small a tile's inputs arrive sooner without TMA
BAND_ROWS = 2048
LARGE_PRODUCT = 1 << 28  # multiply-adds
MIN_WORKING_REGISTERS = 40
SHORT_ROOM = 32  # registers; L1 has no place for more inputs at once, and a short loop does not hide a second batch
_KINDS = ({"float16"}, {"bfloat16"}, {"float32"}, {"float8_e4m3fn", "float8_e5m2"}, {"int8", "uint8"})
_TEAMS = ((128, 2, 1), (256, 2, 1), (192, 3, 1), (128, 1, 2), (64, 1, 2), (64, 1, 1))  # bm, warpgroups on it, turns
_NARROW_TEAMS = ((256, 1, 2),)  # for the few filters and many pixels of a convolution

# What one multiprocessor does in a cycle, and how many cycles some waits take.
BYTES_PER_CYCLE = 2940  # the whole card's memory, which is the cost model's unit
OPERAND_BYTES_PER_CYCLE = 4096  # multiply-adds times the bytes of an element
CACHE_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE = 70, 128
NARROW_BYTES_PER_CYCLE = 32  # loaded by threads a pair of elements at a time, where TMA could have staged them
INSTRUCTIONS_PER_CYCLE = 90
LOAD_LATENCY, INPUT_LATENCY, EPILOGUE_LATENCY, CLUSTER_LATENCY = 1750, 1200, 400, 2000
SECOND_LINE = 1.5  # the cost of the other line that a fetch touches if it is not aligned
SHARED_LINES = 0.25  # what a result's bytes cost extra, if tiles end within lines of the cache
TRANSPOSED, MAX_ROW_GAP = 0.25, 4  # likewise, if they lie nearly side by side along the rows
SHALLOW_RING = 1.08  # what fewer than four stages cost
ADDING_ALONE = 1.5  # the tensor cores idle while a lone warpgroup adds a step's sums; counted from cycles, not timed
LOCKSTEP = (1.005, 1.04)  # for a cluster's blocks waiting on each other; more if their warpgroups alternate
# Work that is hidden behind the tensor cores still takes power, and so lowers the clock. These shares of it count.
TRAFFIC_SHARE, EPILOGUE_SHARE = 0.2, 0.4
WINDOWS_IN_TURNS = 0.93  # as measured: a convolution gains more from turns than the figures above say
ONE_WARP_SHARE = 0.5  # of the instructions, if each scheduler has a single warp to take them from
TOP_K_JOINS = 3  # what a byte of a partial top-k costs: it is joined among lanes, written, and read
IDLE_SHARE = 0.5
SAMPLES = 8  # sizes of a dynamic range at which plans are compared


def _applies(problem: Problem, target: Target, pins: Pins) -> bool:
    atom = pins.get("atom", (ROWS,))
    if target.matrix != "wgmma" or pins.get("warps_n", 1) != 1 or pins.get("warps_m", 0) % GROUP_WARPS:
        return False
    if atom[0] != ROWS or pins.get("producer_warps") == 0 or "warps_k" in pins.values:
        return False
    if any(pins.get(name, "swizzled") != "swizzled" for name in ("cache_a", "cache_b")):
        return False
    names = {operand.dtype.name for operand in problem.operands}
    if not any(names <= kind for kind in _KINDS) or ("float32" in names and not problem.tf32):
        return False
    if problem.accumulator.bits != 32 or problem.accumulator.is_float != problem.a.dtype.is_float:
        return False
    if not (operand_view(problem.a) or window_load(problem.a)):
        return False
    views = list(map(operand_view, problem.bs))
    # One instruction spans every B, so they have to be alike.
    return all(views) and len({(b.dtype, v and v.contiguous) for b, v in zip(problem.bs, views, strict=True)}) == 1


def takes_windows(problem: Problem, target: Target) -> bool:
    """Whether it is a convolution that no other engine would run as fast, so that none need be asked."""
    is_large = isinstance(problem.a.expr, WindowLoad) and problem.points * problem.k >= LARGE_PRODUCT
    return (is_large or bool(window_load(problem.a))) and _applies(problem, target, Pins())


def _teams(problem: Problem, pins: Pins) -> Iterator[tuple[int, int, int]]:
    for bm, groups, turns in _TEAMS + _NARROW_TEAMS * problem.is_convolution:
        warps = pins.get("warps_m", groups * GROUP_WARPS)
        yield pins.get("bm", bm // groups * warps // GROUP_WARPS), warps, pins.get("turns", turns)


def _may_keep_a(problem: Problem, shape: Shape) -> bool:
    """Beside a whole input, A costs little, and memory is faster if neighbouring tiles run together."""
    is_short = shape.steps(problem) <= SHORT_STEPS
    return (
        is_short and shape.turns == 1 and problem.n > shape.bn and not (problem.whole_inputs or wants_totals(problem))
    )


def _shapes(problem: Problem, target: Target, pins: Pins) -> Iterator[Shape]:
    def choices(name: str, *values: int) -> tuple[int, ...]:
        return (pins.values[name],) if name in pins.values else values

    line = LINE_BYTES // problem.a.dtype.itemsize
    count, bk = len(problem.bs), pins.get("bk", line if 2 * problem.k > line else line // 2)
    widths = range(COLUMN_STEP, min(MAX_COLUMNS // count, problem.n + COLUMN_STEP - 1) + 1, COLUMN_STEP)
    widths_wanted = choices("bn", *([pins.get("atom")[1] // count or 1] if "atom" in pins.values else widths))
    for (bm, warps, turns), bn in itertools.product(dict.fromkeys(_teams(problem, pins)), widths_wanted):
        across = ceil_div(problem.n, bn)
        paired = problem.m > bm and not window_load(problem.a) and pins.get("blocks", 0) % 2 == 0
        clusters = choices("cluster", *((1, 2) if paired else (1,)))
        for cluster, splits in itertools.product(clusters, split_choices(problem, target, pins, (bm, bn, bk))):
            shape = Shape(bm, bn, bk, warps, turns, cluster, splits, pins.get("sweep", 1))
            if resident := pins.get("resident", 2 if _may_keep_a(problem, shape) else 0):
                for sweep in choices("sweep", *{ceil_div(across, runs) for runs in (1, 2, 4, 8)}):
                    yield replace(shape, sweep=sweep, resident=resident)
            if not pins.get("resident"):
                yield shape


def _input_stages(problem: Problem, target: Target, shape: Shape, stages: int) -> int:
    """As many as fit beside the loop's own `stages`. A long loop hides the epilogue's loads, and needs the memory."""
    tile_bytes = shape.bm * shape.bn * stageable_bytes(problem)
    if not tile_bytes or shape.splits > 1 or (steps := shape.steps(problem)) > MAX_STAGED_STEPS:
        return 0
    if steps > SHORT_STEPS and shape.input_registers(problem) <= FEW_INPUT_REGISTERS:
        return 0
    room = target.shared_bytes - shape.fixed_bytes(problem, buffers=2) - stages * shape.stage_bytes(problem)
    fit = min(room // tile_bytes, MAX_INPUT_STAGES if steps <= SHORT_STEPS else 2)
    return fit if fit > 1 else 0


def _candidates(problem: Problem, target: Target, pins: Pins) -> Iterator[MmaTile]:
    for shape in _shapes(problem, target, pins):
        # Never for fewer stages, or the recorded plan of an unstaged kernel could come back staged.
        staged = _input_stages(problem, target, shape, max(pins.get("stages", 0), SHORT_STEPS))
        shape = replace(shape, input_stages=pins.get("input_stages", staged))
        runs = shape.runs(problem)
        waves = ceil_div(runs, teams := max(target.units // shape.cluster, 1))
        # More would end no sooner, and take power. With fewer tiles they may save a wave.
        teams = min(teams, runs) if is_dynamic(*problem.extents[:3]) else ceil_div(runs, waves)
        band, across = max(min(BAND_ROWS // shape.bm, ceil_div(problem.m, shape.bm)), 1), ceil_div(problem.n, shape.bn)
        if wants_totals(problem) and across <= (most_teams := target.units // shape.cluster):
            band, teams = 1, min(ceil_div(teams, across), most_teams // across) * across
        elif shape.spans(problem):  # each block then takes the columns in turn, and as much work as any other
            band, teams = 1, next(count for count in range(teams, 0, -1) if math.gcd(count, across) == 1)
        fills = max(waves, ceil_div(runs, teams)) * shape.sweep * shape.steps(problem)
        # An epilogue that takes turns can afford to wait for its one buffer.
        fixed = shape.fixed_bytes(problem, buffers=1 if shape.turns > 1 else 2)
        fit = (target.shared_bytes - fixed) // shape.stage_bytes(problem)
        chosen: dict[str, Any] = vars(shape) | {
            "resident": shape.resident or (0 if _may_keep_a(problem, shape) else None),  # None would leave it open
            "input_stages": shape.input_stages or None,
            "stages": min(max(fit, 2), MAX_STAGES, fills),
            "group": band,
            "blocks": teams * shape.cluster,
            "atom": (ROWS, shape.bn * len(problem.bs), DEPTH_BYTES // problem.a.dtype.itemsize),
            "warps_n": 1,
            "producer_warps": GROUP_WARPS,
        }
        yield MmaTile(**(chosen | pins.values))


def _rules(problem: Problem, target: Target, plan: MmaTile, s: Shape) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
    """What the engine needs: whether it holds, how to say it, and the fields that decide it."""
    count, depth = len(problem.bs), DEPTH_BYTES // problem.a.dtype.itemsize
    rows, atom = ROWS * s.groups, (ROWS, s.bn * count, depth)
    yield plan.producer_warps == GROUP_WARPS, "its producer is one warpgroup: producer_warps=4", ("producer_warps",)
    yield s.consumers in REGISTERS, "it has at most 12 warps that multiply, in all turns", ("warps_m", "turns")
    yield s.turns == 1 or s.groups == 1, "tiles that are taken in turns have warps_m=4", ("turns", "warps_m")
    yield s.turns == 1 or (s.sweep, s.resident) == (1, 0), "turns exclude sweep and resident", ("turns",)
    yield s.bm % rows == 0, f"{s.warps_m} warps take a multiple of {rows} rows, not {s.bm}", ("bm", "warps_m")
    yield s.bn % COLUMN_STEP == 0, f"bn is a multiple of {COLUMN_STEP}, not {s.bn}", ("bn", "atom")
    yield s.bk % depth == 0, f"bk is a multiple of {depth} in {problem.a.dtype}, not {s.bk}", ("bk",)
    yield plan.atom == atom, f"one instruction spans the tile's columns, so atom is {atom}", ("atom",)
    yield s.cluster in (1, 2, 4), f"a cluster has 1, 2 or 4 blocks, not {s.cluster}", ("cluster",)
    view = operand_view(problem.bs[0]) if s.cluster > 1 and s.bk % (8 * s.cluster) else None
    yield not view or view.contiguous == 1, f"each block fetches 8 terms or more of B, so bk={s.bk} is too few", ("bk",)
    can_stage = not s.input_stages or (s.splits == 1 and stageable_bytes(problem) > 0)
    yield can_stage, "input_stages need an epilogue that reads a whole, aligned matrix, unsplit", ("input_stages",)
    run = problem.region.run
    in_one = not run or (run % s.bm == 0 and s.splits == s.sweep == s.cluster == 1)
    yield in_one, "a reduction of each picture needs single, unsplit tiles that divide one", ("bm", "splits", "sweep")
    yield (plan.blocks or 0) % s.cluster == 0, f"{plan.blocks} blocks are not whole clusters", ("blocks", "cluster")
    yield s.runs(problem) * s.sweep * s.steps(problem) < 1 << 31, "it counts up to 2**31 steps", ("bm", "bn")


def _flaw(problem: Problem, target: Target, plan: MmaTile) -> Flaw | None:
    s = Shape.of(plan)
    for holds, rule, names in _rules(problem, target, plan, s):
        if not holds:
            return Flaw(f"no wgmma kernel runs this: {rule}", "no plan", names)
    widest = MAX_COLUMNS // len(problem.bs)
    if s.bm > MAX_ROWS or s.bn > widest or s.bk > MAX_DEPTH:
        message = f"a wgmma tile is at most {MAX_ROWS} x {widest} x {MAX_DEPTH}, not {s.bm} x {s.bn} x {s.bk}"
        return Flaw(message, "too big", ("bn", "bm", "bk"))
    shared = s.fixed_bytes(problem) + (plan.stages or 1) * s.stage_bytes(problem)
    room = REGISTERS[s.consumers] - MIN_WORKING_REGISTERS
    return resource_flaw(target, WARPGROUP * (1 + s.consumers), shared, s.sum_registers(problem), room)


def _lines_touched(operand: Operand) -> float:
    """What a line's worth of a row costs to fetch on average, in whole lines of the cache."""
    if load := window_load(operand):
        return TMA_COSTS[gcd(load.images.depth * load.dtype.itemsize, LINE_BYTES)]
    pitch = max(operand.direct.strides, key=upper_bound) * operand.dtype.itemsize if operand.direct else 0
    return 1 + SECOND_LINE * (1 - gcd(pitch, LINE_BYTES) / LINE_BYTES)


def _waste(problem: Problem, access: Access) -> float:
    """Eight lanes have neighbouring rows, so images that have their channels first cost a convolution little."""
    if not problem.is_convolution or access.gap(ROW) > MAX_ROW_GAP:
        return access.waste(COL)
    return min(access.waste(COL), TRANSPOSED * access.nbytes * access.gap(ROW))


class _Estimates:
    def __init__(self, problem: Problem, target: Target, share: float = 1) -> None:
        """The problem moves this `share` of the bytes that its region does at the largest sizes."""
        region = problem.region
        self.problem, self.target, self.points = problem, target, problem.points
        whole = [access for access in accesses(region) if access.count == region.rows * region.cols]
        self.scattered = sum(_waste(problem, access) for access in whole) * share
        self.moved = bytes_moved(region) * share + self.scattered
        self.element_bytes = sum(access.buffer.dtype.itemsize for access in whole)
        self.narrowest = min((access.buffer.dtype.itemsize for access in whole), default=LINE_BYTES)
        self.has_windows = bool(window_load(problem.a))
        self.lines = _lines_touched(problem.a), max(map(_lines_touched, problem.bs))
        each = [e for e in problem.epilogue if {ROW, COL} <= e.free]
        self.instructions = (
            1.5 + instructions(each) + sum(7 if r.combiner is MOMENTS else 3 for r in region.column_reductions)
        )
        tops = [r for r in region.reductions if isinstance(r.combiner, Smallest)]
        self.kept_bytes = sum(e.dtype.itemsize for top in tops for e in top.operands)  # by a row, for each run of tiles

    def cost(self, plan: MmaTile) -> float:
        problem, s, stages = self.problem, Shape.of(plan), plan.stages or 1
        count, line, steps = len(problem.bs), s.bk * problem.a.dtype.itemsize, s.steps(problem)
        columns, partial_bytes = s.bn * count, count * problem.accumulator.itemsize
        longest = ceil_div(s.runs(problem), (plan.blocks or 1) // s.cluster) * s.sweep
        multiplying = s.bm * columns * line / OPERAND_BYTES_PER_CYCLE
        if adds_steps(problem) and s.groups == 1:
            multiplying *= ADDING_ALONE
        rows = s.bm / (s.sweep if s.resident else 1)
        arriving = (rows + columns) * line / CACHE_BYTES_PER_CYCLE
        fetched = (rows * self.lines[0] + columns * self.lines[1] / s.cluster) * line / CACHE_BYTES_PER_CYCLE
        reading = s.bm / ROWS * (ROWS + columns) * line / SHARED_BYTES_PER_CYCLE
        waiting = LOAD_LATENCY / max(stages - 1, 1) if stages < steps * longest else 0
        step = max(multiplying, arriving, fetched, reading, waiting)
        step += TRAFFIC_SHARE * (arriving + reading + fetched / 2) * (multiplying / step if longest == 1 else 1)
        loop = steps * step * (problem.used_share(s.bn, s.bk) if s.spans(problem) else 1)
        loop *= SHALLOW_RING if waiting and stages < 4 else 1
        if s.cluster > 1:
            loop *= LOCKSTEP[s.turns > 1 or adds_steps(problem)]

        work, nbytes = (self.instructions, self.element_bytes) if s.splits == 1 else (2 * count, partial_bytes)
        work /= ONE_WARP_SHARE if s.consumers == 1 and longest > 1 else 1
        epilogue = EPILOGUE_LATENCY + s.bm * s.bn * max(work / INSTRUCTIONS_PER_CYCLE, nbytes / CACHE_BYTES_PER_CYCLE)
        if s.splits == 1 and (registers := s.input_registers(problem)):  # it waits for each further roomful of them
            room = min(s.room(problem), SHORT_ROOM) if steps <= SHORT_STEPS else s.room(problem)
            epilogue += max(registers / room - 1, 0) * INPUT_LATENCY
            if steps <= MAX_STAGED_STEPS and stageable_bytes(problem) and not s.input_stages:
                epilogue += s.bm * s.bn * stageable_bytes(problem) / NARROW_BYTES_PER_CYCLE
        if s.spare_registers(problem) < 0:
            epilogue += loop / 2  # it may spill
        average = s.runs(problem) * s.sweep * s.cluster / self.target.units
        # A busy card runs at its power limit, so what idle units save makes the others faster.
        tiles = longest - IDLE_SHARE * (longest - average) if longest > 1 else 1
        cycles = tiles * (loop + epilogue)
        if s.turns > 1 or (s.groups > 1 and 2 * steps <= stages):
            cycles = (tiles - 1) * (max(loop, epilogue) + EPILOGUE_SHARE * epilogue) + loop + 1.3 * epilogue
            cycles *= WINDOWS_IN_TURNS if s.turns > 1 and self.has_windows and longest > 1 == s.splits else 1
        cycles += LOAD_LATENCY + CLUSTER_LATENCY * (s.cluster > 1)

        shares_lines = s.splits == 1 and s.bn < problem.n and s.bn * self.narrowest % LINE_BYTES != 0
        moved = self.moved + shares_lines * SHARED_LINES * self.points * self.element_bytes
        total = LAUNCH_BYTES + max(cycles * BYTES_PER_CYCLE, moved) + self.scattered
        total += TOP_K_JOINS * self.kept_bytes * problem.batch * problem.m * ceil_div(problem.n, s.bn * s.sweep)
        if s.splits > 1:  # the second kernel waits for the first to drain, and then for its own loads
            adding = self.points * (self.instructions / INSTRUCTIONS_PER_CYCLE) / self.target.units * BYTES_PER_CYCLE
            total += 3 * LAUNCH_BYTES + adding + self.points * 2 * s.splits * partial_bytes
        # Memory and multiplication never overlap perfectly.
        return total + min(cycles * BYTES_PER_CYCLE, moved) / 4


def _elements(problem: Problem) -> int:
    return problem.batch * (problem.m + problem.n) * problem.k + problem.points


def _steadiest(problem: Problem, target: Target, plans: list[MmaTile]) -> MmaTile:
    """The plan that loses least against the best one for each size. Large losses count the most."""
    losses = dict.fromkeys(plans, 0.0)
    for sample in problem.samples(SAMPLES):
        costs = list(map(_Estimates(sample, target, _elements(sample) / _elements(problem)).cost, plans))
        best = min(costs)
        for plan, cost in zip(plans, costs, strict=True):
            losses[plan] += (cost / best - 1) ** 2
    return min(plans, key=losses.__getitem__)


def _offer(problem: Problem, target: Target, pins: Pins) -> Offer | None:
    if not _applies(problem, target, pins):
        return None
    plans = Search(partial(_candidates, problem, target), partial(_flaw, problem, target)).fitting(pins)
    cost = _Estimates(problem, target).cost
    fastest = min(plans, key=cost)
    plan = _steadiest(problem, target, plans) if is_dynamic(*problem.extents) else fastest
    s = Shape.of(plan)
    check_splits(problem, pins, s.splits, s.bk)
    parts = problem.parts(ROWS // GROUP_WARPS, s.bn * s.sweep)
    if keeps_totals(problem, plan):
        parts = parts[0], (plan.blocks or 1) // ceil_div(problem.n, s.bn) * s.warps
    if problem.region.run:
        parts = parts[0], problem.m // s.bm * s.warps_m
    reason = "TMA can read the operands, and wgmma multiply them"
    if takes_windows(problem, target):  # no other engine is asked
        return Offer(plan, cost(fastest), reason, parts)
    # Other engines count neither latency nor power, so it takes their estimate to compare with them.
    rate = OPERAND_BYTES_PER_CYCLE / problem.a.dtype.itemsize * target.units / BYTES_PER_CYCLE
    rough = min(
        estimate(problem, target, tile, splits, rate) for tile, splits in {(p.tile, p.splits or 1) for p in plans}
    )
    return Offer(plan, min(cost(fastest), rough), reason, parts)


ENGINE = Engine("wgmma", MmaTile, _offer)
