"""A chain under one plan: the width of each step's tile, and the rules and estimates that all engines share."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from flydsl.schedule.fusion.cost import Access, bytes_moved
from flydsl.schedule.ir.chains import Chain, Moved
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Expr, Load
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.chain.steps import (
    Loop,
    Multiply,
    NoOrder,
    Pass,
    Program,
    Step,
    Streams,
    last_products,
    order_steps,
)
from flydsl.schedule.plans.dot.engine import CACHE_BYTES, instructions
from flydsl.schedule.plans.dot.fitting import Flaw
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.rows.geometry import ceil_div, round_up
from flydsl.sizes import Extent, upper_bound
from flydsl.targets import Target

MAX_UNROLLED = 6000  # instructions of a thread's passes; the instruction cache holds no more
PART, SPARE_REGISTERS = 64, 32
_PACKED = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "cast")
Rule = tuple[bool, str, tuple[str, ...]]  # whether it holds, how to say it, and the fields that decide it


def completed(plan: MmaTile, pins: Pins, **chosen: Any) -> MmaTile:
    """With the chosen fields, where they are not pinned."""
    return replace(plan, **chosen | pins.values)


@functools.lru_cache(maxsize=8)
def last_width(chain: Chain) -> int:
    """The columns that `bn` tiles."""
    return max(product.width for product in last_products(chain))


@functools.lru_cache(maxsize=16)
def _program(chain: Chain, tiled: bool, streams: Streams) -> Program | str:
    try:
        return order_steps(chain, tiled, streams)
    except NoOrder as error:
        return str(error)


@functools.lru_cache(maxsize=64)
def shifts_of(moved: Moved, width: int, source: int, period: int, run: int) -> tuple[tuple[int, ...], ...] | None:
    """The argument of `Block.moved`, for tiles of `width` and `source` columns. None if threads would have to trade."""
    col = np.arange(moved.width)
    used = np.logical_and.reduce([col >= 0, *(np.asarray(g.evaluate({COL: col})) + 0 * col >= 0 for g in moved.guards)])  # type: ignore[dict-item]
    col = col[used]
    taken = moved.column.evaluate({COL: col}) + 0 * col  # type: ignore[dict-item]
    shifts, places = taken - col, (col % width // period, col % run)
    if (taken // source != col // width).any() or ((taken - taken % run - col + col % run) % period).any():
        return None
    table = np.zeros((width // period, run), int) - np.arange(0, width, period)[:, None]  # unused ones take the first
    table[places] = shifts
    return tuple(map(tuple, table.tolist())) if (table[places] == shifts).all() else None


class Geometry:
    """A subclass for each engine. `bn` is the tile of the last products, and other steps have whole rows."""

    PRINTER: ClassVar[str] = "dot.chain.expand"
    column_step: int  # tiles are a multiple of this wide
    period: int  # a thread's columns repeat after so many
    run: int  # and come so many side by side

    def __init__(self, chain: Chain, target: Target, plan: MmaTile) -> None:
        self.chain, self.target, self.plan, self.fields = chain, target, plan, plan.pinned()
        self.bm, self.bn, self.bk = plan.tile
        self.batches, self.m = map(upper_bound, chain.space.shape[:2])
        self.cluster, self.sweep = self.fields.get("cluster", 1), self.fields.get("sweep", 1)
        self.is_tiled = self.bn < last_width(chain)

    @staticmethod
    def streams(a: Operand, repeats: bool) -> bool:
        """Whether it reads this A from memory, or else from a tile that a pass loads. A loop `repeats` it."""
        raise NotImplementedError

    @classmethod
    def candidates(cls, chain: Chain, target: Target, pins: Pins) -> Iterator[MmaTile]:
        """Complete plans that honour the pins. None, if the engine is not for this chain or these pins."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        """Those that hold a tile."""
        return self.fields["warps_m"] * self.fields["warps_n"] * self.target.wave

    @property
    def all_threads(self) -> int:
        return self.threads

    def describe(self) -> str:
        return f"{self.bm} rows" + f" x {self.bn * self.sweep} columns" * (self.tiles > self.sweep)

    def depth(self, step: Multiply) -> int:
        """The terms that it multiplies at a time."""
        raise NotImplementedError

    @property
    def tile_room(self) -> int:
        """The registers that a thread's tiles may take."""
        raise NotImplementedError

    def own_rules(self) -> Iterator[Rule]:
        raise NotImplementedError

    def resource_flaw(self) -> Flaw | None:
        raise NotImplementedError

    def cost(self) -> float:
        raise NotImplementedError

    @classmethod
    def program_of(cls, chain: Chain, tiled: bool) -> Program | None:
        return None if isinstance(found := _program(chain, tiled, cls.streams), str) else found

    @cached_property
    def program(self) -> Program:
        if isinstance(found := _program(self.chain, self.is_tiled, self.streams), str):
            raise NoOrder(found)
        return found

    @cached_property
    def products(self) -> list[Multiply]:
        return [step for step in self.program.steps if isinstance(step, Multiply)]

    @cached_property
    def passes(self) -> list[Pass]:
        return [step for step in self.program.steps if isinstance(step, Pass)]

    @cached_property
    def tiled_steps(self) -> set[Step]:
        return {step for section in self.program.sections for step in section.steps if step.width == section.width}

    @cached_property
    def counts(self) -> list[int]:
        """The tiles of each section."""
        return [ceil_div(section.width, self.bn) for section in self.program.sections]

    @property
    def tiles(self) -> int:
        return sum(self.counts) or 1

    @cached_property
    def spans_rows(self) -> bool:
        """Whether a reduction needs the tiles of several blocks."""
        return any(r.length == r.width > self.bn for section in self.program.sections for r in section.reductions)

    def padded(self, width: int, tiled: bool = False) -> int:
        is_last = tiled or (not self.is_tiled and width == last_width(self.chain))
        return self.bn if is_last else round_up(width, self.column_step)

    @cached_property
    def looped_steps(self) -> set[Step]:
        """Those that have one part of a loop's columns."""
        return {step for loop in self.program.loops for step in loop.steps}

    @cached_property
    def totals(self) -> set[Step]:
        return {step for loop in self.program.loops for step in loop.totals}

    @cached_property
    def part(self) -> int:
        """The columns that a loop takes at a time: the larger size, if it wastes little and leaves registers free."""
        small = math.lcm(PART, self.column_step, self.bk)
        fits = all(round_up(loop.width, 2 * small) <= 1.1 * round_up(loop.width, small) for loop in self.program.loops)
        return (
            2 * small if fits and small == PART and self._peak(2 * small) <= self.tile_room - SPARE_REGISTERS else small
        )

    def width(self, step: Step, part: int | None = None) -> int:
        """Of its tile."""
        return (part or self.part) if step in self.looped_steps else self.padded(step.width, step in self.tiled_steps)

    def terms(self, step: Multiply) -> int:
        """Those that it takes each time that it runs."""
        return self.part if step in self.totals else step.product.terms

    def shifts(self, step: Pass, moved: Moved) -> tuple[tuple[int, ...], ...] | None:
        source = next(self.width(each) for each in self.program.steps if moved.operands[0] in each.gives)
        return shifts_of(moved, self.width(step), source, self.period, self.run)

    def flaw(self) -> Flaw | None:
        if isinstance(found := _program(self.chain, self.is_tiled, self.streams), str):
            return Flaw(f"no chain with bn={self.bn} runs this: {found}", "no plan", ("bn",))
        for holds, rule, names in self._rules():
            if not holds:
                return Flaw(f"no chain runs this: {rule}", "no plan", names)
        return self.resource_flaw()

    def _rules(self) -> Iterator[Rule]:
        bn, program = self.bn, self.program
        yield self.fields["splits"] == 1, "its dots cannot be split over blocks", ("splits",)
        yield bn % self.column_step == 0, f"bn is a multiple of {self.column_step}, not {bn}", ("bn", "warps_n")
        yield self.tiles % self.sweep == 0, f"sweep={self.sweep} does not divide {self.tiles} tiles", ("sweep",)
        for step in (step for step in self.passes if step.segment):
            fits = step.segment % self.period == 0 and (step not in self.tiled_steps or bn % step.segment == 0)
            rule = f"a reduction of {step.segment} columns has to divide bn, and be a multiple of {self.period}"
            yield fits, rule, ("bn", "warps_n")
        if any(step.stores for step in self.passes if all(step not in each.steps for each in program.sections)):
            yield self.sweep == self.tiles, "a block that stores whole rows takes all their tiles", ("sweep", "bn")
        yield from self.own_rules()
        for step in self.passes:
            for moved in (e for e in step.takes if isinstance(e, Moved)):
                is_local = self.shifts(step, moved) is not None
                yield is_local, "a result needs columns that another thread has", ("bn", "warps_n")
        unrolled = sum(self.bm * self.width(step) * work_of(step) for step in self.passes) // self.threads
        yield unrolled <= MAX_UNROLLED, f"its passes would take {unrolled:,.0f} instructions", ("bm", "bn")

    @cached_property
    def tile_registers(self) -> int:
        return self._peak(None)

    def _peak(self, part: int | None) -> int:
        """The most registers that a thread's tiles take at one time. A pass works in place."""

        def registers(e: Expr, step: Step) -> float:
            size = 4 if isinstance(step, Multiply) else max(e.dtype.itemsize, 2)
            return self.bm * self.width(step, part) * size / (4 * self.threads) * (COL in e.free)

        def peak(steps: Sequence[Step], live: dict[Expr, float], later: Sequence[Step]) -> float:
            """`live` ends as what the `later` steps need."""
            needs = [_sources(later)]
            for step in reversed(steps[1:]):
                needs.append(needs[-1].difference(() if step in self.totals else step.gives) | _sources([step]))
            largest = 0.0
            for step, needed in zip(steps, reversed(needs), strict=False):
                new, before = {e: registers(e, step) for e in step.gives if e not in live}, sum(live.values())
                for e in live.keys() - needed:
                    del live[e]
                live |= new
                largest = max(largest, sum(live.values()), before + sum(new.values()) * isinstance(step, Multiply))
            return largest

        live: dict[Expr, float] = {}
        sections = self.program.sections
        head = [step for each in self.program.head for step in (2 * each.body if isinstance(each, Loop) else [each])]
        tiled = [step for section in sections for step in section.steps]
        most = peak(head, live, tiled)
        return int(max([most, *(peak(s.steps, dict(live), tiled if self.sweep > 1 else ()) for s in sections)]))

    def shares(self) -> Iterator[tuple[Step, float]]:
        """Each step, and how often a block runs it in an average run."""
        for each in self.program.head:
            count = ceil_div(each.width, self.part) if isinstance(each, Loop) else 1
            yield from ((step, count) for step in (each.body if isinstance(each, Loop) else [each]))
        for section, count in zip(self.program.sections, self.counts, strict=True):
            yield from ((step, self.sweep * count / self.tiles) for step in section.steps)

    @property
    def grid(self) -> Extent:
        """The runs of tiles, each for one block."""
        batch, m, _ = self.chain.space.shape
        return batch * ceil_div(m, self.bm) * (self.tiles // self.sweep)

    @property
    def runs(self) -> int:
        return upper_bound(self.grid)

    def traffic(self) -> tuple[float, float]:
        """The bytes that memory moves, and those of them that lie between the wanted ones."""
        rows, accesses = self.chain.rows, []
        for step in self.passes:
            whole = [(e.buffer, e.offset) for e in step.exprs if isinstance(e, Load) and {ROW, COL} <= e.free]
            whole += [(store.buffer, store.offset) for store in step.stores]
            accesses += [Access(buffer, offset, rows * step.width) for buffer, offset in whole]
        scattered = sum(access.waste(COL) for access in accesses)
        loads = Counter(load for step in self.passes if step in self.looped_steps for load in step.problem.whole_inputs)
        again = sum((count - 1) * load.buffer.nbytes for load, count in loads.items())
        in_flight = sum(load.buffer.nbytes for load in loads) * min(self.target.units / self.runs, 1)
        return bytes_moved(self.chain) + scattered + again * min(in_flight / (3 * CACHE_BYTES), 1), scattered


def _sources(steps: Sequence[Step]) -> set[Expr]:
    return {e.operands[0] if isinstance(e, Moved) else e for step in steps for e in step.takes}


@functools.lru_cache(maxsize=64)
def work_of(step: Pass) -> float:
    """The instructions for each element."""

    def share(e: Expr) -> float:
        """Two rows share what depends on the column alone. Some instructions take a pair of 16-bit elements."""
        if isinstance(e, Apply) and e.function == "where" and ROW not in e.operands[0].free:
            return 0  # a thread's columns are known, so the compiler chooses
        is_packed = isinstance(e, Apply) and e.dtype.bits == 16 and e.function in _PACKED
        return 0.5 if is_packed or ROW not in e.free else 1

    each = sum(instructions([e]) * share(e) for e in step.exprs if COL in e.free)
    return each + sum(len(r.operands) for r in step.reductions) + len(step.stores) / 2
