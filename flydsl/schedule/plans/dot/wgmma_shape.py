"""The geometry of a `wgmma` kernel, and the registers and shared memory that follow from it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.schedule.plans.dot.engine import instructions
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.tma import ALIGNMENT, input_views, shifted_start, store_view, stored_vectors
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import gcd, is_dynamic
from flydsl.targets import Target

WARPGROUP, GROUP_WARPS = 128, 4
ROWS, MAX_COLUMNS, COLUMN_STEP = 64, 256, 32  # of one instruction
BUFFER_BYTES = 2048  # a warp that stores by TMA has one or two such buffers
SHIFTING_BYTES = 2560  # for each warp that stores rows which are not aligned
BARRIER_BYTES = 1024
REGISTERS = {1: 248, 2: 232, 3: 160}  # of each thread that multiplies, by the number of its warpgroups
WORKING_REGISTERS, LOOP_REGISTERS = 64, 32  # beside the sums: in the epilogue, and in the main loop
TRADED_REGISTERS = 4  # for each term of a column reduction, beside its totals
MAX_PREFETCHED = 48
MAX_UNROLLED = 2000  # instructions of a thread's epilogue; a longer one is a loop
LOOPED_COLUMNS = 64  # the most that a turn of that loop finishes
LOOPED_ROOM = 16  # registers for the inputs of its next turn
SHORT_STEPS = 4  # a main loop of so few takes less time than a load from memory


def adds_steps(problem: Problem) -> bool:
    """Whether each step's sums are added to the totals separately, as FP8 needs."""
    return problem.a.dtype.is_float and problem.a.dtype.bits == 8


@functools.lru_cache(maxsize=4)
def _stores_by_tma(problem: Problem) -> bool:
    return any(store_view(problem, store) for store in problem.region.stores)


@functools.lru_cache(maxsize=4)
def _shifts_rows(problem: Problem) -> bool:
    return any(shifted_start(problem, store) is not None for store in problem.region.stores)


@functools.lru_cache(maxsize=4)
def _stores_vectors(problem: Problem) -> bool:
    return any(stored_vectors(problem, store) for store in problem.region.stores)


@functools.lru_cache(maxsize=4)
def stageable_bytes(problem: Problem) -> int:
    """For each element of the result: of the epilogue's inputs that can wait in shared memory."""
    return sum(load.dtype.itemsize for load in input_views(problem))


@functools.lru_cache(maxsize=16)
def element_instructions(problem: Problem) -> float:
    """Of the epilogue, for each element of the result."""
    return instructions(e for e in problem.epilogue if {ROW, COL} <= e.free)


def wants_totals(problem: Problem) -> bool:
    """Whether a reduction down the columns is better kept in registers, as one over a convolution's many rows is."""
    is_one_matrix = problem.batch == 1 and not is_dynamic(problem.extents.n)
    return bool(problem.region.column_reductions) and problem.is_convolution and is_one_matrix


def keeps_totals(problem: Problem, plan: MmaTile) -> bool:
    """Whether it wants to, and all the tiles of each block have the same columns."""
    s = Shape.of(plan)
    across = ceil_div(problem.n, s.bn)
    in_turn = (plan.group == 1 or across == 1) and (plan.blocks or 1) // s.cluster % across == 0
    return wants_totals(problem) and s.splits == s.sweep == 1 and in_turn and not problem.region.run


