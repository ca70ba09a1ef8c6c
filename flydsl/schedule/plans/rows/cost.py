"""The time of a region that sweeps along rows, counted as in `fusion.cost`."""

from __future__ import annotations

from flydsl.schedule.fusion import cost
from flydsl.schedule.fusion.cost import (
    BYTES_PER_INSTRUCTION,
    SECTOR_BYTES,
    bytes_moved,
    instructions,
    is_one_scan,
    is_strided,
)
from flydsl.schedule.fusion.rewrites import fewer_passes
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, FINAL, ROW
from flydsl.sizes import upper_bound
from flydsl.targets import Target

SATURATING_SHARE = 0.5  # this share of the compute units can draw all the bandwidth
STREAMING_BLOCKS = 4  # for each compute unit, to draw it with rows that are read twice
ON_CHIP_SHARE = 0.5  # a row can stay on the chip if it takes this share of a unit's registers


def rows_cost(region: Region, target: Target) -> float:
    strided, rows = is_strided(region) and not region.column_reductions, upper_bound(region.rows)
    moved: float = bytes_moved(region, ROW if strided else COL)
    if is_one_scan(region):
        return cost.LAUNCH_BYTES + max(moved, instructions(region) * BYTES_PER_INSTRUCTION)
    streamed = fewer_passes(region)
    busy = target.units * SATURATING_SHARE
    if len(streamed.passes) > 1:
        row_bytes = upper_bound(region.cols) * sum(load.dtype.itemsize for load in region.reread)
        on_chip = 4 * target.register_file * ON_CHIP_SHARE * target.max_cluster
        if strided or row_bytes > on_chip:
            moved += (len(streamed.passes) - 1) * row_bytes * rows
            busy = busy if strided else target.units * STREAMING_BLOCKS
    time = max(moved, instructions(region) * BYTES_PER_INSTRUCTION)

    blocks = rows / (SECTOR_BYTES // 4) if strided else rows * target.max_cluster
    alone = time * max(1, busy / max(blocks, 1))
    if any(FINAL in store.value.free for store in region.stores):
        return 2 * cost.LAUNCH_BYTES + alone
    # One pass can be cut among any number of blocks, for a second launch. Several passes cannot.
    return cost.LAUNCH_BYTES + (min(alone, time + cost.LAUNCH_BYTES) if len(streamed.passes) == 1 else alone)
