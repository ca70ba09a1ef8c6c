"""Plans a chain on MFMA, WMMA and `mma.sync`. A block holds whole rows, since these targets have no clusters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from flydsl.schedule.fusion.cost import BYTES_PER_INSTRUCTION, LAUNCH_BYTES
from flydsl.schedule.ir.chains import Chain
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.chain.geometry import Geometry, Rule, completed, last_width, work_of
from flydsl.schedule.plans.chain.steps import Multiply, product_problems
from flydsl.schedule.plans.dot import mma_tile
from flydsl.schedule.plans.dot.atoms import Atom, atoms_for
from flydsl.schedule.plans.dot.engine import GROUP, LATENCY_BYTES, fetch_cost, prologue_instructions
from flydsl.schedule.plans.dot.fitting import Flaw, Needs, resource_flaw
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.rows.geometry import ceil_div, round_up
from flydsl.targets import Target

FRAGMENT = 16  # the rows and the columns of one warp, before those of the next
WORKING_REGISTERS = 48
VECTOR_REGISTERS = 256  # the most that a pass can work in; AMD's others are for accumulators
# bm, and the warps along m and n
_TEAMS = (
    *((256, 8, 1), (128, 4, 1), (128, 2, 2), (128, 4, 2), (128, 2, 4), (64, 4, 1), (64, 2, 2), (64, 2, 4)),
    *((64, 1, 4), (64, 1, 8), (32, 1, 4), (32, 1, 8), (16, 1, 4)),
)
HOPPER_MARGIN = 4  # on Hopper this engine has not been timed, and a short `mma.sync` dot has taken so many estimates
_TILES = (64, 128, 256)


@functools.lru_cache(maxsize=4)
def _atoms(chain: Chain, target: Target) -> list[Atom]:
    """Those that serve every product, and whose operands have one dtype."""
    first, *others = (atoms_for(problem, target) for problem in product_problems(chain).values())
    fitting = [atom for atom in first if atom.shape[0] == FRAGMENT and all(atom in each for each in others)]
    return [atom for atom in fitting if atom.types[0] == atom.types[1] and atom.types[0].bits < 64]


class MmaGeometry(Geometry):
    def __init__(self, chain: Chain, target: Target, plan: MmaTile, atom: Atom | None = None) -> None:
        super().__init__(chain, target, plan)
        self.atom = atom or next(atom for atom in _atoms(chain, target) if atom.shape == plan.atom)
        self.warps = self.fields["warps_m"], self.fields["warps_n"]
        self.column_step = self.period = FRAGMENT * self.warps[1]
        self.run, self.size = self.atom.width, self.atom.types[0].itemsize

    @staticmethod
    def streams(a: Operand, repeats: bool) -> bool:
        return True

    @classmethod
    def candidates(cls, chain: Chain, target: Target, pins: Pins) -> Iterator[MmaTile]:
        atoms = [atom for atom in _atoms(chain, target) if pins.get("atom", atom.shape) == atom.shape]
        if not atoms or pins.get("producer_warps") or "turns" in pins.values:
            return
        atom = next((atom for atom in atoms if pins.get("bk", 0) % atom.shape[2] == 0), atoms[0])
        size, last = atom.types[0].itemsize, last_width(chain)
        copies = target.vendor == "nvidia" or target.isa == "gfx950"
        steps = [(max(nbytes // size, atom.shape[2]), n) for nbytes in (128, 64) for n in ((2, 1) if copies else (1,))]
        widths = [last, *(n for n in _TILES if n < last)] if cls._may_tile(chain) else [last]
        for (bm, *warps), width in itertools.product(_TEAMS, [last] if pins.get("bn") else widths):
            down, across = (pins.get(f"warps_{side}", count) for side, count in zip("mn", warps, strict=True))
            fields: dict[str, Any] = {"bm": round_up(bm, FRAGMENT * down), "bn": round_up(width, FRAGMENT * across)}
            fields |= {"warps_m": down, "warps_n": across, "splits": 1, "cluster": 1, "producer_warps": 0}
            fields |= {"atom": atom.shape, "group": 1, "sweep": 1}
            plans = (completed(MmaTile(**fields), pins, bk=bk, stages=stages) for bk, stages in steps)
            yield from cls._deepest((cls(chain, target, plan, atom) for plan in plans), pins)

    @classmethod
    def _may_tile(cls, chain: Chain) -> bool:
        program = cls.program_of(chain, tiled=True)
        return bool(program and all(r.length < r.width for s in program.sections for r in s.reductions))

    @classmethod
    def _deepest(cls, options: Iterator[MmaGeometry], pins: Pins) -> Iterator[MmaTile]:
        """With the first of the steps and stages that fits, under each likely order of the tiles."""
        first = next(options)
        if not cls.program_of(first.chain, first.is_tiled) or first.tile_registers > first.tile_room:
            yield first.plan
            return
        plan = next((each for each in itertools.chain([first], options) if not each.resource_flaw()), first).plan
        for sweep in {1, first.tiles if first.program.head else 1}:
            group = min(GROUP, ceil_div(first.m, first.bm)) if first.tiles // sweep > GROUP else 1
            yield completed(plan, pins, sweep=sweep, group=group)

    @property
    def room(self) -> int:
        """A thread's registers."""
        target = self.target
        return min(
            target.max_registers, target.register_file // min(self.threads, target.max_threads), VECTOR_REGISTERS
        )

    @property
    def tile_room(self) -> int:
        return self.room - WORKING_REGISTERS

    def depth(self, step: Multiply) -> int:
        """The terms of one of its steps. A tile gives them in whole periods of its columns."""
        least = math.lcm(self.atom.shape[2], 16 // self.size, 1 if step.streamed else self.period)
        bk = round_up(self.bk, least)
        while bk % (2 * least) == 0 and bk >= 2 * step.product.terms and bk * self.size > 64:
            bk //= 2
        return bk

    def _stages(self, step: Multiply) -> int:
        return self.fields["stages"] if step.streamed else 1

    def own_rules(self) -> Iterator[Rule]:
        rows, least = FRAGMENT * self.warps[0], math.lcm(self.atom.shape[2], 16 // self.size)
        yield not self.spans_rows, f"one block holds a row that is reduced, so bn is {last_width(self.chain)}", ("bn",)
        yield self.cluster == 1 and not self.plan.blocks, "it has a block for each tile", ("cluster", "blocks")
        yield self.bm % rows == 0, f"{self.warps[0]} warps take a multiple of {rows} rows", ("bm", "warps_m")
        yield self.bk % least == 0, f"bk is a multiple of {least}, not {self.bk}", ("bk",)
        yield all(n & (n - 1) == 0 for n in self.warps), "its warps come in powers of two", ("warps_m", "warps_n")
        yield self.runs < 1 << 31, "it has at most 2**31 blocks", ("bm", "bn")
        terms = (self.depth(step) if step.streamed else self.terms(step) for step in self.products)
        calls = sum(self.width(step) * k for step, k in zip(self.products, terms, strict=True)) * self.bm
        calls //= math.prod(self.warps) * math.prod(self.atom.shape)
        yield calls <= mma_tile.MAX_UNROLLED, f"its dots would unroll into {calls:,} instructions", ("bm", "bk")

    @cached_property
    def needs(self) -> Needs:
        def loop_registers(step: Multiply) -> int:
            """For two slices of fragments, and one step on its way from memory."""
            lines = self.bm // self.warps[0] + self.width(step) // self.warps[1]
            fragments = (
                (1 + step.streamed) * lines * min(self.atom.slice_bytes(self.target), self.depth(step) * self.size)
            )
            stages, sides = (
                self._stages(step),
                ((step.problem.a, self.bm * step.streamed), (step.problem.bs[0], self.width(step))),
            )
            held = sum(
                rows * self.depth(step) * sum(load.dtype.itemsize for load in x.loads if len(load.free) > 1)
                for x, rows in sides
                if rows and not mma_tile.is_copied(x, self.atom, self.target, stages)
            )
            return (fragments // self.target.wave + held // self.threads) // 4

        tiles = (self._stages(step) * (self.bm + self.width(step)) * self.depth(step) for step in self.products)
        sizes = sum(
            round_up(e.dtype.itemsize, 4) * ceil_div(self.width(step), step.segment or self.width(step))
            for step in self.passes
            for r in step.reductions
            for e in r.operands
        )
        shared = max(tiles) * self.size + sizes * self.bm * self.warps[1] * (self.warps[1] > 1)
        registers = self.tile_registers + max(map(loop_registers, self.products)) + WORKING_REGISTERS
        return Needs(self.threads, shared, registers)

    def resource_flaw(self) -> Flaw | None:
        return resource_flaw(self.target, *self.needs, self.room)

    def cost(self) -> float:
        """As `dot.engine.estimate` counts it."""
        work = waits = 0.0
        for step, share in self.shares():
            width = self.width(step)
            if not isinstance(step, Multiply):
                work += share * self.bm * width * work_of(step) * BYTES_PER_INSTRUCTION
                waits += share * bool(step.problem.whole_inputs)
                continue
            bk, problem = self.depth(step), step.problem
            steps = ceil_div(self.terms(step), bk)
            rate = mma_tile.useful_rate(self.atom, self.bm // self.warps[0], width // self.warps[1], bk, self.warps)
            sides = [(problem.bs[0], width), *[(problem.a, self.bm)] * step.streamed]
            prologue = sum(prologue_instructions(x) * rows for x, rows in sides) * BYTES_PER_INSTRUCTION
            fetches = sum(fetch_cost(x) * rows for x, rows in sides)
            work += share * (steps + step.streamed) * bk * max(self.bm * width / rate + prologue, fetches)
            waits += share * (steps + step.streamed) / max(self._stages(step) - 1, 1)
        units = self.target.units
        work *= round_up(self.runs, units)
        waits *= ceil_div(self.runs, units * self.needs.resident(self.target)) * LATENCY_BYTES
        moved, scattered = self.traffic()
        time = max(work, waits + work / 8)
        doubt = HOPPER_MARGIN if self.target.matrix == "wgmma" else 1
        return LAUNCH_BYTES + doubt * (max(time, moved) + scattered + min(time, moved) / 64)