@dataclass(frozen=True)
class Shape:
    """The fields are those of `MmaTile`."""

    bm: int
    bn: int
    bk: int
    warps_m: int
    turns: int = 1
    cluster: int = 1
    splits: int = 1
    sweep: int = 1
    resident: int = 0
    input_stages: int = 0

    @staticmethod
    def of(plan: MmaTile) -> Shape:
        return Shape(**{name: value for name in Shape.__match_args__ if (value := getattr(plan, name))})

    @property
    def groups(self) -> int:
        """The warpgroups that share a tile."""
        return self.warps_m // GROUP_WARPS

    @property
    def consumers(self) -> int:
        return self.groups * self.turns

    @property
    def warps(self) -> int:
        return self.warps_m * self.turns

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.k, self.bk * self.splits)

    def spans(self, problem: Problem) -> tuple[tuple[int, int], ...]:
        return problem.spans(self.bn, self.bk) if (self.splits, self.sweep, self.resident) == (1, 1, 0) else ()

    def runs(self, problem: Problem) -> int:
        """How many runs of tiles there are, each for one cluster."""
        stacks, across = ceil_div(problem.m, self.bm * self.cluster), ceil_div(problem.n, self.bn * self.sweep)
        return problem.batch * self.splits * stacks * across

    def sum_registers(self, problem: Problem) -> int:
        return self.bm * self.bn * len(problem.bs) // (WARPGROUP * self.groups) + self._step_registers(problem)

    def _step_registers(self, problem: Problem) -> int:
        """For one instruction's sums, where they are added separately. The epilogue has them back."""
        return ROWS * self.bn * len(problem.bs) // WARPGROUP if adds_steps(problem) else 0

    def piece(self, problem: Problem) -> int | None:
        """The columns that each turn finishes, if the epilogue is a loop."""
        unrolled = self.bm * self.bn // (WARPGROUP * self.groups) * element_instructions(problem)
        is_long = unrolled > MAX_UNROLLED and self.splits == 1 and not wants_totals(problem)
        return math.gcd(self.bn, LOOPED_COLUMNS) if is_long else None

    def spare_registers(self, problem: Problem) -> int:
        """The assembler overlaps the epilogues of many elements, so a long epilogue needs more registers."""
        working = WORKING_REGISTERS + min(2 * len(problem.epilogue) - 8, 24)
        if wants_totals(problem):
            working += (self.bn // 32 + TRADED_REGISTERS) * sum(
                len(r.operands) for r in problem.region.column_reductions
            )
        working = max(working - self._step_registers(problem), LOOP_REGISTERS)
        return REGISTERS[self.consumers] - working - self.sum_registers(problem)

    def room(self, problem: Problem) -> int:
        """The registers that hold the epilogue's inputs ahead of their use."""
        return max(min(self.spare_registers(problem), MAX_PREFETCHED), 8)

    def input_registers(self, problem: Problem) -> int:
        """A thread's share of the whole inputs that it loads itself."""
        each = sum(load.dtype.itemsize for load in problem.whole_inputs)
        each -= stageable_bytes(problem) if self.input_stages else 0
        return self.bm * self.bn * each // (4 * WARPGROUP * self.groups)

    def stage_bytes(self, problem: Problem) -> int:
        rows = self.bn * len(problem.bs) + (0 if self.resident else self.bm)
        return rows * self.bk * problem.a.dtype.itemsize

    def fixed_bytes(self, problem: Problem, buffers: int = 1) -> int:
        """Of shared memory, beside the stages."""
        by_tma, shifts = _stores_by_tma(problem), _shifts_rows(problem)
        if self.splits > 1:  # which stores only sums
            shifts = gcd(problem.extents.n) * problem.accumulator.itemsize % ALIGNMENT != 0
            by_tma = not shifts
        held = self.resident * self.steps(problem) * self.bm * self.bk * problem.a.dtype.itemsize
        held += self.warps * BUFFER_BYTES * (self.splits == 1 and _stores_vectors(problem))
        if self.input_stages:  # the tiles after its barriers are aligned again
            held += self.input_stages * self.bm * self.bn * stageable_bytes(problem) + BARRIER_BYTES
        return BARRIER_BYTES + held + self.warps * (buffers * BUFFER_BYTES * by_tma + SHIFTING_BYTES * shifts)

    def buffers(self, problem: Problem, stages: int, target: Target) -> int:
        return 2 if self.fixed_bytes(problem, 2) + stages * self.stage_bytes(problem) <= target.shared_bytes else 1
