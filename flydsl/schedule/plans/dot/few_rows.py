"""Plans `MmaTile` for a dot with few rows, where all that counts is to keep enough of B's loads in flight."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from flydsl import isa
from flydsl.errors import ScheduleError
from flydsl.schedule.fusion.cost import BYTES_PER_INSTRUCTION, LAUNCH_BYTES, bytes_moved
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import Load
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.atoms import Atom, atoms_for
from flydsl.schedule.plans.dot.engine import (
    CACHE_SPEEDUP,
    LATENCY_BYTES,
    DotKernel,
    Engine,
    Offer,
    check_splits,
    instructions,
    split_choices,
)
from flydsl.schedule.plans.dot.fitting import Flaw, Search, resource_flaw
from flydsl.schedule.plans.dot.problem import Along, Operand, Problem
from flydsl.schedule.plans.dot.records import DotPlan, MmaTile
from flydsl.schedule.plans.limits import WORKING_REGISTERS, register_room
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.targets import Target

MAX_ROWS, ATOM_ROWS = 32, 16
RUN_BYTES = 32  # of each lane, so that the lanes of a row take a whole line of the cache
MAX_SLOTS, MAX_WARPS, MAX_RESIDENT = 8, 16, 8
SAFE_REGISTERS = 136  # the compilers need many more than the data does, and beyond this they may spill
LONE_REGISTERS, PROLOGUE_REGISTERS = 190, 30  # the same for a block that has its unit to itself, and what A takes
PADDING = 8
BYTES_IN_FLIGHT = 40 << 10  # with this much on its way to each unit, memory is busy
AMPLE_BYTES_IN_FLIGHT = 64 << 10  # loads come in bursts, so up to this much still helps
UNIT_SPEEDUP = 2.0  # how much more than its share of the bandwidth one unit can draw
STREAMING_SHARE = 0.95  # reads alone, with no barrier between them, are faster than the cost model's copy
PAGE_BYTES = 12  # each piece of a line of B takes as long as this many more bytes, so long pieces are better
LEAST_WEIGHTS = 64  # rows and columns
CLUSTER_BYTES = 400 << 10  # adding up the splits in a cluster takes twice this long, and as long again for each
SMALL_BYTES = 10 << 20  # of a product whose time is mostly latency
_SIZES = {"bm", "bn", "bk", "warps_m", "warps_n", "stages", "atom"}
_OTHERS = {"turns", "sweep", "resident", "input_stages"}
_WARPS = ((2, 4), (1, 8), (1, 4), (4, 2), (1, 1))  # that share the columns, and the terms


def _item_size(operand: Operand) -> int:
    """Of the narrowest matrix that it reads."""
    return min((load.dtype.itemsize for load in operand.loads if len(load.free) > 1), default=operand.dtype.itemsize)


@dataclass(frozen=True)
class Lanes:
    """What each lane holds under a plan."""

    problem: Problem
    target: Target
    atom: Atom
    plan: MmaTile
    resident: bool = False  # whether A is in shared memory

    @staticmethod
    def of(problem: Problem, target: Target, plan: MmaTile) -> Lanes:
        return Lanes(problem, target, next(a for a in _atoms(problem, target) if a.shape == plan.atom), plan)

    @staticmethod
    def of_kernel(kernel: Kernel, target: Target, resident: bool = False) -> Lanes:
        return replace(Lanes.of(Problem.of(kernel.region), target, cast(MmaTile, kernel.plan)), resident=resident)

    @property
    def cluster(self) -> int:
        return self.plan.cluster or 1

    @property
    def blocks(self) -> int:
        (bm, bn, _), problem = self.plan.tile, self.problem
        return problem.batch * ceil_div(problem.m, bm) * ceil_div(problem.n, bn) * (self.plan.splits or 1)

    @property
    def warps(self) -> tuple[int, int]:
        return self.plan.warps_n or 1, self.plan.warps_k or 1

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * self.target.wave

    @property
    def terms(self) -> int:
        """Of each step, in each of its rows."""
        return self.plan.tile[2] // (self.warps[1] * _groups(self.atom, self.target))

    @property
    def run(self) -> int:
        """A lane's neighbouring terms. The first load from a row then fetches a whole line for the later ones."""
        b = self.problem.bs[0]
        return min(self.terms, RUN_BYTES // _item_size(b)) if b.along == "cols" else 1

    def slots(self, operand: Operand) -> int:
        """Its rows."""
        rows = (
            min(self.plan.tile[0], self.problem.m) if operand is self.problem.a else self.plan.tile[1] // self.warps[0]
        )
        return ceil_div(rows, self.atom.shape[1])

    def along(self, operand: Operand) -> Along:
        return "cols" if operand is self.problem.a else operand.along

    def width(self, operand: Operand) -> int:
        widest = self.target.access_bytes // _item_size(operand)
        return min(widest, self.terms if self.along(operand) == "cols" else self.slots(operand))

    @property
    def height(self) -> int:
        """The rows of the tile that are finished."""
        return 8 if self.problem.m <= 8 and self.target.vendor == "nvidia" else self.plan.tile[0]

    @property
    def partial_sums(self) -> int:
        """The elements of shared memory in which the warps' sums meet."""
        return len(self.problem.bs) * self.warps[1] * self.height * (self.plan.tile[1] + PADDING)

    @property
    def epilogue_width(self) -> int:
        return min(4, max(self.height * self.plan.tile[1] // self.threads, 1))

    def step_bytes(self, operand: Operand) -> int:
        sizes = [load.dtype.itemsize for load in operand.loads if len(load.free) > 1]
        return self.slots(operand) * self.terms * sum(sizes)

    @property
    def registers(self) -> int:
        (bm, bn, _), problem = self.plan.tile, self.problem
        sums = len(problem.bs) * bm * bn // (self.warps[0] * self.target.wave)
        waiting = (self.plan.stages or 1) * sum(map(self.step_bytes, problem.operands[self.resident :])) // 4
        computed = (
            sum(self.slots(x) * self.terms * x.dtype.itemsize for x in problem.operands if not isinstance(x.expr, Load))
            // 4
        )
        return sums + waiting + computed + 2 * sum(map(self.slots, problem.operands))

    @property
    def blocks_per_unit(self) -> int:
        by_registers = self.target.register_file // (self.threads * (self.registers * 9 // 8 + WORKING_REGISTERS))
        return max(min(by_registers, self.target.threads_per_unit // self.threads, MAX_RESIDENT), 1)


def _groups(atom: Atom, target: Target) -> int:
    """How many lanes share a row of an operand."""
    return target.wave // (atom.shape[1] * atom.repeats)


def _atoms(problem: Problem, target: Target) -> list[Atom]:
    if target.isa == "gfx1100" and any(operand.dtype.name.endswith("fnuz") for operand in problem.operands):
        return []  # LLVM 22 crashes on this engine's software conversion of these types there
    atoms = atoms_for(problem, target) if problem.accumulator.bits == 32 else []
    return [atom for atom in atoms if atom.shape[0] == ATOM_ROWS and "Scale" not in atom.family]


def _applies(problem: Problem, pins: Pins) -> bool:
    caches = {pins.get("cache_a"), pins.get("cache_b")}
    if pins.values.keys() & _OTHERS or pins.get("producer_warps"):
        return False
    if pins.get("cluster", 1) > 1 and "warps_k" not in pins.values:
        return False
    if not caches <= {None, "registers"} or pins.get("warps_m", 1) > 1:
        return False
    is_asked_for = "warps_k" in pins.values or "registers" in caches
    # Every warp reads all of A. With more rows, shared memory does that better, if B can be copied straight into it.
    most = ATOM_ROWS if all(b.direct for b in problem.bs) else MAX_ROWS
    return is_asked_for or (problem.m <= most and not pins.values.keys() & _SIZES)


def adds_in_cluster(plan: DotPlan) -> bool:
    """Whether the splits of a tile are one cluster, which adds them up itself."""
    return isinstance(plan, MmaTile) and plan.warps_k is not None and (plan.cluster or 1) > 1


def is_decoding(problem: Problem, target: Target) -> bool:
    """Whether it is a few rows times weights. Only this engine can then share its launch, and start early."""
    weights = (load.buffer.role != "temporary" for b in problem.bs for load in b.loads)
    if problem.batch > 1 or problem.m > ATOM_ROWS or min(problem.n, problem.k) < LEAST_WEIGHTS or not all(weights):
        return False
    is_plain = problem.a.along == "cols" and all(b.is_aligned(target.access_bytes) for b in problem.bs)
    return is_plain and bool(_atoms(problem, target))


def repeats_work(problem: Problem) -> bool:
    """Whether every block would compute A from the results of another kernel, which could have stored A instead."""
    return not isinstance(problem.a.expr, Load) and any(load.buffer.role == "temporary" for load in problem.a.loads)


def _split_choices(problem: Problem, target: Target, pins: Pins, tile: tuple[int, int, int]) -> list[int]:
    if pins.get("cluster", 1) > 1:
        return [pins.get("splits", pins.get("cluster"))]
    choices = split_choices(problem, target, pins, tile)
    if "splits" in pins.values:
        return choices
    tiles, steps = problem.batch * ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1]), problem.k // tile[2]
    clusters = (n for n in (2, 3, 4, 6, 8) if n <= min(target.max_cluster, steps) and n * tiles <= 2 * target.units)
    return sorted({*choices, *clusters})


def _candidates(problem: Problem, target: Target, atom: Atom, pins: Pins) -> Iterator[MmaTile]:
    b, (_, columns, depth), groups = problem.bs[0], atom.shape, _groups(atom, target)
    vector = target.access_bytes // _item_size(b)
    if b.along == "rows":
        terms = max(depth // groups, min(8, target.access_bytes // _item_size(problem.a)))
        all_slots = [max(min(vector, MAX_SLOTS) // share, 1) for share in (1, 2, 4)]
    else:
        terms = max(depth // groups, vector, RUN_BYTES // max(map(_item_size, problem.operands)))
        all_slots = [4, 2, 1]
    bm = pins.get("bm", min(max(power_above(problem.m), ATOM_ROWS), MAX_ROWS))
    for (across, deep), slots, stages in itertools.product(_WARPS, all_slots, (4, 2, 1)):
        across, deep = pins.get("warps_n", across), pins.get("warps_k", deep)
        tile = bm, pins.get("bn", across * slots * columns), pins.get("bk", deep * groups * terms)
        for splits in _split_choices(problem, target, pins, tile):
            chosen: dict[str, Any] = dict(zip(("bm", "bn", "bk"), tile, strict=True)) | {
                "stages": min(stages, ceil_div(problem.k, tile[2] * splits)),
                "splits": splits,
                "warps_n": across,
                "warps_k": deep,
                "producer_warps": 0,
            }
            is_clustered = splits <= target.max_cluster and "blocks" not in pins.values
            chosen.update(group=1, warps_m=1, cluster=splits if is_clustered else 1, atom=atom.shape)
            yield MmaTile(**(chosen | pins.values))


def _flaw(problem: Problem, target: Target, atom: Atom, plan: MmaTile) -> Flaw | None:
    lanes, fields, (bm, bn, bk) = Lanes(problem, target, atom, plan), plan.pinned(), plan.tile
    for name in ("bm", "bn", "bk", "warps_n", "warps_k"):
        if fields[name] != power_above(fields[name]):
            return Flaw(f"with operands in registers, {name} is a power of two, not {fields[name]}", "no plan", (name,))
    least = (ATOM_ROWS, lanes.warps[0] * atom.shape[1], lanes.warps[1] * atom.shape[2])
    if any(size < low for size, low in zip(plan.tile, least, strict=True)):
        message = f"these warps need a tile of at least {' x '.join(map(str, least))}, not {bm} x {bn} x {bk}"
        return Flaw(message, "illegal", ("bm", "bn", "bk", "warps_k"))
    if lanes.cluster > 1 and (lanes.cluster != plan.splits or lanes.cluster > target.max_cluster or plan.blocks):
        message = f"with operands in registers, a cluster is the splits of one tile, and at most {target.max_cluster}"
        return Flaw(message, "no plan", ("cluster", "splits", "blocks"))
    if lanes.threads > (most := min(2 * bm * bn, MAX_WARPS * target.wave)):
        message = f"a tile of {bm} x {bn} has work for {most // target.wave} warps, not {lanes.threads // target.wave}"
        return Flaw(message, "too big", ("warps_k", "warps_n"))
    shared = 4 * (lanes.partial_sums + len(problem.bs) * (lanes.cluster - 1) * lanes.height * bn)
    return resource_flaw(target, lanes.threads, shared, lanes.registers, register_room(lanes.threads, target))


def _cost(
    problem: Problem, target: Target, atom: Atom, moved: int, resident: bool, plan: MmaTile
) -> tuple[float, float]:
    """The cost as other engines count it, and what is added to tell this engine's own plans apart."""
    lanes, (bm, bn, bk) = Lanes(problem, target, atom, plan, resident), plan.tile
    splits, stages = plan.splits or 1, plan.stages or 1
    blocks = problem.batch * ceil_div(problem.m, bm) * ceil_div(problem.n, bn) * splits
    steps = ceil_div(problem.k, bk * splits * stages) * stages
    threads = lanes.threads // atom.repeats
    a_bytes, b_bytes = (threads * sum(map(lanes.step_bytes, side)) for side in ([problem.a], problem.bs))
    in_flight = min(blocks / target.units, lanes.blocks_per_unit) * stages * max(b_bytes, 1)
    reading = blocks * steps * b_bytes * max(BYTES_IN_FLIGHT / in_flight, 1)

    padded = ceil_div(blocks, target.units) * target.units * steps
    work = sum(instructions(x.exprs) * lanes.slots(x) for x in problem.operands) * lanes.terms * lanes.threads
    computing = padded * (bm * bn * bk * len(problem.bs) / atom.rate + work * BYTES_PER_INSTRUCTION)
    # Warps that differ in their columns find A in the first-level cache.
    traffic = padded * (b_bytes + a_bytes * min(problem.m / bm, 1) * (1 + 3 / lanes.warps[0]) / 4) / UNIT_SPEEDUP
    points = problem.points
    total = LAUNCH_BYTES + max(moved, reading, computing, traffic) * STREAMING_SHARE
    total += points * instructions(problem.epilogue) * BYTES_PER_INSTRUCTION
    if lanes.cluster > 1:
        total += CLUSTER_BYTES * (2 + splits)
    elif splits > 1:
        total += LAUNCH_BYTES + 8 * splits * points * len(problem.bs) / CACHE_SPEEDUP

    # The blocks of the last wave, if they are few, cannot keep memory busy.
    last = blocks % (target.units * lanes.blocks_per_unit) if blocks > target.units * lanes.blocks_per_unit else 0
    tail = steps * max(BYTES_IN_FLIGHT * target.units / stages - last * b_bytes, 0) if last else 0
    line = b_bytes * atom.repeats / (bn if problem.bs[0].along == "cols" else bk)
    shortfall = max(AMPLE_BYTES_IN_FLIGHT / in_flight - 1, 0) / 3
    ramp = stages / (2 * steps)  # a block's first loads overlap nothing of its own
    # LLVM's AMD scheduler computes an operand for all the stages at once, in float32.
    computed = sum(lanes.slots(x) * lanes.terms for x in problem.operands if not x.direct and target.vendor == "amd")
    safe = SAFE_REGISTERS
    if blocks <= target.units and isa.has("wait_for_dependencies", target):  # whose first loads overlap the last kernel
        safe, ramp = LONE_REGISTERS - resident * PROLOGUE_REGISTERS, ramp / 4
    risk = total * max((lanes.registers + stages * computed) / safe - 1, 0) * 4
    pages = PAGE_BYTES / max(line, 1)
    if moved <= SMALL_BYTES:  # each round but the first counts, and what the busiest unit loads
        return total, traffic / 2 + (steps // stages - 1) * LATENCY_BYTES + reading * pages / 8 + tail / 2 + risk
    return total, traffic / 20 + reading * (ramp + pages + shortfall) + tail / 2 + risk


def _offer(problem: Problem, target: Target, pins: Pins, resident: bool = False) -> Offer | None:
    atoms = [atom for atom in _atoms(problem, target) if pins.get("atom", atom.shape) == atom.shape]
    if not atoms or not _applies(problem, pins):
        return None
    atom = atoms[0]
    search = Search(partial(_candidates, problem, target, atom), partial(_flaw, problem, target, atom))
    plans = search.fitting(pins)
    if resident:  # every block computes A, so each needs a unit of its own
        each = (Lanes(problem, target, atom, plan, resident) for plan in plans)
        plans = [x.plan for x in each if x.blocks <= target.units]
        if not plans:
            return None
    enough = [plan for plan in plans if ceil_div(problem.k, plan.tile[2]) >= (plan.splits or 1)]
    cost = partial(_cost, problem, target, atom, bytes_moved(problem.region), resident)
    costs = {plan: cost(plan) for plan in enough or plans[-1:]}
    plan = min(costs, key=lambda plan: sum(costs[plan]))
    bm, bn, bk = plan.tile
    check_splits(problem, pins, plan.splits or 1, bk)
    lanes = Lanes(problem, target, atom, plan)
    warps = min(lanes.threads, lanes.height * bn) // target.wave
    parts = problem.parts(bm, bn, warps)
    return Offer(plan, min(costs.values())[0], "with so few rows, B streams through the registers", parts)


def plan_together(
    regions: Sequence[Region], target: Target, resident: bool = False, threads: int | None = None
) -> list[DotKernel] | None:
    """Kernels for dots that share their A and one launch. Their blocks are alike, and each takes as much of B."""
    problems = [Problem.of(region) for region in regions]
    first = max(problems, key=lambda problem: len(problem.bs))
    if any(_atoms(problem, target)[:1] != _atoms(first, target)[:1] for problem in problems):
        return None
    whole = replace(first, n=sum(problem.n * len(problem.bs) for problem in problems) // len(first.bs))
    is_alone = len(problems) == 1 and not resident and target.max_cluster > 1
    fields = {} if is_alone else {"splits": 1}
    fields |= {"warps_n": 1, "warps_k": threads // target.wave} if threads else {}
    try:
        offer = _offer(whole, target, Pins(values=fields), resident)
        if offer is None or (offer.plan.splits != 1 and not adds_in_cluster(offer.plan)):
            return None
    except ScheduleError:
        return None
    kernels = []
    for problem in problems:
        plan = replace(cast(MmaTile, offer.plan), bn=offer.plan.tile[1] * (len(first.bs) // len(problem.bs)))
        if problem.bs[0].along != first.bs[0].along or _flaw(problem, target, _atoms(first, target)[0], plan):
            return None
        kernels.append(DotKernel(problem.region, plan, offer.reason, engine=ENGINE.name))
    return kernels


ENGINE = Engine("few_rows", MmaTile, _offer)
