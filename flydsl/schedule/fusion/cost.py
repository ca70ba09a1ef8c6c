"""The cost model: a region's time, counted in the bytes that the memory system could move meanwhile.

Dynamic sizes count at their largest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import Index
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Call, Load
from flydsl.schedule.ir.sorts import sorts_of
from flydsl.schedule.plans.families import family_of
from flydsl.sizes import Extent, magnitude, upper_bound
from flydsl.targets import Target

LAUNCH_BYTES = 4 << 20  # a launch and its drain take about as long as moving this much
BYTES_PER_INSTRUCTION = 0.08
CALL_INSTRUCTIONS = 100  # a guess for a loop or a user's function
SECTOR_BYTES = 32  # the least that a read fetches


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    offset: Index
    count: Extent

    @property
    def nbytes(self) -> int:
        return min(upper_bound(self.count) * self.buffer.dtype.itemsize, self.buffer.nbytes)

    def gap(self, along: str) -> int:
        """The elements that memory moves for each that is wanted, as far as they share a sector."""
        return max(min(magnitude(self.offset.step(along)), SECTOR_BYTES // self.buffer.dtype.itemsize), 1)

    def waste(self, along: str) -> int:
        """The bytes between those that neighbouring threads want."""
        return self.nbytes * (self.gap(along) - 1)


def written(region: Region, store: Store) -> Access:
    whole = store.placement == "element"
    return Access(store.buffer, store.offset, region.rows * region.cols if whole else store.buffer.size)


def accesses(region: Region) -> Iterator[Access]:
    for load in region.loads:
        yield Access(load.buffer, load.offset, region.points(load.free))
    for store in region.stores:
        yield written(region, store)


def bytes_moved(region: Region, along: str | None = None) -> int:
    """Repeated reads of a buffer hit the cache. With `along`, gaps between neighbouring threads count too."""
    useful: Counter[Buffer] = Counter()
    waste = 0
    for access in accesses(region):
        useful[access.buffer] += access.nbytes
        if along and access.count == region.rows * region.cols:
            waste += access.waste(along)
    return waste + sum(min(nbytes, buffer.nbytes) for buffer, nbytes in useful.items())


def is_strided(region: Region) -> bool:
    """Whether neighbours in memory are neighbouring rows, rather than neighbouring columns."""
    if upper_bound(region.rows) == 1 or region.cols == 1:
        return upper_bound(region.rows) > 1
    by_rows, by_columns = bytes_moved(region, ROW), bytes_moved(region, COL)
    return by_rows < by_columns or (by_rows == by_columns and any(map(_gathers_lines, region.loads)))


def _gathers_lines(load: Load) -> bool:
    """Whether each column picks a line of memory, along which the rows run, as in a sum of embeddings."""
    return COL in load.free and load.offset.step(COL) == 0 and load.offset.step(ROW) == 1 and bool(load.inputs)


def is_one_scan(region: Region) -> bool:
    """Whether blocks can share its rows by looking back: it has scans, and they wait for nothing."""
    if not region.scans or region.reductions or region.column_reductions or sorts_of(region):
        return False
    return all(region.level[scan] == 1 for scan in region.scans) and all(
        s.placement == "element" for s in region.stores
    )


def instructions(region: Region) -> int:
    applied = (e for e in region.exprs if isinstance(e, Apply) and e.function not in ("cast", "bitcast"))
    calls = sum(CALL_INSTRUCTIONS * upper_bound(region.points(e.free)) for e in region.exprs if isinstance(e, Call))
    return calls + sum(FUNCTIONS[e.function].cost * upper_bound(region.points(e.free)) for e in applied)


def cost(region: Region, target: Target) -> float:
    return family_of(region).cost(region, target)
