"""How the plans that sweep along rows place their threads, and what that costs in registers and shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from flydsl.schedule.fusion.cost import Access, accesses
from flydsl.schedule.fusion.splitting import PART
from flydsl.schedule.ir.index import ZERO, Index, variable
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, ROW, Expr, Load, Prefix
from flydsl.schedule.ir.sorts import sorts_of
from flydsl.schedule.plans.records import Plan, Residence, RowPipeline, Scan
from flydsl.sizes import Extent, is_dynamic, upper_bound
from flydsl.targets import Target

PEELED_VECTORS = 16  # a row with fewer vectors than this is not worth aligning
MBARRIER_BYTES = 8
SPARE_REGISTERS = 16  # for addresses and values in passing


def ceil_div(a: Extent, b: Extent) -> Extent:
    return (a + b - 1) // b


def round_up(number: int, step: int) -> int:
    return ceil_div(number, step) * step


def power_above(n: Extent) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(upper_bound(n), 1) - 1).bit_length()


@functools.lru_cache(maxsize=4)
def whole_accesses(region: Region) -> list[Access]:
    """The loads and stores that touch a new element at every point."""
    points = region.rows * region.cols
    return [
        access
        for access in accesses(region)
        if access.count == points and upper_bound(access.buffer.size) >= upper_bound(points) // 2
    ]


def whole_loads(region: Region) -> list[Load]:
    """The loads that move along with both row and column, and whose addresses wait for nothing."""
    varying = {ROW, COL} if upper_bound(region.rows) > 1 else {COL}
    return [load for load in region.loads if not load.inputs and load.free >= varying]


def natural_width(region: Region, target: Target) -> int:
    """Elements that fill the widest access for the narrowest data, and at most two such accesses for the widest."""
    if any(store.combine for store in region.stores):
        return 1  # atomics take one element each, and neighbouring threads should take neighbouring ones
    sizes = [access.buffer.dtype.itemsize for access in whole_accesses(region)] or [4]
    return min(target.access_bytes // min(sizes), 2 * target.access_bytes // max(sizes))


def _start(region: Region, run: Extent) -> Index | None:
    """Where the `PART`-th `run` columns of a row start in the main input, if they are contiguous there."""
    col = variable(COL, run)
    for access in whole_accesses(region)[:1]:
        offset = access.offset
        if run != region.cols:
            offset = offset.substitute(lambda v: in_run(region, run) if v.name == COL else None)
        if all(v.name != COL and not v.source for v in (offset - col).variables):
            return offset - col
    return None


def in_run(region: Region, run: int) -> Index:
    """A row's column, from the number of a run and the column within that."""
    return variable(PART, region.cols // run) * run + variable(COL, run)


@functools.lru_cache(maxsize=4)
def run_length(region: Region) -> int | None:
    """The length of the contiguous runs, if a row of the main input lies in several, as a channel of images does."""
    if is_dynamic(region.cols) or _start(region, region.cols) is not None:
        return None
    extents = [region.space.shape[axis] for axis in region.space.col_axes]
    runs = (math.prod(extents[k:]) for k in range(1, len(extents)))
    return next((run for run in runs if run > 1 and _start(region, run) is not None), None)


def peel(region: Region, width: int, run: int | None = None) -> Index:
    """How far each row or run of the main input starts past an aligned address, so that vectors can start before it."""
    length = run or region.cols
    if upper_bound(length) < PEELED_VECTORS * width or (start := _start(region, length)) is None:
        return ZERO
    buffer = whole_accesses(region)[0].buffer
    return start % width if buffer.alignment >= min(16, width * buffer.dtype.itemsize) else ZERO


def _words(exprs: Iterable[Expr]) -> int:
    return sum(
        ceil_div(e.dtype.itemsize, 4) for expr in exprs for e in (expr.operands if isinstance(expr, Prefix) else [expr])
    )


@dataclass(frozen=True)
class Geometry:
    """A block has `rows` rows and `lanes` threads along each. `cluster` times `parts` blocks share those rows.

    When it is `strided` a vector holds `width` neighbouring rows, and otherwise `width` neighbouring columns.
    The counts are for the largest sizes, except those that `launched` and `sharing` give.
    """

    PRINTER: ClassVar[str] = "rows.RowsPrinter"

    region: Region
    strided: bool
    width: int
    rows: int
    lanes: int
    unroll: int
    cluster: int = 1
    parts: int = 1
    residence: Residence = "streaming"
    resident: int | None = None  # blocks that take the groups of rows in turn
    items: int | None = None  # a thread's steps, if they do not follow from the rest
    serial: bool = False  # one block takes all the parts in turn
    parked: int = 0  # the steps of a scan that wait in shared memory

    @staticmethod
    def of(plan: Plan, region: Region) -> Geometry:
        """The geometry of a plan in which no field is open."""
        fields = plan.pinned()
        strided, width, rows = fields.get("vector_axis") == "rows", fields["width"], fields.get("rows", 1)
        lanes = fields["threads"] // (rows // width if strided else rows)
        shape = (region, strided, width, rows, lanes, fields.get("unroll", 1))
        if isinstance(plan, Scan):
            parts, serial = fields["blocks"] * fields["turns"], fields["turns"] > 1
            return Geometry(
                *shape, parts=parts, residence="registers", items=plan.items, serial=serial, parked=plan.parked or 0
            )
        if isinstance(plan, RowPipeline):
            return Geometry(*shape, cluster=fields["cluster"], residence=fields["residence"], resident=plan.blocks)
        return Geometry(*shape, parts=fields.get("blocks", 1))

    def describe(self) -> str:
        along = "rows" if self.strided else "columns"
        return f"{self.rows} rows, {self.lanes} threads on each, {self.steps} vectors of {self.width} {along} for each"

    @property
    def row_threads(self) -> int:
        return self.rows // self.width if self.strided else self.rows

    @property
    def threads(self) -> int:
        return self.row_threads * self.lanes

    @property
    def groups(self) -> int:
        return ceil_div(upper_bound(self.region.rows), self.rows)

    @property
    def blocks(self) -> int:
        return (self.resident or self.groups) * self.cluster * (1 if self.serial else self.parts)

    @property
    def sharing(self) -> Extent:
        """The parts that hold anything. Those of a scan follow each other along the row, and others interleave."""
        if self.items and is_dynamic(self.region.cols):
            needed = ceil_div(self._vectors, self.lanes * self.items)
            return needed if is_dynamic(needed) else self.parts
        return self.parts

    @property
    def launched(self) -> Extent:
        groups = self.resident or ceil_div(self.region.rows, self.rows)
        return groups * self.cluster * (1 if self.serial else self.sharing)

    @property
    def run(self) -> int | None:
        """With as many parts as a row has contiguous runs, each part takes one. This is their length."""
        run = run_length(self.region) if self.parts > 1 and not (self.strided or self.items) else None
        return run if run and run * self.parts == self.region.cols else None

    @property
    def length(self) -> Extent:
        """The columns that `walkers` threads cover together."""
        return self.run or self.region.cols

    @property
    def walkers(self) -> int:
        return self.lanes * self.cluster * (1 if self.run else self.parts)

    @property
    def shift(self) -> Index:
        # Column sums keep one accumulator for each column, so there a thread's columns must not move with the row.
        return ZERO if self.strided or self.region.column_reductions else peel(self.region, self.width, self.run)

    @property
    def _vectors(self) -> Extent:
        return self.region.cols if self.strided else ceil_div(self.length + self.shift.most, self.width)

    @property
    def vectors(self) -> int:
        """The steps that one thread would take along a row."""
        return upper_bound(self._vectors)

    @property
    def steps(self) -> int:
        return self.items or ceil_div(self.vectors, self.walkers)

    @property
    def registers(self) -> int:
        """What a thread holds from pass to pass. Narrow floats count as float32, in which they are computed."""
        held = _words(e for reduction in self.region.column_reductions for e in reduction.operands)
        if self.residence == "registers":
            held += max(map(_words, self.region.carried), default=0)
        return (self.steps - self.parked) * self.width * held

    @property
    def exchanges(self) -> int:
        """How often the threads on a row meet, if one block or one cluster has all of it."""
        return sum(len({self.region.level[e] for e in some}) for some in (self.region.reductions, self.region.scans))

    def lanes_needed(self, target: Target) -> Extent:
        """A dynamic row that one block holds gets only the warps that its length needs, unless it is sorted."""
        plain = not self.strided and self.cluster * self.parts == 1 and not self.resident and self.residence != "shared"
        # The compiler leaves registers for the largest block, which is twice what the data may take here.
        light = 2 * self.registers <= target.register_file // target.max_threads
        unrolled = self.residence == "registers" or self.steps <= 2 * self.unroll
        if not (plain and light and unrolled) or self.lanes % target.wave or sorts_of(self.region):
            return self.lanes
        needed = ceil_div(self._vectors, self.steps * target.wave) * target.wave
        return needed if is_dynamic(needed) else self.lanes

    def blocks_per_unit(self, target: Target) -> int:
        """How many blocks a compute unit's registers can hold, if the compiler is sparing."""
        spare = SPARE_REGISTERS * (2 if self.region.column_reductions or self.region.scans else 1)
        by_registers = target.register_file // (self.threads * (self.registers + spare))
        return max(min(by_registers, target.threads_per_unit // self.threads), 1)

    def shared_bytes(self, target: Target) -> int:
        """An upper bound: the rows that stay in shared memory, and the slots in which warps meet."""
        stride = self.row_threads if self.strided else 1
        shuffled = math.gcd(self.lanes, max(target.wave // stride, 1)) if stride == power_above(stride) else 1
        meeting = self.lanes // shuffled * self.cluster
        exchanges = [*self.region.reductions, *self.region.scans * (3 + int(math.log(self.parts, max(self.lanes, 2))))]
        sizes = [e.dtype.itemsize for exchange in exchanges for e in exchange.operands]
        arrays = [meeting * self.rows * size for size in sizes if meeting > 1]
        arrays += [MBARRIER_BYTES * self.exchanges] * (self.cluster > 1)
        if self.residence == "shared":
            arrays += [self.steps * self.threads * self.width * load.dtype.itemsize for load in self.region.reread]
        arrays += [
            self.rows * (self.lanes * (self.steps * self.width | 1) + 1) * e.dtype.itemsize
            for e in sorts_of(self.region)
        ]
        scanned = [e.dtype.itemsize for scan in self.region.scans for e in scan.operands]
        parked = sum(ceil_div(self.threads * self.width * size, 16) * 16 for size in scanned) * self.parked
        return parked + sum(ceil_div(nbytes, 16) * 16 for nbytes in arrays)
