"""One launch for dots with few rows that share their A, and for the kernel that computes that A."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from flydsl.errors import ScheduleError
from flydsl.schedule.fusion.splitting import rewritten
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer
from flydsl.schedule.ir.index import Index
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import Expr, Load, Rewriter
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.engine import DotKernel
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.records import RowPipeline
from flydsl.schedule.plans.rows.geometry import power_above
from flydsl.targets import Target

UNROLL = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Joined(DotKernel):
    """Each of `dots` takes a range of the blocks. Its own region and plan are those of the first.

    Every block first runs all of `prologue`, whose result stays in its shared memory. If other kernels need that
    result too, or more of its kernel's, further blocks run `beside`, which stores them.
    """

    dots: tuple[DotKernel, ...]
    prologue: Kernel | None = None
    beside: Kernel | None = None

    @property
    def members(self) -> list[Kernel]:
        return [*filter(None, (self.prologue, self.beside)), *self.dots]

    @property
    def on_chip(self) -> Buffer | None:
        return self.prologue.stores[0].buffer if self.prologue else None

    @cached_property
    def stores(self) -> list[Store]:
        return [store for member in self.members if member is not self.prologue for store in member.stores]

    @cached_property
    def exprs(self) -> list[Expr]:
        return list(dict.fromkeys(e for member in self.members for e in member.exprs))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(b for member in self.members for b in member.reads if b is not self.on_chip))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))


def padded_rows(problem: Problem) -> Buffer:
    """A in shared memory. Its rows start in different banks."""
    a = problem.a
    pitch = problem.k + ALLOCATION_ALIGNMENT // a.dtype.itemsize
    return Buffer("rows", "temporary", a.dtype, (problem.m, problem.k), (pitch, 1))


def _padded(offset: Index, rows: Buffer) -> Index:
    return offset + offset // rows.shape[1] * (rows.strides[0] - rows.shape[1])


def reading(dot: DotKernel, rows: Buffer) -> DotKernel:
    """The dot, with its A in `rows`."""
    a = Problem.of(dot.region).a.loads[0]
    moved = Load(dtype=a.dtype, indices=(_padded(a.offset, rows),), buffer=rows)
    return replace(dot, region=rewritten(dot.region, dot.region.space, Rewriter({a: moved})))


def writing(region: Region, result: Buffer, rows: Buffer) -> Region:
    """What the region computes for `result` alone, stored in `rows`."""
    (store,) = (store for store in region.stores if store.buffer is result)
    return Region(region.space, (replace(store, buffer=rows, offset=_padded(store.offset, rows)),))


def in_one_block(region: Region, threads: int, target: Target) -> Kernel | None:
    """A plan for a block of `threads`, which takes as many rows at once as it has warps."""
    rows = min(power_above(region.rows), threads // target.wave)
    fields = {"threads": threads, "rows": rows, "cluster": 1, "vector_axis": "columns", "prefetch": 0}
    # A long row would not fit in the registers of one warp, beside the weights that are waiting there.
    fields |= {"residence": "streaming", "unroll": UNROLL} if rows > 2 else {"residence": "registers"}
    try:
        kernels: Sequence[Kernel] = plan_kernels(region, target, Pins(RowPipeline, fields))
    except ScheduleError:
        return None
    return kernels[0] if len(kernels) == 1 and not kernels[0].scratch else None
