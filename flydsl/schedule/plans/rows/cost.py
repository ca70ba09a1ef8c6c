"""The time of a region that sweeps along rows, counted as in `fusion.cost`."""

from __future__ import annotations

from flydsl.errors import ScheduleError
from flydsl.schedule.fusion import cost
from flydsl.schedule.fusion.cost import (
    SECTOR_BYTES,
    bytes_moved,
    is_one_scan,
    is_strided,
)
from flydsl.schedule.fusion.rewrites import fewer_passes
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, FINAL, ROW
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.coalescing import busiest_unit
from flydsl.schedule.plans.rows.choose_rows import choose_rows
from flydsl.schedule.plans.rows.geometry import Geometry
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

SATURATING_SHARE = 0.5  # this share of the compute units can draw all the bandwidth
STREAMING_BLOCKS = 4  # for each compute unit, to draw it with rows that are read twice
LATENCY_BYTES = 22 << 10  # what memory could give a compute unit while one load is on its way
UNALIGNED_SLOWDOWN = 2.5  # of odd rows whose columns are summed too, since those cannot shift to an aligned start
ON_CHIP_SHARE = 0.5  # a row can stay on the chip if it takes this share of a unit's registers


def _waiting(region: Region, target: Target) -> float:
    """The time of a row that does not stay in registers, if too few of its loads are in flight to cover the latency."""
    try:
        plan, region, _ = choose_rows(region, target, Pins())
    except ScheduleError:
        return 0
    g = Geometry.of(plan, region)
    if g.residence == "registers" or (g.residence == "shared" and not g.strided):
        return 0
    per_unit = min(target.threads_per_unit // 2 // g.threads, target.shared_bytes // (g.shared_bytes(target) + 1))
    threads = min(g.blocks, target.units * max(per_unit, 1)) * g.threads
    rounds = g.steps / g.unroll * (len(region.passes) if g.residence == "streaming" else 1)
    return rounds * g.blocks * g.threads / threads * target.units * LATENCY_BYTES


def rows_cost(region: Region, target: Target) -> float:
    strided, rows = is_strided(region) and not region.column_reductions, upper_bound(region.rows)
    along = ROW if strided else COL
    moved: float = bytes_moved(region, along)
    if is_one_scan(region):
        return cost.LAUNCH_BYTES + busiest_unit(region, moved, along)
    streamed = fewer_passes(region)
    busy = target.units * SATURATING_SHARE
    if len(streamed.passes) > 1:
        row_bytes = upper_bound(region.cols) * sum(load.dtype.itemsize for load in region.reread)
        on_chip = 4 * target.register_file * ON_CHIP_SHARE * target.max_cluster
        if strided or row_bytes > on_chip:
            moved += (len(streamed.passes) - 1) * row_bytes * rows
            busy = busy if strided else target.units * STREAMING_BLOCKS
    time = busiest_unit(region, moved, along)

    blocks = rows / (SECTOR_BYTES // 4) if strided else rows * target.max_cluster
    alone = time * max(1, busy / max(blocks, 1))
    if len(streamed.passes) > 1 and moved > cost.LAUNCH_BYTES:
        alone = max(alone, _waiting(region, target))
    if region.column_reductions and not is_dynamic(region.cols) and region.cols % 2 and moved > cost.LAUNCH_BYTES:
        alone *= UNALIGNED_SLOWDOWN
    if any(FINAL in store.value.free for store in region.stores):
        return 2 * cost.LAUNCH_BYTES + alone
    # One pass can be cut among any number of blocks, for a second launch. Several passes cannot.
    return cost.LAUNCH_BYTES + (min(alone, time + cost.LAUNCH_BYTES) if len(streamed.passes) == 1 else alone)
