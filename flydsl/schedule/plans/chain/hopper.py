"""Plans a chain on Hopper's TMA and `wgmma`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from flydsl.schedule.fusion.cost import LAUNCH_BYTES
from flydsl.schedule.ir.chains import Chain
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import BATCH, COL, Load
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.chain.geometry import Geometry, Rule, completed, last_width, work_of
from flydsl.schedule.plans.chain.steps import Multiply, Pass, Step, product_problems
from flydsl.schedule.plans.dot import wgmma
from flydsl.schedule.plans.dot.fitting import Flaw, resource_flaw
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.tma import TmaView, folded_view, input_views, operand_view, shifted_start, store_view
from flydsl.schedule.plans.dot.wgmma_shape import (
    BUFFER_BYTES,
    GROUP_WARPS,
    MAX_COLUMNS,
    REGISTERS,
    ROWS,
    SHIFTING_BYTES,
    WARPGROUP,
)
from flydsl.schedule.plans.rows.geometry import ceil_div, round_up
from flydsl.targets import Target

DEPTH, LINE = 16, 64  # terms of one instruction, and of a step unless it is pinned
BAND = ROWS // GROUP_WARPS
ALIGNMENT = 1024  # of tiles in shared memory
MAX_STAGES, MAX_STAGED = 8, 2  # the second: inputs of a pass that come through the ring
LEAST_RING_BYTES = 64 << 10  # what weights that stay in shared memory leave for the loads in flight
WORKING_REGISTERS, MAX_ROOM = 40, 32
_GPCS = {132: (8, 16, 16, 16, 16, 16, 18, 18)}  # sizes that account for the clusters seen to fit on an H200
_TEAMS = ((128, 2, 1), (192, 3, 1), (256, 2, 1), (64, 1, 1), (128, 1, 2), (64, 1, 2))  # bm, warpgroups on it, turns
_TILES = (128, 192, 256)

# Cycles for which a warpgroup waits.
PRODUCT_LATENCY, PASS_LATENCY, STORE_LATENCY, REDUCTION_LATENCY, EXCHANGE_LATENCY = 150, 50, 200, 100, 500
LOOP_MARGIN = 1.3  # loops have not been timed, and other chains take up to 1.25 times their estimates
THREE_WARPS = 1.2  # how much faster passes run if each scheduler has three warps, at different steps, and not two
CONTENTION = 0.8
LARGE_CLUSTERS = 1.02  # beside the units that they leave idle
HIDDEN_SHARE = 0.2  # of the passes that run beside another warpgroup's products, which still take power


def resident_clusters(units: int, cluster: int) -> int:
    """How many run at once. One of more than two blocks has to lie within a GPC, and some units belong to none."""
    if cluster <= 2:
        return max(units // cluster, 1)
    if units in _GPCS:
        return max(sum(size // cluster for size in _GPCS[units]), 1)  # a plan with too large a one is refused later
    return max((units - 8 - 8 * (cluster - 1)) // cluster, 1)  # at the worst, since one too many doubles the time


def _widths(columns: int) -> list[int]:
    """The likely values of `bn`: for each of a few limits, the narrowest that needs no more tiles than the limit."""
    evened = {round_up(ceil_div(columns, ceil_div(columns, limit)), 2 * DEPTH) for limit in _TILES}
    return sorted({min(width, round_up(columns, DEPTH)) for width in evened})


_operand_view = functools.lru_cache(maxsize=64)(operand_view)


class HopperGeometry(Geometry):
    column_step, period, run = DEPTH, 8, 2

    @staticmethod
    def streams(a: Operand, repeats: bool) -> bool:
        return operand_view(a) is not None and not (repeats and a.cols <= MAX_COLUMNS)

    @classmethod
    def candidates(cls, chain: Chain, target: Target, pins: Pins) -> Iterator[MmaTile]:
        types = {x.dtype.name for problem in product_problems(chain).values() for x in problem.operands}
        if target.matrix != "wgmma" or types not in ({"float16"}, {"bfloat16"}) or pins.get("producer_warps") == 0:
            return
        if pins.get("warps_n", 1) != 1 or pins.get("warps_m", 0) % GROUP_WARPS or pins.get("atom", (ROWS,))[0] != ROWS:
            return
        widths = _widths(last_width(chain))
        for (bm, groups, turns), bn in itertools.product(_TEAMS, [pins.get("bn")] if pins.get("bn") else widths):
            warps = pins.get("warps_m", groups * GROUP_WARPS)
            fields: dict[str, Any] = {"bm": bm // groups * warps // GROUP_WARPS, "bn": bn, "bk": LINE, "stages": 2}
            fields |= {"warps_m": warps, "warps_n": 1, "producer_warps": GROUP_WARPS, "atom": (ROWS, bn, DEPTH)}
            fields["turns"] = turns
            plan = completed(MmaTile(**fields), pins, splits=1, group=1, blocks=1, cluster=1, sweep=1)
            first = cls(chain, target, plan)
            yield from first._completions(pins) if first._may_fit() else [plan]

    def _may_fit(self) -> bool:
        """By its tile alone."""
        if self.consumers not in REGISTERS or not self.program_of(self.chain, self.is_tiled):
            return False
        is_narrow = all(self.width(step) <= MAX_COLUMNS for step in self.products)
        return is_narrow and self.tile_registers <= self.tile_room

    def _completions(self, pins: Pins) -> Iterator[MmaTile]:
        streams_weights = any(step not in self.resident for step in self.products) and self.m > self.bm
        clusters = [self.tiles] if self.spans_rows else [1, 2][: 1 + streams_weights]
        sweeps = [n for n in range(1, self.tiles + 1) if self.tiles % n == 0 and (n == 1 or self.program.head)]
        for cluster, sweep in itertools.product(clusters, {1, sweeps[len(sweeps) // 2], sweeps[-1]}):
            each = type(self)(self.chain, self.target, completed(self.plan, pins, cluster=cluster, sweep=sweep))
            waves = ceil_div(each.team_runs, resident_clusters(self.target.units, each.cluster))
            teams = max(ceil_div(each.team_runs, max(waves, 1)), 1)
            # Passes that take turns can afford to wait for their one buffer.
            fit = (self.target.shared_bytes - each.fixed_bytes(buffers=1 if each.turns > 1 else 2)) // each.stage_bytes
            band = max(min(wgmma.BAND_ROWS // self.bm, ceil_div(self.m, self.bm)), 1) if each.tiles > each.sweep else 1
            stages = min(max(fit, 2), MAX_STAGES)
            yield completed(each.plan, pins, stages=stages, blocks=teams * each.cluster, group=band)

    @property
    def groups(self) -> int:
        return self.fields["warps_m"] // GROUP_WARPS

    @property
    def turns(self) -> int:
        return self.fields.get("turns", 1)

    @property
    def consumers(self) -> int:
        return self.groups * self.turns

    @property
    def all_threads(self) -> int:
        return WARPGROUP * (1 + self.consumers)

    @property
    def tile_room(self) -> int:
        return REGISTERS.get(self.consumers, 0) - WORKING_REGISTERS

    @property
    def stacked(self) -> int:
        """The blocks that share the loads of weights."""
        return 1 if self.spans_rows else self.cluster

    @property
    def team_runs(self) -> int:
        """The runs of whole clusters."""
        across = 1 if self.spans_rows else self.tiles // self.sweep
        return self.batches * ceil_div(self.m, self.bm * self.stacked) * across

    def depth(self, step: Multiply) -> int:
        """The terms of one of its steps."""
        return min([self.bk, *(n for n in (DEPTH, 2 * DEPTH) if n >= step.product.terms)])

    def _tile_bytes(self, rows: int, step: Multiply) -> int:
        return round_up(2 * rows * self.depth(step), ALIGNMENT)

    def _weight_bytes(self, step: Multiply) -> int:
        return round_up(2 * self.width(step) * round_up(step.product.terms, self.depth(step)), ALIGNMENT)

    @cached_property
    def resident(self) -> list[Multiply]:
        """The products whose B stays in shared memory. Those that TMA cannot read come first."""
        same = [step for step in self.products if step not in self.tiled_steps | self.looped_steps | self.totals]
        same = [step for step in same if BATCH not in step.problem.bs[0].expr.free]
        found = [step for step in same if not _operand_view(step.problem.bs[0])]
        room = self.target.shared_bytes - LEAST_RING_BYTES - self._store_bytes(buffers=1)
        wanted = [*found, *(step for step in same if step not in found)]
        return wanted if sum(map(self._weight_bytes, wanted)) <= room else found

    @cached_property
    def _operand_bytes(self) -> dict[Multiply, int]:
        """Of one fill of the ring, for each product that has fills."""
        sizes = {
            step: self._tile_bytes(self.bm, step) * step.streamed
            + self._tile_bytes(self.width(step), step) * (step not in self.resident)
            for step in self.products
        }
        return {step: size for step, size in sizes.items() if size}

    def staged(self, step: Pass) -> dict[Load, TmaView]:
        """The inputs that come through the ring."""
        return _input_views(step, (self.bm, self.piece(step)))

    def outlet(self, step: Pass, store: Store) -> TmaView | None:
        return _store_view(step, store, (BAND, self.piece(step)))

    def outlasts_a_product(self, step: Pass) -> bool:
        """Whether a later pass needs its kept values after a product has started."""
        steps = self.program.steps
        later = itertools.dropwhile(lambda each: isinstance(each, Pass), steps[steps.index(step) :])
        return any(isinstance(each, Pass) and set(each.takes).intersection(step.kept) for each in later)

    def piece(self, step: Pass) -> int:
        """The columns that TMA moves at once."""
        return math.gcd(self.width(step), LINE)

    def _piece_bytes(self, step: Pass) -> int:
        return self.bm * self.piece(step) * max((load.dtype.itemsize for load in self.staged(step)), default=0)

    def span(self, step: Pass) -> int:
        """The pieces of an input in one fill."""
        return min(self.stage_bytes // self._piece_bytes(step), self.width(step) // self.piece(step))

    @cached_property
    def stage_bytes(self) -> int:
        return round_up(max([1, *self._operand_bytes.values(), *map(self._piece_bytes, self.passes)]), ALIGNMENT)

    @cached_property
    def _store_kinds(self) -> tuple[bool, bool]:
        """Whether it has stores by TMA, and stores of rows that are not aligned."""
        stores = [(step, store) for step in self.passes for store in step.stores]
        others = [(step.problem, store) for step, store in stores if not self.outlet(step, store)]
        return len(others) < len(stores), any(shifted_start(*pair) is not None for pair in others)

    def _store_bytes(self, buffers: int) -> int:
        by_tma, shifted = self._store_kinds
        return GROUP_WARPS * self.consumers * (buffers * BUFFER_BYTES * by_tma + SHIFTING_BYTES * shifted)

    def fixed_bytes(self, buffers: int) -> int:
        """Of shared memory, beside the ring."""
        words = max(sum(len(r.operands) for r in step.reductions) for step in self.passes)
        exchanges = 2 * 4 * words * (self.cluster - 1) * self.bm * self.turns * self.spans_rows
        barriers = 16 * (max(self.fields["stages"], MAX_STAGES) + GROUP_WARPS * self.consumers + 5)
        is_mixed = all(self._store_kinds)  # the buffers for TMA may then follow the others, aligned again
        weights = sum(map(self._weight_bytes, self.resident))
        return weights + self._store_bytes(buffers) + ALIGNMENT * is_mixed + exchanges + barriers

    @property
    def buffers(self) -> int:
        return 2 if self.fixed_bytes(2) + self.fields["stages"] * self.stage_bytes <= self.target.shared_bytes else 1

    @property
    def room(self) -> int:
        """The registers that hold a pass's inputs ahead of their use."""
        return max(min(REGISTERS[self.consumers] - 2 * WORKING_REGISTERS - self.tile_registers, MAX_ROOM), 8)

    def own_rules(self) -> Iterator[Rule]:
        plan, rows = self.plan, ROWS * max(self.groups, 1)
        yield plan.producer_warps == GROUP_WARPS, "its producer is one warpgroup: producer_warps=4", ("producer_warps",)
        yield self.consumers in REGISTERS, "it has at most 12 warps that multiply, in all turns", ("warps_m", "turns")
        is_alike = self.groups == self.sweep == 1 and len(self.counts) <= 1 and not self.program.loops
        yield (
            self.turns == 1 or is_alike,
            "turns need warps_m=4, sweep=1, tiles that are all alike, and no loop over long rows",
            ("turns",),
        )
        yield self.bm % rows == 0 and self.bm <= 256, f"bm is a multiple of {rows}, up to 256", ("bm", "warps_m")
        yield self.bk in (16, 32, 64, 128), f"bk is 16, 32, 64 or 128, not {self.bk}", ("bk",)
        yield plan.atom == (ROWS, self.bn, DEPTH), f"atom is {(ROWS, self.bn, DEPTH)}", ("atom",)
        for step in self.products:
            yield self.width(step) <= MAX_COLUMNS, f"a dot's tile has at most {MAX_COLUMNS} columns", ("bn",)
            is_read = step in self.resident or _operand_view(step.problem.bs[0]) is not None
            yield is_read, "TMA cannot read an operand that changes from tile to tile", ("producer_warps", "bn")
        if self.spans_rows:
            is_cluster = self.cluster == self.tiles <= self.target.max_cluster and self.sweep == len(self.counts) == 1
            yield is_cluster, f"a row's tiles are one cluster, of up to {self.target.max_cluster}", ("cluster", "bn")
            yield not self.program.loops, "a cluster that reduces rows has no loop over longer ones", ("bn",)
            sizes = {e.dtype.bits for r in self.program.sections[0].reductions for e in r.operands}
            yield sizes == {32}, "a cluster reduces 32-bit values", ("bn",)
        else:
            yield self.cluster in (1, 2), f"a cluster has 1 or 2 blocks, not {self.cluster}", ("cluster",)
        yield self.fields["blocks"] % self.cluster == 0, f"{plan.blocks} blocks are not whole clusters", ("blocks",)
        needed = max(len(self.staged(step)) for step in self.passes)
        needed = max(needed, sum(map(self._step_fills, self._last_passes)) + 1) if self.turns > 1 else needed
        yield self.fields["stages"] >= needed, f"its passes' inputs need {needed} stages", ("stages",)
        yield self.runs * self._fills() < 1 << 31, "it counts up to 2**31 steps", ("bm", "bn")

    def resource_flaw(self) -> Flaw | None:
        shared = self.fixed_bytes(1) + self.fields["stages"] * self.stage_bytes
        return resource_flaw(self.target, self.all_threads, shared, self.tile_registers, self.tile_room)

    def _step_fills(self, step: Step) -> int:
        if isinstance(step, Multiply):
            return ceil_div(self.terms(step), self.depth(step)) * (step in self._operand_bytes)
        count = len(self.staged(step))
        return count and count * ceil_div(self.width(step) // self.piece(step), self.span(step))

    def _fills(self) -> float:
        """Of the ring, in one run."""
        return sum(self._step_fills(step) * share for step, share in self.shares())

    def _longest_stretch(self) -> int:
        """The most fills by which one warpgroup has to be ahead of another, to multiply while that computes."""
        runs = itertools.groupby(self.program.steps, lambda step: isinstance(step, Multiply))
        return max(sum(map(self._step_fills, steps)) for _, steps in runs)

    @cached_property
    def _last_passes(self) -> list[Step]:
        steps = self.program.steps
        return steps[steps.index(self.products[-1]) + 1 :]

    def _product_cycles(self, step: Multiply) -> float:
        width, line = self.width(step), 2 * round_up(self.terms(step), DEPTH)
        rows, weights = self.bm * step.streamed, width * (step not in self.resident)
        multiplying = self.bm * width * line / wgmma.OPERAND_BYTES_PER_CYCLE
        arriving = (rows + weights / self.stacked) * line / wgmma.CACHE_BYTES_PER_CYCLE
        reading = (2 * rows + weights + self.bm / ROWS * width) * line / wgmma.SHARED_BYTES_PER_CYCLE
        waiting = ceil_div(self.terms(step), self.depth(step)) * wgmma.LOAD_LATENCY / max(self.fields["stages"] - 1, 1)
        return max(multiplying, arriving, reading, waiting * (step in self._operand_bytes)) + arriving / 32

    def _pass_cycles(self, step: Pass) -> tuple[float, float]:
        """Those in which it keeps the unit busy, and those in which a warpgroup waits."""
        elements = self.bm * self.width(step)
        by_threads = sum(load.dtype.itemsize for load in step.problem.whole_inputs if load not in self.staged(step))
        direct = [store for store in step.stores if not self.outlet(step, store) and COL in store.value.free]
        narrow = by_threads + sum(store.buffer.dtype.itemsize for store in direct)
        busy = elements * (work_of(step) / wgmma.INSTRUCTIONS_PER_CYCLE + narrow / wgmma.NARROW_BYTES_PER_CYCLE)
        waits = PASS_LATENCY + STORE_LATENCY * bool(step.stores) + REDUCTION_LATENCY * bool(step.reductions)
        waits += EXCHANGE_LATENCY * bool(self.spans_rows and step.reductions)
        return busy, waits + wgmma.INPUT_LATENCY * elements * by_threads / (4 * self.threads * self.room)

    def _run_cycles(self) -> tuple[float, float]:
        """Of a run by itself, and of each further one."""
        multiplying = computing = waiting = after = 0.0
        for step, share in self.shares():
            if isinstance(step, Multiply):
                multiplying += share * self._product_cycles(step)
                waiting += share * PRODUCT_LATENCY
                continue
            busy, waits = self._pass_cycles(step)
            busy /= wgmma.ONE_WARP_SHARE if self.groups == 1 else 1
            computing, waiting = computing + share * busy, waiting + share * waits
            after += (busy + waits) * (step in self._last_passes)
        alone = multiplying + computing + waiting
        if self.turns > 1:
            return alone, max(alone - after, alone / self.turns) + HIDDEN_SHARE * computing
        if self._longest_stretch() >= self.fields["stages"] or self.groups == 1:
            return alone, alone
        # The ring lets the warpgroups drift apart. The more there are, the less often all want the same units.
        computing /= THREE_WARPS if self.groups == 3 else 1
        return alone, max(multiplying, computing) + (CONTENTION * min(multiplying, computing) + waiting) / self.groups

    def cost(self) -> float:
        alone, each = self._run_cycles()
        teams = min(self.fields["blocks"] // self.cluster, resident_clusters(self.target.units, self.cluster))
        longest, average = ceil_div(self.team_runs, teams), self.team_runs * self.cluster / self.target.units
        runs = longest - wgmma.IDLE_SHARE * (longest - average) if longest > 1 else 1
        cycles = alone + (runs - 1) * each + wgmma.LOAD_LATENCY * bool(self.resident)
        moved, scattered = self.traffic()
        time = cycles * wgmma.BYTES_PER_CYCLE * (LARGE_CLUSTERS if self.cluster > 2 else 1)
        doubt = LOOP_MARGIN if self.program.loops else 1
        return LAUNCH_BYTES + doubt * (max(time, moved) + scattered + min(time, moved) / 64)


@functools.lru_cache(maxsize=256)
def _input_views(step: Pass, box: tuple[int, int]) -> dict[Load, TmaView]:
    problem, plain = step.problem, input_views(step.problem)
    loads = (load for load in problem.plain_inputs if load.dtype.itemsize in (2, 4))
    views = ((load, plain.get(load) or folded_view(problem, load.buffer, load.offset, box)) for load in loads)
    return dict(itertools.islice(((load, view) for load, view in views if view), MAX_STAGED))


@functools.lru_cache(maxsize=256)
def _store_view(step: Pass, store: Store, box: tuple[int, int]) -> TmaView | None:
    if store.valid:
        return None
    return store_view(step.problem, store) or folded_view(step.problem, store.buffer, store.offset, box)
